"""Laying out a script, or a test, around its statements."""

import ast
import re
from pathlib import Path
from typing import Literal

from ...core import devices, flags, syntax
from ...core.files import PACKAGE
from ...core.python_names import PythonNames
from ..privacy.paths import scrub
from ..reports import templates
from .draft import Draft
from .model_source import own_modules
from .statements import statements_of

# "upstream" is a test as those in PyTorch's test/inductor are.
Form = Literal["script", "pytest", "upstream"]
# For a cell of Triton's interpreter: the script repairs it, is run by a worker that has, or is
# meant for a GPU.
Interpreter = Literal["repaired", "ready", "gpu"]

COTANGENT = """def {}(result, seed):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(result.shape, generator=generator, dtype=torch.float32)
    return ((values * 32).round() / 32).to(result)"""
RESTORE = """def restore(cls, items, fields):
    if issubclass(cls, tuple):
        return cls(*items)
    made = cls.__new__(cls)
    vars(made).update(fields)
    for item in items or ():
        made.__setitem__(*item) if isinstance(made, dict) else made.append(item)
    return made"""
# How a test puts a setting back, by the function that sets it.
GETTERS = {
    "torch.set_num_threads": "torch.get_num_threads",
    "torch.set_default_dtype": "torch.get_default_dtype",
    "torch.set_float32_matmul_precision": "torch.get_float32_matmul_precision",
    "torch.use_deterministic_algorithms": "torch.are_deterministic_algorithms_enabled",
}


def interpreter_repairs() -> list[str]:
    """Returns the repairs as a module of its own, so that its names cannot meet the model's."""
    source = (PACKAGE / "engine" / "torch_private" / "triton_interpreter.py").read_text(
        encoding="utf-8"
    )
    return [
        "",
        "# This runs Triton kernels without a GPU. With one, delete it and TRITON_INTERPRET, "
        "and set DEVICE to cuda.",
        f"exec(r'''{source}\ninstall()\n''', {{'__name__': 'triton_interpreter'}})",
    ]


def compiler_settings(draft: Draft) -> flags.Settings:
    settings = flags.compiler_options(draft.cell.settings)
    eager = draft.record.evidence.eager
    has_own_generator = draft.cell.settings.get("backend") not in ("eager", "aot_eager")
    return (
        {**settings, "fallback_random": True}
        if eager and eager.fallback_random and has_own_generator
        else settings
    )


def shared_settings(draft: Draft) -> list[str]:
    one_thread, *others = flags.shared_statements(draft.cell.settings)
    return others if "one thread" in draft.omitted else [one_thread, *others]


def with_cleanup(statement: str) -> list[str]:
    """A test has to leave each setting as it found it."""
    match syntax.parse(statement).body[0]:
        case ast.Assign(targets=targets):
            owners = [ast.unparse(target).rpartition(".") for target in targets]
            restoring = [f'setattr, {owner}, "{name}", {owner}.{name}' for owner, _, name in owners]
        case _:
            setter = statement.partition("(")[0]
            getter = GETTERS.get(setter) or f"{setter.replace('enable_', '')}_enabled"
            restoring = [f"{setter}, {getter}()"]
    return [*(f"self.addCleanup({arguments})" for arguments in restoring), statement]


def config_patches(settings: flags.Settings) -> list[str]:
    by_module: dict[str, flags.Settings] = {}
    for key, value in settings.items():
        module, name = flags.config_of(key)
        by_module.setdefault(module, {})[name] = value
    return [f"{module}.patch({values!r})" for module, values in by_module.items()]


def definitions_of(draft: Draft) -> list[str]:
    spelled = draft.spelled
    definitions = [draft.model.body] if draft.model.body else []
    if any(call.backward for call in spelled.calls) and not spelled.sums:
        definitions.append(COTANGENT.format(draft.name("cotangent")))
    return [*definitions, RESTORE] if spelled.restores else definitions


def loading(draft: Draft) -> list[str]:
    if not draft.saved_name:
        return []
    path = f"os.path.join(os.path.dirname(os.path.abspath(__file__)), {draft.saved_name!r})"
    return [
        "# The failure needs these very values.",
        f"saved = torch.load({path}, weights_only=True)",
    ]


def can_be_nested(definition: str) -> bool:
    """Indenting would change a string of several lines, and `global` would name something else."""
    tree = syntax.parse(definition)
    strings = (node for node in ast.walk(tree) if isinstance(node, ast.Constant | ast.JoinedStr))
    if any(node.lineno != node.end_lineno for node in strings):
        return False
    has_global = any(isinstance(node, ast.Global) for node in ast.walk(tree))
    return not has_global and all(
        isinstance(node, ast.FunctionDef | ast.ClassDef) for node in tree.body
    )


def standard_imports(draft: Draft, form: Form, has_variables: bool) -> list[str]:
    needs = {
        "os": has_variables or bool(draft.saved_name),
        "subprocess": form == "pytest",
        "sys": form == "pytest",
        "unittest": draft.check.kind == "accepted" and form != "upstream",
    }
    return [
        module
        for module, is_needed in needs.items()
        if is_needed and f"import {module}" not in draft.model.imports
    ]


def device_line(draft: Draft, interpreter: Interpreter) -> list[str]:
    if draft.cell.device == devices.INTERPRETER:
        return [f'DEVICE = "{"cuda" if interpreter == "gpu" else "cpu"}"']
    return [f'DEVICE = "{draft.device}"'] if "DEVICE" in draft.model.names else []


def render_script(
    draft: Draft, project: Path, form: Form = "script", interpreter: Interpreter = "repaired"
) -> str:
    cell = draft.cell
    repairs = cell.device == devices.INTERPRETER and interpreter == "repaired"
    variables = {**cell.settings.get("env", {}), **({"TRITON_INTERPRET": "1"} if repairs else {})}
    options = compiler_settings(draft)
    configs = [
        f"import {module}" for module in dict.fromkeys(flags.config_of(key)[0] for key in options)
    ]
    imports = [
        *(interpreter_repairs() if repairs else []),
        *own_modules(cell.bundle),
        *draft.model.imports,
    ]
    definitions = definitions_of(draft)
    is_upstream = form == "upstream"
    if is_upstream:
        settings = [
            line for statement in shared_settings(draft) for line in with_cleanup(statement)
        ]
    else:
        settings = [*shared_settings(draft), *flags.compiler_statements(options)]
    nests = (
        is_upstream
        and all(map(can_be_nested, definitions))
        and not PythonNames(cell.bundle.code).uses("triton")
    )
    further_imports = [line for line in configs if line not in imports]
    test_name = re.sub(r"\W", "_", cell.repro.encode("ascii", "replace").decode())
    top_level, nested = ([], definitions) if nests else (definitions, [])
    text = templates.render(
        f"{form}.py.j2",
        project,
        future=draft.model.future,
        standard=standard_imports(draft, form, bool(variables)),
        variables=variables,
        imports=further_imports + list(imports),
        constants=device_line(draft, interpreter),
        definitions=top_level,
        nested=nested,
        patches=config_patches(options),
        settings=[*settings, *loading(draft)],
        statements=statements_of(draft, in_test_case=is_upstream),
        main=draft.name("main"),
        test_name=test_name,
    )
    return scrub(text, code=True)
