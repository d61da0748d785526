"""Internal code for the parity checks. A user's port never imports this package."""
