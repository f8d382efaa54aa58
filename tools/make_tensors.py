"""Write the tensor files of the bundles in repros/. Needs an interpreter with torch."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

REPROS = Path(__file__).resolve().parent.parent / "repros"
INPUTS: dict[str, Callable[[], Any]] = {
    "e8m0_quantiser": lambda: torch.randn(4, 3, 64, 64).abs() + 0.1,
    "conv2d": lambda: torch.randn(64, 3, 32, 32),
    "batch_linear": lambda: (torch.randn(4, 3, 32, 32), torch.randint(1000, (4, 16))),
    "mm_bias": lambda: torch.randn(4, 3, 56, 56),
    "conv_linear": lambda: torch.randn(10, 3, 8, 8),
    "linear_only": lambda: torch.randn(10, 3, 8, 8),
    "autograd_fn_same_arg": lambda: torch.tensor([1.0, -2.0, 0.25], requires_grad=True),
    "dynamic_flip_second_shape": lambda: {
        "__calls__": [{"args": [torch.randn(n, n)], "kwargs": {}} for n in (4, 6)]
    },
    "intmin_sigfpe": lambda: tuple(
        torch.tensor([value], dtype=torch.int32) for value in (-(2**31), -1)
    ),
    "norm_size1_shape": lambda: torch.rand(4, 6, 1),
    "shift_buffer_overlap": lambda: torch.zeros(16),
    "amin_nan_grad": lambda: torch.tensor(
        [[8.5, 1.765625], [4.3125, 2.40625]], dtype=torch.bfloat16
    ).requires_grad_(),
    "fractional_pool_axes": lambda: (
        torch.arange(16.0).view(1, 1, 4, 2, 2),
        torch.tensor([[[0.1, 0.5, 0.5]]]),
    ),
    "atanh_small": lambda: torch.full((32,), 1e-8),
    "avg_pool_ceil_grad": lambda: torch.arange(5.0).view(1, 1, 5).requires_grad_(),
    "avg_pool_short_padding": lambda: torch.arange(16.0).view(1, 1, 4, 4).requires_grad_(),
    "soft_margin_grad": lambda: torch.tensor([0.5, 20.0], requires_grad=True),
}
# The other models' weights pass 2 MB, or are none.
WITH_WEIGHTS = ("e8m0_quantiser", "conv2d", "linear_only")


def main() -> None:
    for name, make in INPUTS.items():
        torch.manual_seed(42)
        torch.save(make(), REPROS / name / "input.pt")
        if name in WITH_WEIGHTS:
            model = runpy.run_path(str(REPROS / name / "model.py"))["build"]()
            torch.save(model.state_dict(), REPROS / name / "sd.pt")


if __name__ == "__main__":
    main()
