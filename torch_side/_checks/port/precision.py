"""Force torch to compute in full float32 precision, regardless of the user's settings."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from parity.core.patching import patched


@contextmanager
def force_full_float32() -> Iterator[None]:
    """Disable TF32 and bfloat16. By default, GPU convolutions keep ten bits of each input."""
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    with ExitStack() as stack:
        if hasattr(cudnn, "conv"):  # Since torch 2.9.
            gpu_kernels = torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn
            for kernel in (*gpu_kernels, mkldnn.matmul, mkldnn.conv, mkldnn.rnn):
                if kernel.fp32_precision in ("tf32", "bf16"):
                    stack.callback(setattr, kernel, "fp32_precision", kernel.fp32_precision)
                    kernel.fp32_precision = "ieee"
        else:
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            torch.set_float32_matmul_precision("highest")
            cudnn.allow_tf32 = False
        yield


def disable_autocast(on_use: Callable[[], None]) -> AbstractContextManager[Any]:
    original = torch.set_autocast_enabled

    def set_enabled(*device_and_enabled: Any) -> None:
        *device, enabled = device_and_enabled
        if enabled:
            on_use()
        original(*device, False)  # type: ignore[call-overload]

    return patched(torch, set_autocast_enabled=set_enabled)
