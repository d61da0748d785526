"""Run a Jupyter notebook as one Python module, without a kernel.

Only `reader` and `cells` import nbformat and IPython, which a worker's interpreter may lack.
"""
