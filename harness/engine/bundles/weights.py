"""Give a freshly built model its weights: from sd.pt, or as they were first made from the seed."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import torch

from ...core.failures import Refusal
from ...core.files import locked
from .. import torch_private
from ..numerics.tensors import Converter, is_plain, replace_data
from ..numerics.walk import Slot
from .codec import load_tensor_file

WRAPPERS = ("state_dict", "model_state_dict", "model", "module")
PREFIXES = ("_orig_mod.", "module.")


def state_dict_in(checkpoint: object, wanted: set[str]) -> dict[str, torch.Tensor]:
    while isinstance(checkpoint, dict) and set(checkpoint) != wanted:
        nested = [key for key in WRAPPERS if isinstance(checkpoint.get(key), dict)]
        if len(nested) > 1:
            raise Refusal(
                f"sd.pt holds several state_dicts ({', '.join(nested)}); save only the one you mean"
            )
        if not nested:
            break
        checkpoint = checkpoint[nested[0]]
    if not isinstance(checkpoint, dict) or not all(isinstance(key, str) for key in checkpoint):
        raise Refusal("sd.pt must hold a state_dict: torch.save(model.state_dict(), 'sd.pt')")
    return checkpoint


def without_wrappers(key: str, wanted: set[str]) -> str:
    name = key if key in wanted else key.replace("._orig_mod.", ".")
    while name not in wanted and name.startswith(PREFIXES):
        name = name.partition(".")[2]
    return name


def match_keys(stored: object, wanted: set[str]) -> dict[str, torch.Tensor]:
    """Take a state_dict out of a checkpoint, and the marks of torch.compile and DDP
    off its keys.
    """
    named = {}
    for key, value in state_dict_in(stored, wanted).items():
        name = without_wrappers(key, wanted)
        if name in named:
            raise Refusal(f"sd.pt has two entries for {name}, with and without a prefix; keep one")
        named[name] = value
    problems = []
    if missing := sorted(
        key for key in wanted - set(named) if not key.endswith("num_batches_tracked")
    ):
        problems.append(f"lacks {', '.join(missing[:5])}")
    if extra := sorted(set(named) - wanted):
        problems.append(f"has no place for {', '.join(extra[:5])}")
    if problems:
        raise Refusal(
            f"sd.pt does not fit the model that build() returns: it {' and '.join(problems)}"
        )
    return named


def assign(
    target: torch.Tensor, stored: torch.Tensor, name: str, copy: Converter, shared: bool
) -> None:
    """Load values, taking the stored dtype and any stored layout that is not the ordinary one."""
    if target.shape != stored.shape:
        raise Refusal(
            f"sd.pt: {name} has shape {list(stored.shape)}, "
            f"but the model's has {list(target.shape)}"
        )
    ordinary = (
        is_plain(stored)
        and is_plain(target)
        and stored.is_contiguous()
        and 0 not in target.stride()
    )
    whole = ordinary and stored.untyped_storage().nbytes() == stored.numel() * stored.element_size()
    if whole and not shared and target.dtype == stored.dtype:
        target.data.copy_(stored.detach())
    else:
        replace_data(target, copy(stored))


def load_state_dict(model: Any, path: Path) -> set[int]:
    """Return the ids of the tensors that sd.pt filled."""
    if not isinstance(model, torch.nn.Module):
        raise Refusal("sd.pt needs build() to return an nn.Module; return one, or remove sd.pt")
    own = model.state_dict(keep_vars=True)
    stored = match_keys(load_tensor_file(path, mmap=True), set(own))
    live = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    lazy = any(torch_private.is_lazy(tensor) for tensor in own.values())
    if lazy or not all(id(tensor) in live for tensor in own.values()):
        model.load_state_dict(stored)  # Lazy, packed or extra state needs the module's own loader.
        return live
    copy = Converter("cpu", copy=True)
    targets: dict[int, set[int]] = {}
    for name, value in stored.items():
        if not isinstance(value, torch.Tensor):
            raise Refusal(f"sd.pt: {name} is a {type(value).__name__}, not a tensor")
        if is_plain(value) and is_plain(own[name]):
            targets.setdefault(torch_private.storage_id(value), set()).add(
                torch_private.storage_id(own[name])
            )
    for name, value in stored.items():
        assign(
            own[name],
            value,
            name,
            copy,
            is_plain(value) and len(targets.get(torch_private.storage_id(value), ())) > 1,
        )
    return {id(own[name]) for name in stored}


def share_seeded(slots: list[Slot], cache: Path) -> None:
    """Save these tensors if this is the first release to build them, and load them otherwise.

    One seed gives different numbers on different releases, so the seed alone would not do.
    """
    tensors = {slot.path: slot.value for slot in slots if is_plain(slot.value)}
    if not tensors:
        return
    with locked(cache.with_suffix(".lock")):
        saved = None
        with contextlib.suppress(Refusal):
            saved = load_tensor_file(cache, mmap=True) if cache.exists() else None
        if saved is None:
            partial = cache.with_suffix(f".{os.getpid()}.tmp")
            # As bytes, so that dtypes which an older release cannot load do not spoil the file for
            # it.
            flat = {
                path: t.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
                for path, t in tensors.items()
            }
            torch.save(flat, partial)
            partial.replace(cache)
            return
    for path, tensor in tensors.items():
        if path in saved and saved[path].numel() == tensor.numel() * tensor.element_size() > 0:
            values = saved[path].view(tensor.dtype).view(tensor.shape)
            if 0 not in tensor.stride():
                tensor.data.copy_(values)
