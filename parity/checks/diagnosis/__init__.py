"""Diagnose a difference by applying one repair at a time and repeating the comparison."""
