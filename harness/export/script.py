"""Laying out the standalone script."""

import ast
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from ..cells.cell import Cell
from ..config.bundle import Bundle, own_files, read_python
from ..core import devices, flags
from ..core.files import PACKAGE
from ..core.jobs import Spelled, SpelledCall
from ..core.python_names import PythonNames, assigns_to
from ..core.serial import to_json
from ..privacy.paths import scrub
from ..reports import templates
from ..results.record import Record
from .check import Check

HELPERS = ("put", "run", "main", "cotangent")
GRAD_CONTEXTS = {"none": "torch.no_grad()", "inference": "torch.inference_mode()"}


def helper_names(code: str) -> dict[str, str]:
    """Ours give way to the model's."""
    taken = set(re.findall(r"(?<![\w.])\w+", code))
    return {name: next(n for n in (name, f"{name}_repro", f"{name}_repro_") if n not in taken) for name in HELPERS}


def is_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


@dataclass(frozen=True)
class ModelParts:
    future: list[str]
    imports: list[str]
    body: str
    resets: list[str]  # Statements that give its globals their first state again.


def is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def leading_imports(tree: ast.Module) -> list[ast.stmt]:
    head = itertools.takewhile(lambda node: is_import(node) or isinstance(node, ast.Expr), tree.body)
    return [node for node in head if is_import(node)]


def left_out_of_body(tree: ast.Module) -> list[ast.stmt]:
    """What the script has in a place of its own, or does not need. One that shares a line with another stays."""
    docstring = tree.body[:1] if ast.get_docstring(tree) is not None else []
    others = [node for node in tree.body if is_main_guard(node) or assigns_to(node, "DEVICE")]

    def has_own_line(node: ast.stmt) -> bool:
        return sum(other.lineno <= node.lineno <= (other.end_lineno or 0) for other in tree.body) == 1

    return list(filter(has_own_line, [*docstring, *leading_imports(tree), *others]))


def reset_of(node: ast.stmt, names: PythonNames) -> str | None:
    """The statement that gives a global its first state again, if a run can change that."""
    if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
        return None
    stored = [part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]
    rebound = {name for part in ast.walk(names.tree) if isinstance(part, ast.Global) for name in part.names}
    is_mutable = isinstance(node.value, ast.Call | ast.List | ast.Dict | ast.Set | ast.BinOp | ast.ListComp)
    can_change = bool(stored) and (is_mutable or bool(rebound & set(stored)))
    if not can_change or names.uses("torch.library", within=node):  # Operators can be registered only once.
        return None
    return f"{stored[0]} = {ast.unparse(node.value)}" if isinstance(node, ast.AnnAssign) else ast.unparse(node)


def split_model(code: str) -> ModelParts:
    names = PythonNames(code)
    left_out = left_out_of_body(names.tree)
    imports = [node for node in left_out if is_import(node) and ast.unparse(node) != "import torch"]
    future = [node for node in imports if getattr(node, "module", None) == "__future__"]
    dropped = {number for node in left_out for number in range(node.lineno, (node.end_lineno or node.lineno) + 1)}
    body = "\n".join(line for number, line in enumerate(code.split("\n"), 1) if number not in dropped)
    resets = (reset_of(node, names) for node in names.tree.body if node not in left_out)
    return ModelParts(
        future=list(map(ast.unparse, future)),
        imports=[ast.unparse(node) for node in imports if node not in future],
        body=re.sub(r"\n{4,}", "\n\n\n", body).strip("\n"),
        resets=list(filter(None, resets)),
    )


def own_modules(bundle: Bundle) -> list[str]:
    """Statements that put the project's modules where the script can import them, if model.py imports any."""
    files = {
        path.relative_to(bundle.folder).as_posix(): path for path in own_files(bundle.folder) if path.suffix == ".py"
    }
    files = {name.removeprefix("original/"): path for name, path in files.items() if name != "model.py"}
    packages = {name.partition("/")[0].removesuffix(".py") for name in files}
    if not PythonNames(bundle.code).uses(*packages):
        return []
    lines = ["import pathlib", "import tempfile", "", "MODULES = {"]
    for name, path in files.items():
        text = read_python(path)
        lines.append(f"    {name!r}: " + (repr(text) if "'''" in text else f"r'''\n{text.rstrip()}\n'''") + ",")
    return [
        *lines,
        "}",
        "sys.path.insert(0, tempfile.mkdtemp())",
        "for file, text in ((pathlib.Path(sys.path[0], name), text) for name, text in MODULES.items()):",
        "    file.parent.mkdir(parents=True, exist_ok=True)",
        '    file.write_text(text, encoding="utf-8")',
        "",
    ]


