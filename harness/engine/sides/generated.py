"""What inductor generated for a cell."""

from __future__ import annotations

import hashlib
import re
from dataclasses import replace
from pathlib import Path

from ...core.evidence import Compilation

LIMIT = 2 << 20
# Older releases quote a Triton kernel in a call of async_compile, and newer ones write it straight
# into the module.
KERNEL = re.compile(r"= async_compile\.(?!triton)\w+\(|@triton_heuristics\.\w+\(")


def essence(source: str) -> str:
    """The code without comments, cache paths and the benchmark that follows it."""
    source = re.split(r"^def (?:benchmark_compiled_module|get_args)\(", source, flags=re.M)[0]
    source = re.sub(r'#include "/[^"]*"', "#include", source)
    return "\n".join(
        line for line in source.splitlines() if line.strip() and not re.match(r"\s*#( |$)", line)
    )


class GeneratedCode:
    """Each module is saved in the job's folder at once, so that a kernel which kills the process is
    not lost.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.room = LIMIT
        self.sources: list[str] = []
        self.notes: set[str] = set()

    def add(self, source: str, call: int) -> None:
        self.sources.append(source)
        text = f"# Generated in call {call + 1}.\n{source}\n\n"[: self.room]
        self.room -= len(text)
        self.append(text)

    def note(self, call: int, event: str) -> None:
        """Notes the code on a line of its own, even after a module that was cut short."""
        if (text := f"\n# Call {call + 1} {event}.\n") not in self.notes:
            self.notes.add(text)
            self.append(text)

    def append(self, text: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(text)

    def summary(self, counted: Compilation) -> Compilation:
        code = "\n".join(map(essence, self.sources))
        return replace(
            counted,
            code_digest=hashlib.sha256(code.encode()).hexdigest()[:16] if self.sources else None,
            kernels=len(KERNEL.findall(code)),
            library_calls=sorted(
                set(re.findall(r"(?:extern_kernels|torch\.ops\.aten)\.(\w+)[.(]", code))
            )[:20],
        )
