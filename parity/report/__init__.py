"""The common structure of results, and their renderers: terminal, JSON, HTML and plots.

A command describes its result as blocks and figures, and never formats for an output medium.
"""
