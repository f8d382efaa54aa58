"""Whether a candidate has gradients of its own.

One that only computes results must not be blamed for lacking them.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import torch

from ...core import words
from ...core.call import Args, Kwargs
from ...core.failures import Refusal
from .. import torch_private
from ..live_calls.aside import Side
from ..live_calls.call_observer import CallObserver
from ..live_calls.guard import LEAVE_UNWRITTEN, NeedsCompiler
from ..numerics.tensors import checksum, is_castable, is_plain, tensors_in
from ..numerics.unwritten import fill_as_unwritten
from ..numerics.walk import Slot, tensor_slots
from ..torch_private import DispatchMode
from ..torch_private.kernels import before_each_launch, checked_kernels
from ..torch_private.kernels.sample import CannotSample, TooSlow
from .guarded_run import without_compiled_calls
from .sides import RewriteAsReference, RewriteCandidate, RewriteCase

HAS_NONE = "the candidate has no backward pass"
TOO_SLOW = "its backward pass would take Triton's interpreter too long"


class Found(BaseException):
    """Ends the run as soon as the answer is known. No handler of the program's catches this."""

    def __init__(self, lack: str | None) -> None:
        self.lack = lack


class UnseenWrites(DispatchMode):
    """Notices values that no operator of torch's has computed, as those of an extension or of
    NumPy.
    """

    def __init__(self) -> None:
        super().__init__()
        self.latest: dict[int, tuple[torch.Tensor, object]] = {}  # By storage.
        self.has_found = False

    def verify(self, tensors: list[torch.Tensor]) -> None:
        for tensor in filter(is_plain, tensors):
            known, mark = self.latest.get(torch_private.storage_id(tensor), (None, None))
            is_lent = not tensor.untyped_storage().resizable()
            if is_castable(tensor):
                self.has_found |= is_lent or (known is not None and checksum(known) != mark)

    def dispatch(self, func: Any, args: Args, kwargs: Kwargs) -> object:
        self.verify(tensors_in([args, list(kwargs.values())]))
        result = func(*args, **kwargs)
        for tensor in filter(is_plain, tensors_in(result)):
            if func.overloadpacket.__name__ in LEAVE_UNWRITTEN:
                fill_as_unwritten(tensor)
            key = torch_private.storage_id(tensor)
            known = self.latest[key][0] if key in self.latest else tensor
            self.latest[key] = known, checksum(known)
        return result


def require_autograd_to_see(arguments: list[object]) -> None:
    """Within an autograd.Function gradients are switched off, so this launch is outside one."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(arguments)):
        raise Found(HAS_NONE)


@dataclass(eq=False)
class ProbedRewrite(RewriteAsReference):
    wanted_results: frozenset[str] = frozenset()  # Those through which the reference has gradients.

    def run_seeded_backward(
        self, observer: CallObserver, reached: list[Slot], mode: DispatchMode | None
    ) -> None:
        results = [slot for slot in tensor_slots(reached) if slot.path.startswith("out")]
        ends = {slot.path: slot.value for slot in results if slot.value.requires_grad}
        nodes = torch_private.backward_nodes(list(ends.values()))
        if not ends or any("NotImplemented" in node.name() for node in nodes):
            raise Found(HAS_NONE)
        if isinstance(mode, UnseenWrites) and not any(map(torch_private.is_users_backward, nodes)):
            mode.verify([slot.value for slot in results])
            if mode.has_found:
                raise Found(HAS_NONE)
        unlike = sorted(ends.keys() ^ self.wanted_results)
        raise Found(f"only one side has a gradient through {unlike[0]}" if unlike else None)


def probe(case: ProbedRewrite) -> None:
    try:
        with without_compiled_calls(), before_each_launch(require_autograd_to_see):
            case.observe((), UnseenWrites())
    except NeedsCompiler:
        case.observe(())


def lack_of_gradients(reference: RewriteCase, candidate: RewriteCandidate) -> str | None:
    """Why they cannot be compared, if so. The reference has run with its backward pass."""
    wanted = frozenset(path for _, path in reference.first.differentiable)
    candidate.prepare(reference)
    own = {field.name: getattr(candidate.own, field.name) for field in fields(candidate.own)}
    try:
        with checked_kernels():
            probe(ProbedRewrite(**{**own, "side": Side.COMPILED}, wanted_results=wanted))
    except Found as found:
        return found.lack
    except (TooSlow, CannotSample):
        return TOO_SLOW
    except Refusal as refusal:
        return str(refusal)
    except Exception as error:
        failure = words.exception(reference.describe_failure(error))
        return f"the candidate raises where its inputs require them ({failure})"
    return HAS_NONE
