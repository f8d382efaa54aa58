"""A repro's code, arguments and evidence as they may be stored and shown."""

import functools
import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config.bundle import Bundle, sources_of
from ..core.private_text import QUOTED, conceal
from .paths import scrub
from .stripping import Omissions, Role, neutral_texts, strip, unread_state
from .survey import Survey, survey

REPLACED = "# Strings that may be private have been replaced, and state that no code reads is left out.\n"
# By their keys in JSON.
PROSE = (
    *("reason", "message", "traceback", "log", "unjudged", "unrecorded", "refused", "unavailable", "detail"),
    *("problem", "replays", "reference", "failed_replays", "where", "source", "kernel", "settings", "text"),
)
VALUES = ("path", "other", "eager", "compiled", "unobserved", "break_reasons", "lacking")
# What a dying process itself prints, as against the program.
LAST_WORDS = re.compile(
    r"Fatal Python error|(Current thread|Thread) 0x|  File \".*\", line \d+ in |terminate called|  what\(\):"
    r"|(free|malloc|realloc|munmap_chunk)\(\):|double free|corrupted |\*\*\* stack smashing|.*Assertion `.*failed"
)


def rewrite(value: Any, key: str, change: "Concealer") -> Any:
    if isinstance(value, dict):
        return {name: rewrite(item, name, change) for name, item in value.items() if name != "private"}
    if isinstance(value, list):
        return [rewrite(item, key, change) for item in value]
    return change.field(key, value) if isinstance(value, str) else value


@dataclass(frozen=True)
class Concealer:
    code: Survey
    private: frozenset[str]

    def text(self, text: str) -> str:
        return conceal(scrub(conceal(text, filter(os.path.basename, self.paths))), self.private)

    @functools.cached_property
    def paths(self) -> list[str]:
        """They go first, since shortening would leave a part of each."""
        return [text for text in self.private if "/" in text and not os.path.isdir(text[:4000])]

    def quoted_strings(self, text: str) -> list[str]:
        """In a value or its path, any string that is no name in the code has come from the data."""
        return list(filter(self.code.is_private, (quoted.strip("'\"") for quoted in QUOTED.findall(text))))

    def field(self, key: str, text: str) -> str:
        if key == "output":
            return ""
        if key == "log":
            text = "\n".join(filter(LAST_WORDS.match, text.splitlines()))
        if key in VALUES:
            return self.text(conceal(text, self.quoted_strings(text)))
        return self.text(text) if key in PROSE else text

    def strings_in_values(self, value: Any, key: str = "") -> Iterable[str]:
        if isinstance(value, dict | list):
            parts = value.items() if isinstance(value, dict) else ((key, item) for item in value)
            return [text for name, item in parts for text in self.strings_in_values(item, name)]
        if key == "private" and isinstance(value, str) and self.code.is_private(value):
            return [value]
        return self.quoted_strings(value) if isinstance(value, str) and key in VALUES else []

    def data(self, value: Any) -> Any:
        """Takes JSON. A string that is concealed in a value is also concealed where a reason repeats it."""
        return rewrite(value, "", Concealer(self.code, self.private.union(self.strings_in_values(value))))


@functools.lru_cache(maxsize=64)
def surveyed(sources: tuple[tuple[str, str], ...], is_bundle: bool) -> Survey:
    return survey(dict(sources), is_bundle)


def survey_of(bundle: Bundle) -> Survey:
    """Of model.py, its modules and its script together."""
    parts = [] if bundle.is_script_only else [surveyed(tuple(sources_of(bundle).items()), True)]
    if bundle.script:
        parts.append(surveyed((("script", bundle.script.spec.text),), False))
    names = frozenset[str]().union(*(part.names for part in parts))
    return replace(parts[0], names=names, texts=tuple(text for part in parts for text in part.texts))


def argument_values(bundle: Bundle) -> list[str]:
    words = shlex.split(bundle.meta.args or "")
    return [word.partition("=")[2] if word.startswith("-") and not is_number(word) else word for word in words]


def is_number(word: str) -> bool:
    return word.lstrip("-")[:1].isdigit()


def concealer_for(bundle: Bundle, variables: Iterable[str]) -> Concealer:
    """`variables` are the values of those from --env."""
    found = survey_of(bundle)
    private = filter(found.is_private, (*variables, *argument_values(bundle), *found.texts))
    return Concealer(found, frozenset(private))


def public_arguments(bundle: Bundle) -> str | None:
    """A script's options keep their names, and their numbers."""
    if not bundle.meta.args:
        return bundle.meta.args
    found, words = survey_of(bundle), shlex.split(bundle.meta.args)
    values = argument_values(bundle)
    if not any(map(found.is_private, values)):
        return bundle.meta.args
    pairs = zip(words, values, strict=True)
    return shlex.join(
        word.removesuffix(value) + "PRIVATE" if found.is_private(value) else word for word, value in pairs
    )


def public_argument(argument: str) -> str:
    """How a repro was named on the command line, without the folders that lie outside the project."""
    is_outside = os.path.isabs(argument) or argument.startswith(("..", "~"))
    if not is_outside:
        return argument
    relative = os.path.relpath(argument)
    return Path(argument).name if relative.startswith("..") else relative


def public_code(bundle: Bundle) -> str:
    """For display where no script was exported. Nothing is run, so it leaves out all that it could."""
    role: Role = "script" if bundle.is_script_only else "model"
    numbers = bundle.script.private_numbers if bundle.script else ()
    return displayed(bundle.code, role, survey_of(bundle), numbers)


@functools.lru_cache(maxsize=64)
def displayed(code: str, role: Role, found: Survey, numbers: tuple[str, ...]) -> str:
    state = frozenset(unread_state(code, found) if role == "model" else ())
    texts = neutral_texts([*filter(found.is_private, found.texts), *numbers])
    stripped = strip(code, role, found, Omissions(texts, state, found.unused, True))
    is_unchanged = stripped == strip(code, role, found, Omissions(definitions=found.unused))
    return stripped if is_unchanged else f"{stripped.rstrip()}\n\n{REPLACED}"
