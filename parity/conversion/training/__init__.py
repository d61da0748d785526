"""Convert `compile`, `fit` and the other methods of a model, and write the training loop."""
