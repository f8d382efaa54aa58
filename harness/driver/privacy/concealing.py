"""A repro's code, arguments and evidence as they may be stored and shown."""

import functools
import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...core.private_text import CONCEALED, QUOTED, conceal
from ..config.bundle import Bundle, sources_of
from .paths import scrub
from .stripping import Omissions, Role, neutral_texts, strip, unread_state
from .survey import Survey, survey

REPLACED = (
    "# Strings that may be private have been replaced, and state that no code reads is left out.\n"
)
# By their keys in JSON. A text under any other key is concealed as a sentence.
OUR_OWN = (
    "kind",
    "role",
    "stage",
    "verdict",
    "given",
    "test",
    "outcome",
    "killed_for",
    "dtype",
    "dtypes",
    "devices",
)
OF_THE_CELL = ("id", "bundle", "values", "layout", "type", "code_digest", "digest", "form")
CODE = ("traceback", "source", "kernel")
VALUES = (
    "cause",
    "path",
    "other",
    "eager",
    "compiled",
    "unobserved",
    "break_reasons",
    "lacking",
    "change",
    "shown",
    "condition",
    "options",
)
FRAMES = re.compile(r'(?m)((?:^  File ".*\n(?:    .*\n)*)+)')
# A string goes first, since it may hold that sign.
COMMENT = re.compile(rf"({QUOTED.pattern})| +#.*")
# What a dying process itself prints, as against the program.
LAST_WORDS = re.compile(
    r"Fatal Python error|(Current thread|Thread) 0x|  File \".*\", "
    r"line \d+ in |terminate called|  what\(\):"
    r"|(free|malloc|realloc|munmap_chunk)\(\):|double free|corrupted |\*\*\* stack smashing"
    r"|.*Assertion `.*failed"
)


def conceal_in_messages(traceback: str, private: list[str]) -> str:
    """Conceals a traceback's messages, but not its frames, whose source may use the same words as
    names.
    """
    parts = FRAMES.split(traceback)
    return "".join(
        part if index % 2 else conceal(part, private) for index, part in enumerate(parts)
    )


def without_comments(text: str) -> str:
    """A traceback quotes whole lines of the program."""

    def in_frames(frames: re.Match[str]) -> str:
        return COMMENT.sub(lambda found: found[1] or "", frames[0])

    return FRAMES.sub(in_frames, text)


@dataclass(frozen=True)
class Concealer:
    source: Survey
    # Values of variables and arguments. They are concealed wherever they stand.
    given: frozenset[str]
    # Strings of the source and the data. Only where they are quoted, since "compiled" is one, and a
    # word of ours too.
    quoted: frozenset[str]
    folder: str  # Of the repro. A space in it would end the path for `scrub`.

    def without_given(self, text: str) -> str:
        has_space = any(map(str.isspace, self.folder))
        return scrub(conceal(text.replace(self.folder, "...") if has_space else text, self.given))

    def text(self, text: str) -> str:
        for private in sorted((one for one in self.quoted if one in text), key=len, reverse=True):
            text = text.replace(f"'{private}", f"'{CONCEALED}").replace(
                f'"{private}', f'"{CONCEALED}'
            )
        return self.without_given(text)

    def code(self, text: str) -> str:
        """Conceals strings.

        It is for lines of source, in which a string may also be a part of an f-string.
        """
        present = [one for one in self.quoted if conceal(text, [one]) != text]

        def conceal_within(string: re.Match[str]) -> str:
            is_a_frames_file = text.endswith("File ", 0, string.start())
            return string[0] if is_a_frames_file else conceal(string[0], present)

        text = QUOTED.sub(conceal_within, text) if present else text
        return self.without_given(conceal(without_comments(text), filter(str.isdigit, present)))

    def field(self, key: str, text: str) -> str:
        if key == "output":
            return ""
        if key == "log":
            text = "\n".join(filter(LAST_WORDS.match, text.splitlines()))
        if key in CODE:
            return self.code(text)
        return text if key in OUR_OWN or key in OF_THE_CELL else self.text(text)

    def strings_in_values(self, value: object, key: str = "") -> list[str]:
        """In a result or its path, any string that is no name in the code has come
        from the data.
        """
        if isinstance(value, dict | list):
            parts = value.items() if isinstance(value, dict) else ((key, item) for item in value)
            return [text for name, item in parts for text in self.strings_in_values(item, name)]
        strings = QUOTED.findall(value) if isinstance(value, str) and key in VALUES else []
        return list(filter(self.source.is_private, (string.strip("'\"") for string in strings)))

    def rewrite(self, value: object, key: str = "") -> object:
        if isinstance(value, list):
            return [self.rewrite(item, key) for item in value]
        if not isinstance(value, dict):
            return self.field(key, value) if isinstance(value, str) else value
        fields = dict(value)
        # It is a Failure.
        if private := list(filter(self.source.is_private, fields.pop("private", ()))):
            fields["message"] = conceal(fields["message"], private)
            fields["traceback"] = conceal_in_messages(fields["traceback"], private)
        return {name: self.rewrite(item, name) for name, item in fields.items()}

    def data(self, value: Any) -> Any:
        """Takes JSON. A string that is concealed in a result is also concealed where a reason
        repeats it.
        """
        return replace(self, quoted=self.quoted.union(self.strings_in_values(value))).rewrite(value)


