"""Making a cell's device ready, and waiting for it."""

from __future__ import annotations

import torch

from ...core import devices
from ...core.failures import DeviceUnusable, Refusal, Unavailable
from .. import torch_private


def prepare(device: str) -> None:
    """A build without the device is no fault.

    One that has it and cannot use it is the machine's.
    """
    if device == devices.INTERPRETER:
        torch_private.interpret_triton()
    if not devices.is_accelerator(device):
        return
    built = {
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "mps": torch.backends.mps.is_built(),
    }
    if not built.get(device, hasattr(torch, "xpu") and torch_private.has_xpu()):
        hint = "; it is a ROCm build, so pass --device rocm" if torch.version.hip else ""
        raise Unavailable(f"torch {torch.__version__} was built without {device}{hint}")
    try:
        torch.zeros(1, device=devices.torch_device(device)).add_(1).item()
    except Exception as error:
        raise DeviceUnusable(f"torch {torch.__version__} on {device}: {error}") from error


def device_in_use() -> str:
    return "cuda" if torch.cuda.is_initialized() else "cpu"


def require_no_capture() -> None:
    """Waiting for the GPU, or reading from it, would end the program's capture with an error."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise Refusal("it is called while a CUDA graph is being captured, when no kernel runs")


def synchronize(device: str) -> None:
    """A kernel's error surfaces only here."""
    if device != "cpu":
        getattr(torch, "accelerator", getattr(torch, device)).synchronize()
