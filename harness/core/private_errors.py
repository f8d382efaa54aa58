"""Taking a program's own values out of an exception's text, while its variables can still be looked at."""

import dis
import os
import traceback
from collections.abc import Iterable, Iterator
from typing import Optional

from .files import is_users
from .judge import OUT_OF_MEMORY, machine_fault
from .private_text import QUOTED, conceal, strings_in, variables_in

QUOTE_THEIR_DATA = (KeyError, OSError, ValueError)


def chain_of(error: Optional[BaseException]) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def strings_of(error: BaseException) -> Iterator[str]:
    """The parts of its message that come from the program."""
    innermost = error.__traceback__
    while innermost and innermost.tb_next:
        innermost = innermost.tb_next
    if innermost is None:
        return
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    code, message = innermost.tb_frame.f_code, str(error)
    is_raised_by_user = is_users(innermost.tb_frame.f_globals) and (
        dis.opname[code.co_code[innermost.tb_lasti]] == "RAISE_VARARGS" or isinstance(error, SystemExit)
    )
    if is_raised_by_user and message not in code.co_consts:  # A literal is concealed with the rest of the source.
        yield message
    in_compiler = any(frame.f_globals.get("__name__", "").startswith("torch._inductor") for frame in frames)
    if isinstance(error, QUOTE_THEIR_DATA) and not in_compiler:
        yield from (quoted.strip("'\"") for quoted in QUOTED.findall(message))
    for frame in (frame for frame in frames if is_users(frame.f_globals)):
        yield from strings_in([*variables_in(frame.f_locals), *variables_in(frame.f_globals)])


def private_strings(error: BaseException, text: str, values: Iterable[object]) -> list[str]:
    """Those that occur in the text. `values` are the program's, besides those in the traceback."""
    found = set(strings_in(values))
    for link in chain_of(error):
        found.update(strings_of(link))

    def signs(text: str) -> object:
        return machine_fault(text), bool(OUT_OF_MEMORY.search(text))

    # Frames and compiler commands keep their paths, which are shortened later. And the verdict must not change.
    present = (one for one in found if not os.path.isdir(one[:4000]) and not one.endswith(".py"))
    return [one for one in present if (hidden := conceal(text, [one])) != text and signs(hidden) == signs(text)]