@functools.lru_cache(maxsize=64)
def surveyed(sources: tuple[tuple[str, str], ...], is_bundle: bool) -> Survey:
    return survey(dict(sources), is_bundle)


def survey_of(bundle: Bundle) -> Survey:
    """Of model.py, its modules and its script together."""
    parts = [] if bundle.is_script_only else [surveyed(tuple(sources_of(bundle).items()), True)]
    if bundle.script:
        parts.append(surveyed((("script", bundle.script.spec.text),), False))
    names = frozenset[str]().union(*(part.names for part in parts))
    return replace(
        parts[0], names=names, texts=tuple(text for part in parts for text in part.texts)
    )


def argument_values(bundle: Bundle) -> list[str]:
    words = shlex.split(bundle.meta.args or "")
    names = survey_of(bundle).names

    def is_option(word: str) -> bool:
        return word.startswith("-") and not is_number(word)

    return [value_in(word, names) if is_option(word) else word for word in words]


def value_in(option: str, names: frozenset[str]) -> str:
    """A short option may have its value attached, as in -pSECRET. A longer name is one only if the
    script has it.
    """
    name, _, value = option.partition("=")
    is_name = name.startswith("--") or len(name) <= 2 or name in names or name[1:] in names
    return value if is_name else option[2:]


def is_number(word: str) -> bool:
    return word.lstrip("-")[:1].isdigit()


def concealer_for(bundle: Bundle, variables: Iterable[str]) -> Concealer:
    """`variables` are the values of those from --env."""
    found = survey_of(bundle)
    given = filter(found.is_private, (*variables, *argument_values(bundle)))
    folder = os.path.dirname(bundle.script.spec.path) if bundle.script else str(bundle.folder)
    return Concealer(
        found, frozenset(given), frozenset(filter(found.is_private, found.texts)), folder
    )


def public_arguments(bundle: Bundle) -> str | None:
    """A script's options keep their names, and their numbers."""
    if not bundle.meta.args:
        return bundle.meta.args
    found = survey_of(bundle)
    words = shlex.split(bundle.meta.args)
    values = argument_values(bundle)
    if not any(map(found.is_private, values)):
        return bundle.meta.args
    pairs = zip(words, values, strict=True)
    return shlex.join(
        word.removesuffix(value) + "PRIVATE" if found.is_private(value) else word
        for word, value in pairs
    )


def public_argument(argument: str) -> str:
    """How a repro was named on the command line,
    without the folders that lie outside the project.
    """
    is_outside = os.path.isabs(argument) or argument.startswith(("..", "~"))
    if not is_outside:
        return argument
    relative = os.path.relpath(argument)
    return Path(argument).name if relative.startswith("..") else relative


def public_code(bundle: Bundle) -> str:
    """Returns the source for display where no script was exported.

    Nothing is run, so it leaves out all that it could.
    """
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
