"""Figures and short phrases, written in one way wherever they appear."""

import re
import signal
from collections.abc import Iterable, Sequence
from typing import Optional, Union

from .evidence import EagerRun, Failure, Output, Stage
from .private_text import conceal

STAGES: dict[Optional[Stage], str] = {
    Stage.LOAD: "while the bundle was being loaded",
    Stage.EAGER: "in eager",
    Stage.COMPILED: "in the compiled run",
    Stage.AFTER_EAGER_RAISED: "in the compiled run, after the program had raised in eager",
    Stage.JUDGE: "while the results were being compared",
}
LOWER_CASE_NAMES = ("torch", "repromatrix", "cuda", "cpu")
LISTED_ITEMS = 4
ADDRESS = re.compile(r" at 0x[0-9a-f]+(?=>)")  # Of an object. It differs from run to run.
COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")


def sentence(text: str) -> str:
    """With a capital letter, unless it begins with a name from code, and with a full stop."""
    text = text.strip().removesuffix(":")
    first_word = text.partition(" ")[0].rstrip(",").removesuffix("'s")
    if first_word.isalpha() and first_word.islower() and first_word not in LOWER_CASE_NAMES:
        text = text[0].upper() + text[1:]
    return text if not text or text.endswith((".", "!", "?")) else f"{text}."


def sentences(*texts: Optional[str]) -> str:
    return " ".join(sentence(text) for text in texts if text)


def listing(items: Iterable[str]) -> str:
    unique = list(dict.fromkeys(items))
    if len(unique) > LISTED_ITEMS:
        return f"{', '.join(unique[: LISTED_ITEMS - 1])} and {len(unique) - LISTED_ITEMS + 1} more"
    return " and ".join(filter(None, [", ".join(unique[:-1]), *unique[-1:]]))


def release_listing(releases: Iterable[str]) -> str:
    """They come oldest first. A long list keeps its ends, since a reader looks for the newest."""
    unique = list(dict.fromkeys(releases))
    if len(unique) > LISTED_ITEMS:
        return f"{unique[0]}, {unique[-1]} and {len(unique) - 2} releases between them"
    return listing(unique)


def number(value: Union[float, str, None], digits: int = 2) -> str:
    if value is None:
        return "inf"
    if isinstance(value, str) and value.lstrip("-").isdigit():
        return value
    text = f"{float(value):.{digits}g}"
    if "e+" in text and abs(float(text)) < 1e5:
        return f"{float(text):.0f}"
    return text.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def share(fraction: float) -> str:
    return f"{number(fraction * 100)}%" if fraction >= 1e-3 else number(fraction)


def told_apart(left: str, right: str) -> tuple[str, str]:
    """Two values with just enough digits to show their difference."""
    digits = next(
        (digits for digits in range(3, 17) if number(left, digits) != number(right, digits)), 16
    )
    return number(left, digits + 1), number(right, digits + 1)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def during(stage: Optional[Stage]) -> str:
    return STAGES.get(stage, "while starting")


def signal_name(status: Optional[int]) -> Optional[str]:
    """Returns the name of the signal that has ended a process with this status, if one has."""
    if status is None or status >= 0:
        return None
    names = {number.value: number.name for number in signal.Signals}
    return names.get(-status, f"signal {-status}")


def exit_of(status: Optional[int]) -> str:
    killer = signal_name(status)
    return f"was killed by {killer}" if killer else f"exited with status {status}"


def ending(status: Optional[int]) -> str:
    return exit_of(status) + (" before it had finished" if status is None or status >= 0 else "")


def exception(failure: Failure) -> str:
    """Its first line, and the C++ compiler's own complaint if there is one."""
    message = conceal(failure.message, failure.private or ())
    first, *rest = [line.strip() for line in message.splitlines() if line.strip()] or [
        f"in {failure.function}"
    ]
    complaints = [line.partition("error: ")[2] for line in rest if "error: " in line]
    text = ADDRESS.sub("", ": ".join([first, *filter(None, complaints[:1])]))
    return f"{failure.type}: {visible(text)[:300]}"


def visible_letter(letter: str) -> str:
    return letter if letter.isprintable() or letter in "\n\t" else ascii(letter)[1:-1]


def visible(text: str) -> str:
    """Returns the text without a terminal's colours.

    Any other character that cannot be seen is written as Python escapes it.
    """
    letters = COLOUR.sub("", text)
    return "".join(map(visible_letter, letters))


def when(output: Output, run: Optional[EagerRun]) -> str:
    """Steps count from 0, as a training loop's do."""
    if run and run.is_training:
        return f"at step {output.call}"
    return f"in call {output.call + 1}" if run and run.calls > 1 else ""


def largest_difference(outputs: Sequence[Output]) -> Output:
    """A flipped code alarms people more than a last digit does; otherwise the largest relative
    difference.
    """

    def weight(output: Output) -> tuple[bool, bool, float]:
        found = output.differences
        size = 0.0
        if found:
            size = (found.max_abs or 0) / (found.magnitude or 1)
        return not output.only_open, bool(output.step), size

    return max((output for output in outputs if output.differs), key=weight)
