"""Reading a script, and saying why a recording of it holds nothing."""

import re
from pathlib import Path

from ..config.bundle import check_syntax, read_python
from ..core import words
from ..core.jobs import RecordedScript


def read_script(path: Path) -> str:
    text = read_python(path)
    check_syntax(text, str(path))
    return text


def why_nothing(result: RecordedScript, name: str) -> str:
    failure = result.stopped
    if failure is None:
        if result.compiled:
            return "it compiles something but never calls it. Add a call with example inputs."
        return "it never calls torch.compile. Add the call that goes wrong: torch.compile(model)(inputs)."
    lines = re.findall(rf'{re.escape(name)}", line (\d{{1,6}}),', failure.traceback)
    cause = f"it fails without the compiler{f', on line {lines[-1]}' if lines else ''}: {words.exception(failure)}."
    if missing := re.match(r"No module named '(\w+)", failure.message):
        return f"{cause} Pass --with {missing[1]} (or whichever package provides it)."
    if failure.type == "FileNotFoundError":
        return f"{cause} Put the file beside the script."
    if "cuda" in failure.message.lower() or "NVIDIA" in failure.message:
        return f"{cause} Import it on a machine with a GPU, or remove that use of CUDA."
    return f"{cause} Mend the script so that it runs in eager."
