"""A bundle as something that can be built afresh, any number of times, with the same state."""

from __future__ import annotations

import ast
import collections
import contextlib
import copy
import hashlib
import itertools
import os
import re
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...core import devices, flags, syntax
from ...core.failures import CONCEALS, Refusal
from ...core.files import decode_python
from ...core.jobs import ProgramSpec
from ...core.python_names import PythonNames, assigns_to
from .. import torch_private
from ..numerics.tensors import Converter, convert_in_place, is_castable
from ..numerics.walk import MODEL_MODULE, Slot, tensor_slots, walk, walk_state
from ..sides import device, without_gpu
from ..sides.generators import seed_everything
from ..sides.kernel_host import host_kernels
from ..torch_private.interceptor import Function, Interceptor, Kind
from . import weights
from .codec import CONSTRUCTOR, Decoder, StoredCall, calls_of, load_tensor_file

UNTIL_REPLAY = 3  # A CUDA graph's first call warms up, and its second records.


def unchanged(model: object = None, **arguments: object) -> object:
    return unchanged if model is None else model


@contextlib.contextmanager
def without_compilation() -> Iterator[None]:
    """A torch.compile inside model.py would make the eager side compiled too,
    and hide every bug.
    """
    handlers: dict[Kind, Function] = {
        "compile": lambda real, *args, **kwargs: unchanged(*args, **kwargs),
        "compile_in_place": lambda real, *args, **kwargs: None,
        "optimize": lambda real, *args, **kwargs: unchanged,
    }
    with Interceptor(handlers).installed():
        yield


def is_step_count(slot: Slot) -> bool:
    """Optimizers keep their step in float32, whatever the parameters are."""
    return isinstance(slot.holder, torch.optim.Optimizer) and slot.path.endswith("['step']")


def place_step_counts(slots: list[Slot], device: str) -> None:
    """A fused or capturable optimizer needs them beside its parameters,
    and any other on the CPU.
    """
    for slot in filter(is_step_count, tensor_slots(slots)):
        counts_on_device = any(
            group.get("fused") or group.get("capturable") for group in slot.holder.param_groups
        )
        if counts_on_device and slot.put:
            slot.put(slot.value.to(device))


def until_replayed(calls: list[StoredCall]) -> list[StoredCall]:
    """Returns the calls, with each shape of call made often enough that its CUDA
    graph is replayed.
    """
    alike = collections.defaultdict(list)
    for call in calls:
        alike[
            tuple(
                slot.value.shape for slot in tensor_slots(walk([call["args"], call["kwargs"]], ""))
            )
        ].append(call)
    return calls + [
        copy.deepcopy(same[-1]) for same in alike.values() for _ in range(UNTIL_REPLAY - len(same))
    ]


def with_device(source: str, path: str, device: str, is_hand_written: bool) -> types.CodeType:
    """DEVICE is the cell's from the start, since decorators and registrations read it as the file
    runs.
    """
    tree = syntax.parse(source, path)
    for node in tree.body:
        if assigns_to(node, "DEVICE"):
            for part in ast.walk(node):
                if isinstance(part, ast.Constant) and re.fullmatch(
                    r"cpu|cuda(:\d+)?", str(part.value)
                ):
                    part.value = device
    if is_hand_written and device != "cuda":
        return without_gpu.compile_for(tree, path, device)
    return compile(tree, path, "exec", dont_inherit=True)


def in_form_of(given: object, device: str) -> str | torch.device:
    """A torch.device equals no string, and a tensor's own has the number of its card."""
    return torch.empty(0, device=device).device if isinstance(given, torch.device) else device


def with_sizes(
    get_init_inputs: Callable[[], object], sizes: dict[int, int]
) -> Callable[[], object]:
    def get_resized() -> object:
        positions = itertools.count()
        return torch_private.tree_map(
            lambda value: sizes.get(next(positions), value), get_init_inputs()
        )

    return get_resized


