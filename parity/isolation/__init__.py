"""Prevent user code from modifying files, using the network or signalling other processes.

These modules run in the interpreter of the user's script, so they use only the standard library.
"""
