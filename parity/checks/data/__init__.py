"""The `data` stage for scripts: match the port's samples and batches with Keras's."""
