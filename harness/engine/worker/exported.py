"""Running an exported script."""

from __future__ import annotations

import ast
import os
import sys
import traceback
import types
from pathlib import Path

from ...core import syntax
from ...core.jobs import RunScript, TryScript
from ...core.protocol import Context

DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)


def become_script(job: RunScript, context: Context) -> None:
    """Nothing of ours is left in the process, so it runs as it would for whoever is sent the
    script.
    """
    os.execv(sys.executable, [sys.executable, job.path])


def raised_by(code: types.CodeType, main: types.ModuleType) -> Exception | None:
    try:
        exec(code, vars(main))
    except Exception as error:
        return error
    return None


def kind_and_line(error: Exception | None) -> tuple[type, int | None] | None:
    if error is None:
        return None
    return type(error), traceback.extract_tb(error.__traceback__)[1].lineno


def status_over_seeds(job: TryScript) -> int:
    """Definitions run only once, so that further seeds need no new compile."""
    import torch

    tree = syntax.parse(Path(job.path).read_text(encoding="utf-8"))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = job.path
    torch.manual_seed(job.first_seed)
    first = raised_by(compile(tree, job.path, "exec", dont_inherit=True), main)
    if first:
        traceback.print_exception(type(first), first, first.__traceback__)

    tree.body = [statement for statement in tree.body if not isinstance(statement, DEFINITIONS)]
    statements = compile(tree, job.path, "exec", dont_inherit=True)
    for seed in range(job.first_seed + 1, job.first_seed + job.seeds):
        torch.manual_seed(seed)
        if kind_and_line(raised_by(statements, main)) != kind_and_line(first):
            return 2
    return 1 if first else 0


def try_script(job: TryScript, context: Context) -> None:
    import torch

    from ..sides import device
    from ..torch_private import shortcuts

    device.prepare(job.device)
    shortcuts.install()
    shortcuts.keep_graph_caches_in(context.path("graphs"))
    torch.set_num_threads(job.threads)
    status = status_over_seeds(job)
    sys.stderr.flush()
    os._exit(status)
