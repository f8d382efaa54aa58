"""Whether a kernel file's results and gradients pass allclose on its own input: allclose_kernel.py
FILE ATOL RTOL
"""

import importlib
import sys
from pathlib import Path

import torch
from repromatrix.engine.sides.kernel_host import host_kernels
from repromatrix.engine.torch_private import interpret_triton, tree_leaves


def results_of(model: torch.nn.Module, given: list[torch.Tensor]) -> list[torch.Tensor | None]:
    leaves = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in given]
    try:
        results = tree_leaves(model(*(leaf.clone() for leaf in leaves)))
    except RuntimeError:  # It hands them to NumPy.
        results = tree_leaves(model(*given))
    values = [torch.as_tensor(result).detach().clone() for result in results]
    if not all(getattr(result, "requires_grad", False) for result in results):
        return values
    torch.manual_seed(1)
    torch.autograd.backward(results, [torch.randn(result.shape).to(result) for result in results])
    return values + [leaf.grad for leaf in leaves]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    interpret_triton()
    host_kernels(is_interpreted=True)
    sys.path.insert(0, str(path.parent))
    module = importlib.import_module(path.stem)
    torch.manual_seed(0)
    inputs = module.get_inputs()
    pairs = zip(
        results_of(module.ModelNew(), inputs), results_of(module.Model(), inputs), strict=False
    )
    tolerance = {"atol": float(sys.argv[2]), "rtol": float(sys.argv[3])}
    is_close = all(
        torch.allclose(own, expected, **tolerance) for own, expected in pairs if own is not None
    )
    print("passes" if is_close else "fails")