def keep_extensions(folder: Path) -> None:
    """Torch knows a build only by its name, so each program gets a place of its own in the compile
    cache.
    """
    sources = sorted(
        path
        for pattern in ("*.py", "*.c*", "*.h*")
        for path in folder.glob(pattern)
        if path.is_file()
    )
    digest = hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()[:20]
    if CONCEALS in os.environ:  # Only in a worker.
        os.environ["TORCH_EXTENSIONS_DIR"] = os.path.join(
            os.environ["TORCHINDUCTOR_CACHE_DIR"], "extensions", digest
        )


@dataclass
class Instance:
    model: Any
    namespace: dict[str, Any]
    device: str
    dtype: torch.dtype | None
    castable: bool = False

    @property
    def entry(self) -> Any:
        """What is called and compiled.

        A bare Module given a `forward` only holds that function's state.
        """
        if type(self.model) is torch.nn.Module and "forward" in vars(self.model):
            return torch_private.called_module(self.model.forward)
        return self.model

    def state(self) -> list[Slot]:
        return list(walk_state(self.model, self.namespace))

    def lookup(self, path: str) -> Any:
        return eval(path, self.namespace, {"model": self.model})  # The bundle is code already.

    def assign(self, path: str, value: Any) -> None:
        """A tensor is changed in place where it can be,
        as the optimizer or `load_state_dict` did.
        """
        if path.endswith(".get_state()"):
            generator = self.lookup(path.removesuffix(".get_state()"))
            if generator.get_state().shape == value.shape:
                generator.set_state(value.cpu())
            else:  # It was recorded on another kind of device.
                generator.manual_seed(int(value.sum()))
            return
        try:
            old = self.lookup(path)
        except (AttributeError, LookupError):
            old = None
        if (
            isinstance(old, torch.Tensor)
            and isinstance(value, torch.Tensor)
            and (old.shape, old.dtype) == (value.shape, value.dtype)
        ):
            old.data.copy_(value)
        elif path.isidentifier():
            self.namespace[path] = value
        else:
            exec(f"{path} = __value__", self.namespace, {"model": self.model, "__value__": value})

    def decoder(self) -> Decoder:
        sys.modules[MODEL_MODULE] = self.namespace["__repro_module__"]
        return Decoder(Converter(self.device, self.dtype, copy=True), self.lookup)


