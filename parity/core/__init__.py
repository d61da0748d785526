"""Errors, array helpers and file utilities that all other packages use."""
