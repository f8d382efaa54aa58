"""The global settings in force at a call, as a flag set."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Collection
from typing import Any

import torch

from ...core.flags import Settings
from .. import torch_private
from ..numerics.precision import tf32_state
from ..numerics.tensors import dtype_name
from ..sides.modes import ATTENTION_KERNELS
from ..sides.settings import backend_switch

SWITCHES = (
    "mkldnn.enabled",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
)
VARIABLES = re.compile(
    r"(TORCH|ATEN_|TRITON_|ONEDNN_|DNNL_|MKL_|OMP_|NVIDIA_TF32|CUBLAS_|PYTORCH_)\w*"
)
# These only log, or say where and how fast to work.
INCIDENTAL = re.compile(
    r"(?i)compile_threads|^trace\.|_trace$|(^|[._])(debug|verbose|logs?|repro)([._]|$)|_dir$|worker_start"
)
NAMES_A_SECRET = re.compile(r"TOKEN|KEY|SECRET|PASSW|USER|HOST|HOME|_ID$")
SWITCH = re.compile(r"[\w.,:=+]{0,40}")
DEFAULTS: Settings = {
    "torch.default_dtype": "float32",
    "torch.float32_matmul_precision": "highest",
    "torch.deterministic_algorithms": False,
    "torch.fill_uninitialized_memory": True,
    "torch.backends.cudnn.allow_tf32": True,
    "torch.backends.cuda.matmul.allow_fp16_accumulation": False,
    "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction": True,
    "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction": True,
}


def runtime_settings() -> Settings:
    tf32 = tf32_state()
    found: Settings = {
        "torch.default_dtype": dtype_name(torch.get_default_dtype()),
        "torch.deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "torch.fill_uninitialized_memory": torch_private.fills_new_memory(),
        "torch.backends.cudnn.allow_tf32": tf32["conv"],
        "torch.float32_matmul_precision": "high" if tf32["matmul"] else "highest",
    }
    # It refuses to answer once the newer API has been used.
    with contextlib.suppress(RuntimeError):
        found["torch.float32_matmul_precision"] = torch.get_float32_matmul_precision()
    for name in SWITCHES:
        with contextlib.suppress(Exception):
            found[f"torch.backends.{name}"] = getattr(*backend_switch(f"torch.backends.{name}"))
    for name in ATTENTION_KERNELS:
        found[f"torch.backends.cuda.enable_{name}"] = getattr(
            torch.backends.cuda, f"{name}_enabled"
        )()
    return found


def snapshot() -> Settings:
    variables = {name: value for name, value in os.environ.items() if VARIABLES.fullmatch(name)}
    return {
        **torch_private.config_values(),
        **runtime_settings(),
        "threads": torch.get_num_threads(),
        "env": variables,
    }


def defaults() -> Settings:
    """What a program that has been running for a while would have started with."""
    return {**snapshot(), **torch_private.config_defaults(), **DEFAULTS, "env": {}}


def spelling(value: object) -> str:
    return repr(sorted(value, key=repr) if isinstance(value, set) else value)


def is_a_switch(name: str, value: str) -> bool:
    """A variable that holds a path, an address or a key changes no result, and must not be
    published.
    """
    return (
        not INCIDENTAL.search(name)
        and not NAMES_A_SECRET.search(name)
        and bool(SWITCH.fullmatch(value))
    )


def changed_since(before: Settings) -> Settings:
    now = snapshot()
    now["env"] = {
        k: v for k, v in now["env"].items() if before["env"].get(k) != v and is_a_switch(k, v)
    }
    changed = {
        key: value
        for key, value in now.items()
        if key in before and spelling(value) != spelling(before[key])
    }
    if not now["env"]:
        changed.pop("env", None)
    # It sets these as well, and older releases lack them.
    if "torch.float32_matmul_precision" in changed:
        changed.pop("torch.backends.mkldnn.matmul.fp32_precision", None)
    return {key: value for key, value in changed.items() if not INCIDENTAL.search(key)}


def with_arguments(
    changed: Settings, arguments: dict[str, Any], backends: Collection[str]
) -> Settings:
    """Lay torch.compile's over them.

    A backend that a new process would not know by name becomes the function.
    """
    given = {key: arguments.get(key) for key in ("mode", "backend", "dynamic", "fullgraph")}
    ordinary = {"mode": "default", "backend": "inductor", "fullgraph": False}
    settings = {
        key: value
        for key, value in given.items()
        if value is not None and value != ordinary.get(key)
    }
    if isinstance(settings.get("backend"), str) and settings["backend"] not in backends:
        settings["backend"] = torch_private.lookup_backend(settings["backend"])
    options = {
        key.replace("-", "_"): value for key, value in (arguments.get("options") or {}).items()
    }
    return {**changed, **options, **settings}


def is_plain_data(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True


def grad_mode() -> str:
    if torch.is_inference_mode_enabled():
        return "inference"
    return "enabled" if torch.is_grad_enabled() else "none"


def autocast_dtype() -> str | None:
    enabled = [device for device in ("cuda", "cpu") if torch.is_autocast_enabled(device)]
    return dtype_name(torch.get_autocast_dtype(enabled[0])) if enabled else None
