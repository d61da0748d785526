"""The single definition of each equivalence between Keras and torch, as data and NumPy code."""
