"""Finding a program's own values in an exception's text, while its variables can still be looked
at.
"""

import dis
import os
import re
import traceback
import types
from collections.abc import Iterable, Iterator
from typing import Optional

from .files import is_users
from .private_text import QUOTED, conceal, may_be_private, strings_in, variables_in

QUOTE_THEIR_DATA = (KeyError, OSError, ValueError)


def chain_of(error: Optional[BaseException]) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def is_users_frame(frame: types.FrameType) -> bool:
    """Inductor's generated modules lie outside its package, and are named after it."""
    return is_users(frame.f_globals) and not frame.f_globals.get("__name__", "").startswith(
        "torch."
    )


def strings_of(error: BaseException) -> Iterator[str]:
    """The parts of its message that come from the program."""
    innermost = error.__traceback__
    while innermost and innermost.tb_next:
        innermost = innermost.tb_next
    if innermost is None:
        return
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    code = innermost.tb_frame.f_code
    message = str(error)
    raises = dis.opname[code.co_code[innermost.tb_lasti]] == "RAISE_VARARGS" or isinstance(
        error, SystemExit
    )
    has_words = any(map(may_be_private, re.findall(r"[\w.]+", message)))
    if raises and has_words and is_users_frame(innermost.tb_frame):
        yield message
    in_compiler = any(
        frame.f_globals.get("__name__", "").startswith("torch._inductor") for frame in frames
    )
    if isinstance(error, QUOTE_THEIR_DATA) and not in_compiler:
        yield from (quoted.strip("'\"") for quoted in QUOTED.findall(message))
    for frame in filter(is_users_frame, frames):
        yield from strings_in([*variables_in(frame.f_locals), *variables_in(frame.f_globals)])


def private_strings(error: BaseException, text: str, values: Iterable[object]) -> list[str]:
    """Returns the private strings that occur in the text.

    `values` are the program's, besides those in the traceback.
    """
    found = set(strings_in(values))
    for link in chain_of(error):
        found.update(strings_of(link))

    # Frames and compiler commands keep their paths, which are shortened later.
    present = (one for one in found if conceal(text, [one]) != text)
    return sorted(
        one for one in present if not os.path.isdir(one[:4000]) and not one.endswith(".py")
    )
