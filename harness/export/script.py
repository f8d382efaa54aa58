"""Laying out the standalone script."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path

from ..cells.cell import Cell
from ..config.bundle import Bundle, own_files, read_python
from ..core import devices, flags
from ..core.files import PACKAGE
from ..core.jobs import Spelled, SpelledCall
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
    reset_names: list[str]


def split_model(code: str) -> ModelParts:
    tree, lines = ast.parse(code), code.split("\n")
    dropped, imports, future, resets, names = set[int](), list[str](), list[str](), [], []
    rebound = {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    for index, node in enumerate(tree.body):
        text = ast.unparse(node)
        alone = sum(other.lineno <= node.lineno <= (other.end_lineno or 0) for other in tree.body) == 1
        docstring = index == 0 and ast.get_docstring(tree) is not None
        leading = is_import(node) and all(
            is_import(before) or isinstance(before, ast.Expr) for before in tree.body[:index]
        )
        if alone and (docstring or leading or text.startswith(("if __name__ == '__main__'", "DEVICE = "))):
            dropped |= set(range(node.lineno - 1, node.end_lineno or node.lineno))
            (future if "__future__" in text else imports).extend([text] if leading and text != "import torch" else [])
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            stored = [
                part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)
            ]
            mutable = isinstance(node.value, ast.Call | ast.List | ast.Dict | ast.Set | ast.BinOp | ast.ListComp)
            if stored and (mutable or rebound & set(stored)) and "library" not in text:
                resets.append(f"{stored[0]} = {ast.unparse(node.value)}" if isinstance(node, ast.AnnAssign) else text)
                names += stored
    body = re.sub(
        r"\n{4,}", "\n\n\n", "\n".join(line for number, line in enumerate(lines) if number not in dropped)
    ).strip("\n")
    return ModelParts(future, imports, body, resets, list(dict.fromkeys(names)))


def own_modules(bundle: Bundle) -> list[str]:
    """Statements that put the project's modules where the script can import them, if model.py imports any."""
    files = {
        path.relative_to(bundle.folder).as_posix(): path for path in own_files(bundle.folder) if path.suffix == ".py"
    }
    files = {name.removeprefix("original/"): path for name, path in files.items() if name != "model.py"}
    packages = {re.escape(name.partition("/")[0].removesuffix(".py")) for name in files}
    if not any(re.search(rf"(?m)^\s*(from|import) {package}\b", bundle.code) for package in packages):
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


def call_lines(
    calls: list[SpelledCall], names: dict[str, str], is_module: bool, keeps_previous: bool, device: str
) -> list[str]:
    lines = []
    for number, call in enumerate(calls):
        for path, (text, is_tensor) in call.state.items():
            if is_tensor and not path.endswith(".grad") and ".state[" not in path:
                lines.append(f"{path}.data = {text}")
            else:
                lines.append(f"globals()[{path!r}] = {text}" if path.isidentifier() else f"{path} = {text}")
        if number and call.backward and is_module:
            lines.append("model.zero_grad()")
        if number and keeps_previous:
            lines.append("previous_out = out")
        lines.append(f"args, kwargs = {call.args}, {call.kwargs}")
        contexts = [GRAD_CONTEXTS[call.grad]] if call.grad in GRAD_CONTEXTS else []
        contexts += [f"torch.autocast(DEVICE, {call.autocast})"] if call.autocast else []
        contexts += ["torch.device(DEVICE)"] if call.on_device and device != "cpu" else []
        lines += [f"with {', '.join(contexts)}:"] if contexts else []
        lines.append(f"{'    ' if contexts else ''}out = fn(*args, **kwargs)")
        if call.backward:
            outputs = ", ".join(path for path, _ in call.backward)
            cotangents = ", ".join(f"{names['cotangent']}({path}, {seed})" for path, seed in call.backward)
            lines.append(f"torch.autograd.backward([{outputs}], [{cotangents}])")
    return lines + [f"torch.{device}.synchronize()  # A kernel's error surfaces only here."] * (device != "cpu")


def render_script(
    cell: Cell, record: Record, check: Check, spelled: Spelled, project: Path, saved: str | None, pytest: bool
) -> str:
    settings = dict(cell.settings)
    if record.evidence.eager and record.evidence.eager.fallback_random:
        settings["fallback_random"] = True
    names, meta = helper_names(cell.bundle.code), cell.bundle.meta
    model = split_model(cell.bundle.code)
    lines = flags.shared_statements(settings) + flags.compiler_statements(settings)
    configs = [
        f"import {module}" for module in flags.CONFIGS.values() if any(line.startswith(module) for line in lines)
    ]
    state = [*(["*model.parameters()", "*model.buffers()"] if spelled.has_state else []), *spelled.loose]
    own_backend = re.search(r"\bBACKEND = ", cell.bundle.code) and "backend" not in settings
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
        mode=settings.get("mode"),
        arguments=flags.compile_arguments(settings),
        seed=meta.seed,
        train=meta.train if spelled.is_module else None,
        state=state,
        calls=call_lines(spelled.calls[: check.calls], names, spelled.is_module, "previous_out" in check.form, device),
        backward=any(call.backward for call in spelled.calls),
        saved=saved,
        pytest=pytest,
        test_name=re.sub(r"\W", "_", cell.repro.encode("ascii", "replace").decode()),
    )
    return scrub(text, code=True)
