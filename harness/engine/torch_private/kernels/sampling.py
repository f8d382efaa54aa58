"""Running only some programs of a grid that would take Triton's interpreter too long."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from triton.runtime import interpreter

from ....core.call import Args, Kwargs
from .. import triton_interpreter, version_counter
from .checks import BUILDER, mask_of
from .hooks import Hooks
from .sample import CannotSample, Sample, TooSlow, WrittenElements

FIRST_SECONDS = 1.0  # The programs that run in this time tell how long the whole grid would take.
WHOLE_SECONDS = 30.0  # A run that would take longer is sampled.
SAMPLE_SECONDS = 10.0
LONGEST_SECONDS = 120.0  # For a run that cannot be sampled.


def scattered(first: int, total: int) -> Iterator[int]:
    """The last comes first, since it has the ragged end."""
    draw = random.Random(0)
    seen = set[int]()
    for number in itertools.chain(
        [total - 1], (draw.randrange(first, total) for _ in range(total))
    ):
        if number not in seen:
            seen.add(number)
            yield number


def written_in(tensor: torch.Tensor, stores: list[Any]) -> WrittenElements:
    storage = tensor.untyped_storage()
    elements = torch.zeros(
        storage.nbytes() // tensor.element_size(), dtype=torch.bool, device="cpu"
    ).numpy()
    for addresses in stores:
        places = (addresses.astype("int64") - storage.data_ptr()) // tensor.element_size()
        elements[places[(places >= 0) & (places < len(elements))]] = True
    return WrittenElements(tensor, version_counter(tensor), elements)


class SampledRun:
    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.started = time.monotonic()
        self.launches = 0
        # The addresses, while the launch may yet be a sampled one.
        self.stores: list[Any] | None = None
        self.has_atomics = False
        sample.written = {}

    def choose_programs(self, total: int, name: str) -> Iterator[int]:
        started = time.monotonic()
        done = 0
        while done < total and time.monotonic() < started + FIRST_SECONDS:
            yield done
            done += 1
        needed = started - self.started + (time.monotonic() - started) * total / max(done, 1)
        is_sampled = (
            self.sample.is_allowed
            and not self.has_atomics
            and needed > WHOLE_SECONDS
            and done < total
        )
        if not is_sampled:
            if needed > LONGEST_SECONDS and done < total:
                raise TooSlow(
                    f"Triton's interpreter would take {needed:,.0f} s for the "
                    f"{total:,} programs of {name}"
                )
            self.stores = None
            yield from range(done, total)
            return
        self.sample.launch = self.launches
        self.sample.total = total
        self.sample.programs = list(range(done))
        for number in scattered(done, total):
            self.sample.programs.append(number)
            yield number
            if time.monotonic() > started + SAMPLE_SECONDS:
                return

    def programs_of(self, total: int, name: str) -> Iterator[int]:
        if self.sample.written:
            raise CannotSample
        self.launches += 1
        self.has_atomics = False
        if not self.sample.is_settled:
            self.stores = []
            return self.choose_programs(total, name)
        is_sampled = self.launches == self.sample.launch
        self.stores = [] if is_sampled else None
        return iter(self.sample.programs if is_sampled else range(total))

    def run_grid(
        self, kernel: Any, grid: Any, arguments: dict[str, object], tensors: list[torch.Tensor]
    ) -> None:
        sizes = [int(size) for size in (*grid, 1, 1)][:3]
        builder = interpreter.interpreter_builder
        builder.grid_dim = tuple(sizes)
        for number in self.programs_of(math.prod(sizes), kernel.__name__):
            rest, z = divmod(number, sizes[2])
            builder.set_grid_idx(*divmod(rest, sizes[1]), z)
            kernel(**arguments)
        if self.stores is None or self.launches != self.sample.launch:
            return
        found = {
            tensor.untyped_storage().data_ptr(): written_in(tensor, self.stores)
            for tensor in tensors
        }
        self.sample.written = {
            address: written for address, written in found.items() if written.elements.any()
        }
        if self.has_atomics or not self.sample.written:
            raise CannotSample

    def hooks(self) -> Hooks:
        def launch(real: Any, executor: Any, args: Args, kwargs: Kwargs) -> object:
            """To the interpreter the grid is one program, within which ours run."""
            given = [getattr(value, "base", value) for value in (*args, *kwargs.values())]
            tensors = [value for value in given if isinstance(value, torch.Tensor)]
            own_grid = executor.grid

            def one_program(arguments: dict[str, object]) -> tuple[int]:
                grid = own_grid(arguments) if callable(own_grid) else own_grid
                kernel = executor.fn
                executor.fn = lambda **_: self.run_grid(kernel, grid, arguments, tensors)
                return (1,)

            executor.grid = one_program
            return real(executor, args, kwargs)

        def store(
            real: Any,
            builder: object,
            pointers: Any,
            value: object,
            mask: Any,
            *rest: Any,
            **named: Any,
        ) -> Any:
            if self.stores is not None:
                self.stores.append(pointers.data[mask_of(mask, pointers)])
            return real(builder, pointers, value, mask, *rest, **named)

        def atomic(real: Any, *args: object) -> object:
            self.has_atomics = True
            return real(*args)

        return {
            (interpreter.GridExecutor, "_init_args_hst"): launch,
            (BUILDER, "create_masked_store"): store,
            (BUILDER, "create_atomic_rmw"): atomic,
            (BUILDER, "create_atomic_cas"): atomic,
        }


def without_limits() -> contextlib.AbstractContextManager[object]:
    """Time takes the place of the interpreter's limit on a tensor's size."""
    return mock.patch.object(triton_interpreter, "MOST_ELEMENTS", math.inf)