class Program:
    def __init__(self, spec: ProgramSpec) -> None:
        self.spec = spec
        self.folder = Path(spec.folder)
        self.device = devices.torch_device(spec.device)
        self.dtype = None if spec.dtype == "native" else getattr(torch, spec.dtype)
        self.seed = spec.seed
        self.source = decode_python((self.folder / "model.py").read_bytes())
        self.names = PythonNames(self.source)
        self.may_register_operators = self.names.uses(
            "torch.library", "torch._library", "torch._custom_ops"
        )
        self.calls = calls_of(load_tensor_file(self.folder / "input.pt"))
        if self.device == "cuda" and flags.uses_cuda_graphs(spec.settings):
            self.calls = until_replayed(self.calls)
        if spec.device == devices.INTERPRETER:
            device.prepare(spec.device)
        self.is_hand_written = flags.is_hand_written(spec.settings)
        if self.is_hand_written and self.device != "cuda":
            host_kernels(spec.device == devices.INTERPRETER)
        keep_extensions(self.folder)
        self.widened = False
        self.module: types.ModuleType | None = None
        sys.path[:0] = [str(self.folder / "original"), str(self.folder)]
        sys.dont_write_bytecode = True

    def grad_mode(self, call: StoredCall) -> str:
        return str(call.get("grad", self.spec.grad))

    def autocast(self, call: StoredCall) -> torch.dtype | None:
        name = call.get("autocast", self.spec.settings.get("autocast"))
        if name is True:
            name = "bfloat16" if self.device == "cpu" else "float16"
        return getattr(torch, name) if name and not self.widened else None

    def lacks_triton(self) -> bool:
        """Whether it has kernels of its own, and the device cannot run them."""
        return self.spec.device == "cpu" and self.has_triton_kernels()

    def has_triton_kernels(self) -> bool:
        return any(names.uses("triton.jit", "triton.runtime.jit") for names in self.own_names())

    def own_names(self) -> list[PythonNames]:
        """Those of model.py, and of a candidate that came in a file of its own."""
        solution = self.folder / f"{flags.SOLUTION}.py"
        return [
            self.names,
            *([PythonNames(decode_python(solution.read_bytes()))] if solution.exists() else []),
        ]

    def with_calls(self, calls: list[StoredCall]) -> Program:
        other = copy.copy(self)
        other.calls = calls
        return other

    def in_float64(self) -> Program:
        """Returns the program with the very same values as in its own dtype, widened."""
        wide = copy.copy(self)
        wide.widened = True
        return wide

    def execute(self) -> types.ModuleType:
        # Running the file again resets its globals. Operators, though, can be registered only once.
        if self.module is not None:
            return self.module
        module = types.ModuleType(MODEL_MODULE)
        module.__file__ = str(self.folder / "model.py")
        vars(module)["__repro_module__"] = module
        vars(module).update(without_gpu.NAMES if self.is_hand_written else {})
        sys.modules[MODEL_MODULE] = module
        operators = torch_private.operator_count() if self.may_register_operators else None
        exec(
            with_device(self.source, module.__file__, self.device, self.is_hand_written),
            vars(module),
        )
        if operators is not None and torch_private.operator_count() != operators:
            self.module = module
        return module

    def build(self) -> tuple[Any, dict[str, object]]:
        seed_everything(self.seed, self.device)
        # A hand-written candidate may compile parts of itself.
        with contextlib.nullcontext() if self.is_hand_written else without_compilation():
            namespace = vars(self.execute())
            if not callable(namespace.get("build")):
                raise Refusal(
                    "model.py must define build(), which returns an nn.Module or another callable"
                )
            if "DEVICE" in namespace:
                namespace["DEVICE"] = in_form_of(namespace["DEVICE"], self.device)
            if sizes := self.calls[0].get(CONSTRUCTOR):
                namespace["get_init_inputs"] = with_sizes(namespace["get_init_inputs"], sizes)
            model = namespace["build"]()
        if not callable(model):
            raise Refusal(
                f"build() returned {type(model).__name__}; it must return an "
                "nn.Module or another callable"
            )
        return model, namespace

    def instantiate(self) -> Instance:
        """Build the model with its weights, on the cell's device and in its dtype."""
        model, namespace = self.build()
        instance = Instance(model, namespace, self.device, self.dtype)
        if isinstance(model, torch.nn.Module) and self.spec.train is not None:
            model.train(self.spec.train)
        stored = self.folder / "sd.pt"
        filled = weights.load_state_dict(model, stored) if stored.exists() else set()
        slots = [slot for slot in tensor_slots(instance.state()) if not is_step_count(slot)]
        if self.spec.weights_cache:
            weights.share_seeded(
                [s for s in slots if id(s.value) not in filled], Path(self.spec.weights_cache)
            )
        tensors = [slot.value for slot in slots]
        inputs = [slot.value for slot in tensor_slots(walk(self.calls, "calls"))]
        instance.castable = any(map(is_castable, tensors + inputs))
        convert_instance(instance, self.dtype)
        if self.widened:
            convert_instance(instance, torch.float64)
        return instance


def convert_instance(instance: Instance, dtype: torch.dtype | None) -> None:
    tensors = [slot.value for slot in tensor_slots(instance.state()) if not is_step_count(slot)]
    gradients = [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    convert_in_place(tensors + gradients, instance.device, dtype)
    place_step_counts(instance.state(), instance.device)
