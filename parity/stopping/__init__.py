"""The early-stopping rule, which determines the stop epoch and the weights to keep."""
