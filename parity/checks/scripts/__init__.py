"""`parity check`: the stages of the port check, on two unmodified scripts.

The torch script runs in three modes:

- *Sample collection* runs its first epoch without computing the model.
- *Lockstep* runs its actual training step by step, with Keras on the same batches.
- *Simulation* runs it to its end without computing the model, and overrides its metric with a
  synthetic curve. The run exposes its schedule, its stopper and its retained weights.
"""