def interpreter_lines() -> list[str]:
    """As a module of its own, so that its names cannot meet the model's."""
    source = (PACKAGE / "torch_private" / "triton_interpreter.py").read_text(encoding="utf-8")
    return [
        "# This runs Triton kernels without a GPU. With one, delete it and TRITON_INTERPRET, and set DEVICE to cuda.",
        f"exec(r'''{source}\ninstall()\n''', {{'__name__': 'triton_interpreter'}})",
    ]


def state_lines(call: SpelledCall) -> list[str]:
    """What the recorded script did to the state before this call."""
    lines = []
    for path, (text, is_tensor) in call.state.items():
        if is_tensor and not path.endswith(".grad") and ".state[" not in path:
            lines.append(f"{path}.data = {text}")
        else:
            lines.append(f"globals()[{path!r}] = {text}" if path.isidentifier() else f"{path} = {text}")
    return lines


def forward_lines(call: SpelledCall, device: str, returned: str | None) -> list[str]:
    """`returned` is read right after the call, in its modes."""
    contexts = [GRAD_CONTEXTS[call.grad]] if call.grad in GRAD_CONTEXTS else []
    if returned and not contexts:
        contexts.append("torch.enable_grad()")
    if call.autocast:
        contexts.append(f"torch.autocast(DEVICE, {call.autocast})")
    if call.on_device and device != "cpu":
        contexts.append("torch.device(DEVICE)")
    body = ["out = fn(*args, **kwargs)"]
    if returned:
        body.append(f"mode = {returned}")
    if contexts:
        body = [f"with {', '.join(contexts)}:", *(f"    {line}" for line in body)]
    return [f"args, kwargs = {call.args}, {call.kwargs}", *body]


def call_lines(spelled: Spelled, check: Check, names: dict[str, str], device: str) -> list[str]:
    lines = []
    for number, call in enumerate(spelled.calls[: check.calls]):
        lines += state_lines(call)
        if number and call.backward and spelled.is_module:
            lines.append("model.zero_grad()")
        if number and "previous_out" in check.form:
            lines.append("previous_out = out")
        lines += forward_lines(call, device, check.mode)
        if call.backward:
            outputs = ", ".join(path for path, _ in call.backward)
            cotangents = ", ".join(f"{names['cotangent']}({path}, {seed})" for path, seed in call.backward)
            lines.append(f"torch.autograd.backward([{outputs}], [{cotangents}])")
    if device != "cpu":
        lines.append(f"torch.{device}.synchronize()  # A kernel's error surfaces only here.")
    return lines


def render_script(
    cell: Cell, record: Record, check: Check, spelled: Spelled, project: Path, saved: str | None, pytest: bool
) -> str:
    settings = dict(cell.settings)
    if record.evidence.eager and record.evidence.eager.fallback_random:
        settings["fallback_random"] = True
    names = helper_names(cell.bundle.code)
    meta = cell.bundle.meta
    model = split_model(cell.bundle.code)
    lines = flags.shared_statements(settings) + flags.compiler_statements(settings)
    configs = [
        f"import {module}" for module in flags.CONFIGS.values() if any(line.startswith(module) for line in lines)
    ]
    state = [*(["*model.parameters()", "*model.buffers()"] if spelled.has_state else []), *spelled.loose]
    own_backend = PythonNames(cell.bundle.code).defines("BACKEND") and "backend" not in settings
    device = devices.torch_device(cell.device)
    interpreter = interpreter_lines() if cell.device == devices.INTERPRETER else []
    text = templates.render(
        "script.py.j2",
        project,
        **{**vars(model), "imports": interpreter + own_modules(cell.bundle) + model.imports},
        names=names,
        configs=[line for line in configs if line not in model.imports],
        record=templates.for_template(record),
        check=check,
        spelled=to_json(spelled),
        variables={**settings.get("env", {}), **({"TRITON_INTERPRET": "1"} if interpreter else {})},
        device=device,
        dtype=None if cell.dtype == "native" else f"torch.{cell.dtype}",
        settings=lines,
        backend="BACKEND" if own_backend else repr(settings.get("backend", "inductor")),
        compile_call=flags.compile_call(settings),
        by_dynamo=settings.get("candidate") != flags.AOT_INDUCTOR,
        seed=meta.seed,
        train=meta.train if spelled.is_module else None,
        state=state,
        calls=call_lines(spelled, check, names, device),
        backward=any(call.backward for call in spelled.calls),
        saved=saved,
        pytest=pytest,
        test_name=re.sub(r"\W", "_", cell.repro.encode("ascii", "replace").decode()),
    )
    return scrub(text, code=True)
