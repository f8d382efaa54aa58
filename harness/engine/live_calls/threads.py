"""The job's other threads, which would see a call's variables while they point at copies."""

from __future__ import annotations

import sys
import threading
import traceback
import types

from ...core.files import is_users

OURS = __name__.partition(".")[0]
# The threads that these start never run the user's code.
HOUSEKEEPING = (
    OURS,
    "torch",
    "tqdm",
    "filelock",
    "huggingface_hub",
    "tensorboard",
    "wandb",
    "multiprocessing.queues",
    "execnet",
    "pytest_timeout",
    "pytest_rerunfailures",
    "ipykernel",
    "IPython",
    "zmq",
    "debugpy",
)
# A thread that is in one of these, by module and function, does nothing until the call has been
# judged.
WAITING = {
    (f"{__package__}.aside", "aside"),
    ("torch.autograd.graph", "_engine_run_backward"),
    ("concurrent.futures.thread", "_worker"),
}


def module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def may_run_users_code(innermost: types.FrameType) -> bool:
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    own = [
        frame
        for frame in frames
        if module_of(frame) not in ("threading", "concurrent.futures._base")
    ]
    if not own:  # A timer, whose function is still to come.
        return True
    if (module_of(own[0]), own[0].f_code.co_name) in WAITING:
        return False
    is_housekeeping = f"{module_of(own[-1])}.".startswith(
        tuple(f"{name}." for name in HOUSEKEEPING)
    )
    return not is_housekeeping or any(is_users(frame.f_globals) for frame in own)


def has_other_threads() -> bool:
    frames = sys._current_frames()  # noqa: SLF001
    frames.pop(threading.get_ident())
    return any(map(may_run_users_code, frames.values()))
