"""The ways in which a job ends without an answer."""

import os
import re
import subprocess
import traceback
from typing import Optional

from . import words
from .evidence import Failure
from .files import PACKAGE
from .private_errors import private_strings

# Set in workers, whose answers are stored and shared. The library speaks only to its caller.
CONCEALS = "REPROMATRIX_CONCEALS"
# Our own frames say nothing about a user's failure, and would put this machine's paths into
# reports.
OWN_FRAMES = re.compile(
    rf'(?m)^(  File "{re.escape(str(PACKAGE))}/.*\n?(    .*\n)*|Extension modules: .*\n?)'
)


# One of the C++ compiler's, with its lines of source and its notes. Dozens of them would crowd out
# the error.
COMPILERS_WARNING = re.compile(
    r"(?m)^\S.*:\d+:\d+: warning: .*\n(( +\d* \|.*|\S.*:\d+:\d+: note: .*)\n)*"
)


class Refusal(Exception):
    """The job's input cannot be used. The message names the cause and the way out."""


class CannotRepeat(Refusal):
    """Running this call again would change the program that made it.

    The message begins with "it".
    """


class Unavailable(Exception):
    """This release or machine lacks something that the job needs."""


class UnprotectedFiles(Exception):
    """Nothing on this machine could keep a script from changing the user's files."""


class DeviceUnusable(Exception):
    """The machine has the device and the build was made for it,
    but the two do not work together.
    """


def shortened(text: str) -> str:
    """Its start and its end stay.

    So do its innermost frames, which tell failures apart, however long the message.
    """
    if len(text) <= 12000:
        return text
    innermost = text.rfind('\n  File "')
    if innermost > len(text) - 8000:
        parts = [text[:2000], text[-10000:]]
    elif innermost <= 4000:
        parts = [text[:6000], text[-6000:]]
    else:
        parts = [text[:2000], text[innermost - 2000 : innermost + 2000], text[-6000:]]
    return "\n[...]\n".join(parts)


def describe_error(error: BaseException, *values: object) -> Failure:
    """Name the innermost cause, which identifies a failure better than the wrappers around it.

    `values` are the program's. In a worker, the strings that they hold are marked as private.
    """
    inner = error
    while isinstance(wrapped := getattr(inner, "inner_exception", None), BaseException):
        inner = wrapped
    frames = traceback.extract_tb(inner.__traceback__ or error.__traceback__)
    theirs = [frame.name for frame in frames if not frame.filename.startswith(f"{PACKAGE}/")]
    text = OWN_FRAMES.sub(
        "", "".join(traceback.format_exception(type(error), error, error.__traceback__))
    )
    cause: Optional[BaseException] = inner
    while cause and not isinstance(cause, subprocess.CalledProcessError):
        cause = cause.__context__
    # Inductor reports only what g++ printed, which is nothing if it was killed.
    if isinstance(cause, subprocess.CalledProcessError) and cause.returncode < 0:
        text += f"{subprocess.CalledProcessError(cause.returncode, '...')}\n"
    text = COMPILERS_WARNING.sub("", text)
    message = COMPILERS_WARNING.sub("", str(inner)).strip()
    private = private_strings(error, f"{message}\n{text}", values) if CONCEALS in os.environ else []
    function = theirs[-1] if theirs else ""
    is_ours = began_in_our_hooks(inner) or None
    return Failure(
        type(inner).__name__, message[:2000], function, shortened(text), private or None, is_ours
    )


def began_in_our_hooks(error: BaseException) -> bool:
    """Triton's interpreter wraps an exception once for each function that it leaves."""
    while type(error).__name__ == "InterpreterError" and error.__cause__:
        error = error.__cause__
    innermost = traceback.extract_tb(error.__traceback__)[-1:]
    return any(frame.filename.startswith(f"{PACKAGE}/engine/torch_private/") for frame in innermost)


def in_words(error: Exception) -> str:
    """A refusal is its own reason."""
    return str(error) if isinstance(error, Refusal) else words.exception(describe_error(error))


def trouble(error: Exception) -> str:
    """Why a part of a check could not be made.

    Running out of memory is no reason to judge by a weaker one.
    """
    if (
        isinstance(error, MemoryError)
        or "allocate memory" in str(error)
        or "out of memory" in str(error)
    ):
        raise error
    return in_words(error)
