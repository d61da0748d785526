"""Reject calls that a CUDA graph would replay incorrectly, because they keep state on the host."""

import torch

from parity.core.errors import InputError


def raise_if_capturing(operation: str, host_state: str) -> None:
    """Raise `InputError` if the current CUDA stream is capturing a graph.

    Args:
        operation: the name of the call, such as "Adam.step()".
        host_state: the values that a replay would not update.
    """
    if torch.compiler.is_compiling() or not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return
    if torch.cuda.is_current_stream_capturing():
        raise InputError(
            f"torch_side.{operation} cannot be captured in a CUDA graph: a replay would not update "
            f"{host_state}. Call it outside the graph, after each replay()."
        )
