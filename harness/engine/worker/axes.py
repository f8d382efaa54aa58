"""Whether a cell's device and dtype reach its program."""

from __future__ import annotations

from ...core.failures import Unavailable
from ..bundles.program import Program
from ..numerics.observe import Observation
from ..numerics.tensors import COMPLEX_OF, dtype_name


def require_axes(program: Program, seen: Observation) -> None:
    """A cell in which nothing has the dtype or is on the device would repeat another under a wrong
    name.
    """
    dtype = program.dtype
    if dtype and not {dtype_name(dtype), dtype_name(COMPLEX_OF.get(dtype, dtype))} & seen.dtypes:
        raise Unavailable(f"nothing in the repro could be cast to {dtype_name(dtype)}")
    if seen.devices and program.device not in seen.devices:
        raise Unavailable(f"nothing in the repro could be moved to {program.device}")
