"""Run a script that was written for a GPU on the CPU, without initializing CUDA or MPS.

The process forks at the first backward pass, and a GPU context does not survive a fork.
"""

from torch_side._checks.script.gpu.availability import patch_availability_queries
from torch_side._checks.script.gpu.checkpoints import patch_checkpoint_loaders
from torch_side._checks.script.gpu.runtime import patch_runtime
from torch_side._checks.script.gpu.tensor_types import patch_tensor_types
from torch_side._checks.script.gpu.tensors import redirect_tensors
from torch_side._checks.script.gpu.training import patch_training_features


def emulate_gpu() -> None:
    """Install the GPU emulation for the lifetime of the process."""
    patch_availability_queries()
    patch_runtime()
    patch_checkpoint_loaders()
    patch_training_features()
    patch_tensor_types()
    redirect_tensors()
