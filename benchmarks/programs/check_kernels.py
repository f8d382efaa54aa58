"""Judge kernel files as they are and with each planted fault, one line of JSON each:
check_kernels.py FILE...

Whether a fault changes behaviour is decided without the reference and without our verdict. The
faulty kernel is set against the right one, on random inputs of other shapes, scales, signs and
layouts. It has changed if it leaves its tensors, or if a result is off by a hundred times its
dtype's precision (five times in float16).
"""

import importlib.util
import inspect
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import repromatrix
import torch
from kernel_faults import planted
from repromatrix.engine.torch_private.kernels import repaired_interpreter
from repromatrix.engine.torch_private.kernels.checks import checked_kernels

ORACLE_DRAWS = 100
ALLCLOSE_DRAWS = 5
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2}  # KernelBench's.
CHANGED = {torch.float32: 100, torch.float16: 5}


def load(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def built(module: ModuleType, name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    return getattr(module, name)(*module.get_init_inputs())


def run_safely(model: torch.nn.Module, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, bool]:
    """Accesses outside a tensor are left out, so that they cannot end this process.

    Also says if there was one.
    """
    with repaired_interpreter(), checked_kernels() as checks:
        return model(*inputs), checks.overrun is not None


def passes_allclose(module: ModuleType) -> bool:
    reference = built(module, "Model")
    candidate = built(module, "ModelNew")
    for seed in range(ALLCLOSE_DRAWS):
        torch.manual_seed(seed)
        inputs = module.get_inputs()
        expected = reference(*inputs)
        tolerance = TOLERANCES[expected.dtype]
        if not torch.allclose(
            run_safely(candidate, inputs)[0], expected, rtol=tolerance, atol=tolerance
        ):
            return False
    return True


def random_input(tensor: torch.Tensor, draw: random.Random, scale: float) -> torch.Tensor:
    if tensor.is_floating_point():
        values = draw.choice([torch.randn, torch.rand])(tensor.shape) * draw.choice([scale, -scale])
        tensor = (
            values.clamp(-6e4, 6e4).to(tensor.dtype) if tensor.dtype == torch.float16 else values
        )
    layouts = [
        tensor,
        torch.stack([tensor, tensor.flip(0)], -1)[..., 0],
        tensor.transpose(0, -1).contiguous().transpose(0, -1),
    ]
    return draw.choice(layouts)


def random_inputs(module: ModuleType, draw: random.Random) -> list[torch.Tensor]:
    names = list(inspect.signature(module.get_inputs).parameters)
    sizes = {name: draw.randint(2, 6) for name in names}
    sizes[draw.choice(names)] = int(2 ** draw.uniform(1, 9))
    if "n" in names and draw.random() < 0.2:
        sizes = {name: 2 ** draw.randint(5, 14) if name == "n" else 2 for name in names}
    scale = 10 ** draw.uniform(-8, 6)
    return [random_input(tensor, draw, scale) for tensor in module.get_inputs(**sizes)]


def changes_behaviour(right: ModuleType, faulty: ModuleType) -> bool:
    models = [built(module, "ModelNew") for module in (right, faulty)]
    for model in models:
        torch.manual_seed(1)
        for parameter in model.parameters():
            parameter.normal_()
    for seed in range(ORACLE_DRAWS):
        torch.manual_seed(seed)
        inputs = random_inputs(right, random.Random(seed))
        expected = run_safely(models[0], inputs)[0]
        actual, has_overrun = run_safely(models[1], inputs)
        limit = CHANGED[expected.dtype] * torch.finfo(expected.dtype).eps * expected.abs().max()
        if has_overrun or (
            expected.isfinite().all() and not (actual - expected).abs().max() <= limit
        ):
            return True
    return False


def judged(module: ModuleType) -> dict[str, Any]:
    """Where the given input fails, so does the whole, and the variants would only describe that."""
    started = time.perf_counter()
    sides = {
        "program": built(module, "Model"),
        "candidate": built(module, "ModelNew"),
        "args": module.get_inputs(),
    }
    result = repromatrix.check(**sides)
    if result.verdict not in ("diverges", "crashes"):
        result = repromatrix.check(**sides, vary=True)
    tried = result.variants["tried"] if result.variants else 0
    return {
        "verdict": result.verdict,
        "reason": result.reason,
        "tried": tried,
        "seconds": time.perf_counter() - started,
    }


def report(kernel: str, **facts: object) -> None:
    print(json.dumps({"kernel": kernel, **facts}), flush=True)


def check_kernel(path: Path, scratch: Path) -> None:
    right = load(path)
    report(path.stem, kind=None, allclose=passes_allclose(right), **judged(right))
    for number, (kind, change, source) in enumerate(planted(path.read_text())):
        (file := scratch / f"{path.stem}_{number}.py").write_text(source)
        faulty = load(file)
        try:
            allclose = passes_allclose(faulty)
        except Exception:
            # It does not run even on its own input, so nobody would take it for right.
            continue
        try:
            changes = not allclose or changes_behaviour(right, faulty)
        except Exception:
            changes = True
        report(
            path.stem,
            kind=kind,
            change=change,
            allclose=allclose,
            changes=changes,
            **judged(faulty),
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for argument in sys.argv[1:]:
            check_kernel(Path(argument), Path(folder))
