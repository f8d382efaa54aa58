"""The precision that float32 products really work at, which is not always their dtype's."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...core import devices

TF32 = 2.0**-11
BFLOAT16 = 2.0**-8
CUDNN = re.compile(r"conv(olution|_|\d)|rnn|lstm|gru")
SPLIT_SUMS = {
    torch.float16: "allow_fp16_reduced_precision_reduction",
    torch.bfloat16: "allow_bf16_reduced_precision_reduction",
}


@dataclass(frozen=True)
class Precision:
    """The unit roundoff to which operands are cut first, or 0."""

    matmul: float = 0.0
    conv: float = 0.0
    folds_weights: bool = False  # Freezing multiplies constants into weights and rounds them again.
    atomics: bool = False  # Scattered sums are added in the tensor's own type, in no fixed order.
    # The types in which a product's partial sums may be added up.
    split_sums: tuple[torch.dtype, ...] = ()
    # The types in which a product may add up all of its terms.
    narrow_accumulators: tuple[torch.dtype, ...] = ()
    # The types in which a transposed convolution adds up its kernel's places.
    conv_sums: tuple[torch.dtype, ...] = ()

    def for_operators(self, names: set[str]) -> Precision:
        """cuDNN's TF32 is on by default, and governs convolutions and RNNs alone."""
        return self if any(map(CUDNN.search, names)) else replace(self, conv=0.0)


def tf32_state() -> dict[str, bool]:
    """Whether CUDA matmuls and convolutions may use TF32, whichever of torch's two APIs set it."""

    def allowed(old: Any, new: Any) -> bool:
        try:
            return bool(old.allow_tf32)
        except RuntimeError:
            return bool(new().fp32_precision == "tf32")

    cuda = torch.backends.cuda
    cudnn: Any = torch.backends.cudnn
    return {
        "matmul": allowed(cuda.matmul, lambda: cuda.matmul),
        "conv": allowed(cudnn, lambda: cudnn.conv),
    }


def roundoff_of(result: torch.Tensor, exact: torch.Tensor) -> float:
    error = float((result.double() - exact).norm() / exact.norm())
    if error > BFLOAT16 / 4:
        return BFLOAT16
    return TF32 if error > TF32 / 8 else 0.0


def adds_up_convolutions_in(dtype: torch.dtype) -> bool:
    """Where oneDNN lacks a 16-bit type on this CPU, torch's own kernel adds each place's product to
    the result.
    """
    kernel = torch.full((1, 1, 3, 3), torch.finfo(dtype).eps / 4, dtype=dtype, device="cpu")
    # Each of the others is lost beside this, unless they are added up in a wider type first.
    kernel[0, 0, 1, 1] = 1
    result = torch.conv_transpose2d(torch.ones_like(kernel), kernel)
    return bool(result[0, 0, 2, 2] != kernel.float().sum().to(dtype))


def working_precision(device: str) -> Precision:
    """Ask the switches on a GPU, where Triton may use TF32 though cuBLAS did not;
    measure on a CPU.
    """
    if devices.torch_device(device) == "cuda":
        capable = torch.cuda.get_device_capability()[0] >= 8
        cublas = torch.backends.cuda.matmul
        unit = TF32 if capable else 0.0
        allowed = {name: unit if on else 0.0 for name, on in tf32_state().items()}
        split = tuple(dtype for dtype, name in SPLIT_SUMS.items() if getattr(cublas, name))
        atomics = not torch.are_deterministic_algorithms_enabled()
        narrow = (torch.float16,) if getattr(cublas, "allow_fp16_accumulation", False) else ()
        return Precision(
            allowed["matmul"],
            allowed["conv"],
            atomics=atomics,
            split_sums=split,
            narrow_accumulators=narrow,
        )
    if devices.is_accelerator(device):
        return Precision(atomics=True)
    values = torch.randn(
        2, 128, 128, generator=torch.Generator().manual_seed(0), dtype=torch.float32
    )
    image = values[0].view(2, 32, 16, 16)
    kernel = values[1, :72].view(32, 32, 3, 3)
    return Precision(
        roundoff_of(torch.mm(*values), torch.mm(*values.double())),
        roundoff_of(torch.conv2d(image, kernel), torch.conv2d(image.double(), kernel.double())),
        atomics=device == devices.INTERPRETER,
        conv_sums=tuple(filter(adds_up_convolutions_in, SPLIT_SUMS)),
    )
