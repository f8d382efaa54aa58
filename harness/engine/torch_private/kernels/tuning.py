"""Running each of the configurations among which `triton.autotune` would choose by timing them."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from ....core.call import Args, Kwargs
from . import is_interpreting
from .hooks import hooked


@dataclass
class Choice:
    """Every autotuned kernel takes its configuration of this number, or its last."""

    number: int = 0
    # Each such kernel is then also run beforehand, as it is to be timed.
    is_first_call: bool = False
    offered: int = 1  # The most that any kernel had.
    # In words, by the name of each kernel that had so many.
    taken: dict[str, str] = field(default_factory=dict)


def settings_of(tuner: Any, config: Any) -> dict[str, object]:
    """Warps and stages mean nothing to the interpreter, unless the kernel reads them."""
    settings = {name: value for name, value in config.all_kwargs().items() if value is not None}
    return {
        name: value
        for name, value in settings.items()
        if name in tuner.arg_names or not is_interpreting()
    }


def distinct_configurations(tuner: Any, args: Args, kwargs: Kwargs) -> list[Any]:
    tuner.nargs = dict(zip(tuner.arg_names, args))
    configs = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
    distinct: dict[str, Any] = {}
    for config in configs:
        distinct.setdefault(repr([settings_of(tuner, config), config.pre_hook]), config)
    return list(distinct.values())


def run_as_if_timed(real: Any, tuner: Any, args: Args, kwargs: Kwargs) -> None:
    named = {**dict(zip(tuner.arg_names, args)), **kwargs, **tuner.configs[0].all_kwargs()}
    tuner.pre_hook(named)
    real(tuner, *args, **kwargs)
    tuner.post_hook(named, exception=None)
    tuner.pre_hook(named, reset_only=True)


def chosen_configurations(choice: Choice) -> contextlib.AbstractContextManager[None]:
    """Nothing is timed, and Triton's own record of the fastest stays as it is."""
    autotuner = sys.modules.get("triton.runtime.autotuner")
    launched = set[int]()

    def run(real: Any, tuner: Any, *args: object, **kwargs: object) -> object:
        configs = distinct_configurations(tuner, args, kwargs)
        config = configs[min(choice.number, len(configs) - 1)]
        choice.offered = max(choice.offered, len(configs))
        has_choice = len(tuner.configs) > 1
        if has_choice and choice.number < len(configs):
            settings = settings_of(tuner, config).items()
            choice.taken[tuner.base_fn.__name__] = ", ".join(
                f"{name}={value}" for name, value in settings
            )
        with mock.patch.object(tuner, "configs", [config]):
            if choice.is_first_call and has_choice and id(tuner) not in launched:
                run_as_if_timed(real, tuner, args, kwargs)
            launched.add(id(tuner))
            return real(tuner, *args, **kwargs)

    return hooked({(autotuner.Autotuner, "run"): run} if autotuner else {})
