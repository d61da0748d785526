"""`--seeds`: train both scripts for real with several seeds, and compare their outcomes."""
