"""The stages that the pipeline evaluates, in evaluation order."""

from parity.checks.results import Unseen
from parity.checks.stages import (
    forward,
    gradients,
    initialization,
    loss,
    statistics,
    stopping,
    update,
    validation,
    weights,
)
from parity.checks.stages.stage import Stage
from parity.protocol.workload import Workload

MODEL_STAGES = [
    module.STAGE
    for module in (initialization, weights, forward, loss, gradients, update, statistics)
]
"""The stages that depend only on the port's model and step, for both functions and scripts."""


def list_function_stages(workload: Workload) -> list[Stage]:
    """Return all stages for a port that is given as functions, and gets Keras's batches."""
    unseen_data = Unseen("data", "the port's own data, its split, order and batches")
    data = Stage("data", lambda context, known: [unseen_data], full_coverage=None)
    return [data, *MODEL_STAGES, validation.create_stage(workload), stopping.STAGE]
