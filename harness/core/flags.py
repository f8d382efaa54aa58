"""What a flag means, as Python source.

Workers execute the very text that an exported script shows.
"""

import json
import re
from typing import Any, Optional

Settings = dict[str, Any]  # A flag set, with the user's own values.

DEFAULT_CANDIDATE = "torch_compile"
AOT_INDUCTOR = "aot_inductor"
# The candidate is another program: the global CANDIDATE that build() sets.
HAND_WRITTEN = "hand_written"
DECLARED = "DECLARED"  # The global that says what such a candidate takes, under these keys.
DECLARATIONS = ("in_place", "contiguous", "unbroadcast")
SOLUTION = "model_new"  # The module that has it, where it came in a file of its own.
# torch.export takes only a module.
AS_MODULE = (
    'type("Function", (torch.nn.Module,), {{"forward": lambda self, *args, **kwargs: {0}(*args, '
    "**kwargs)}})()"
)
CONFIGS = {
    "dynamo.": "torch._dynamo.config",
    "functorch.": "torch._functorch.config",
    "": "torch._inductor.config",
}
SETTERS = {
    "threads": "torch.set_num_threads({!r})",
    "tf32": "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = {!r}",
    "torch.default_dtype": "torch.set_default_dtype(torch.{})",
    "torch.float32_matmul_precision": "torch.set_float32_matmul_precision({!r})",
    "torch.deterministic_algorithms": "torch.use_deterministic_algorithms({!r}, warn_only=True)",
    "torch.fill_uninitialized_memory": "torch.utils.deterministic.fill_uninitialized_memory = {!r}",
}
# Variables.
READ_AT_IMPORT = re.compile(
    r"(PY)?TORCH|ATEN_|TRITON_|ONEDNN_|DNNL_|MKL_|OMP_|AOT_|INDUCTOR_|NVIDIA_"
)
WHAT_IS_COMPARED = ("candidate", "backend")  # No search for a smaller repro drops these.
COMPILE_ARGUMENTS = ("backend", "dynamic", "fullgraph", "mode")
ARGUMENTS = ("candidate", *COMPILE_ARGUMENTS)


def affects_eager(key: str) -> bool:
    return key in ("threads", "tf32", "autocast", "env") or key.startswith("torch.")


def compiler_options(settings: Settings) -> Settings:
    return {
        key: value
        for key, value in settings.items()
        if not affects_eager(key) and key not in ARGUMENTS
    }


def is_hand_written(settings: Settings) -> bool:
    return settings.get("candidate") == HAND_WRITTEN


def uses_inductor(settings: Settings) -> bool:
    return settings.get("backend", "inductor") == "inductor" and not is_hand_written(settings)


def uses_cuda_graphs(settings: Settings) -> bool:
    by_mode = settings.get("mode") in ("reduce-overhead", "max-autotune")
    return bool(
        settings.get("triton.cudagraphs", by_mode) or settings.get("backend") == "cudagraphs"
    )


def config_of(key: str) -> tuple[str, str]:
    """The module that holds a compiler option, and the option's name there."""
    prefix = next(prefix for prefix in CONFIGS if key.startswith(prefix))
    return CONFIGS[prefix], key.removeprefix(prefix)


def shared_statements(settings: Settings) -> list[str]:
    """Returns the statements for both sides.

    `env` is set before torch is imported, and `autocast` around each call.
    """
    lines = []
    for key, value in {"threads": 1, **settings}.items():
        if key in SETTERS:
            lines.append(SETTERS[key].format(value))
        elif key.startswith("torch."):
            lines.append(
                f"{key}({value!r})"
                if key.startswith("torch.backends.cuda.enable_")
                else f"{key} = {value!r}"
            )
    return lines


def compiler_statements(settings: Settings) -> list[str]:
    return [
        f"{'.'.join(config_of(key))} = {value!r}"
        for key, value in compiler_options(settings).items()
    ]


def export_call(function: str) -> str:
    """An expression over `args` and `kwargs`."""
    module = (
        f"{function} if isinstance({function}, torch.nn.Module) else {AS_MODULE.format(function)}"
    )
    return f"torch.export.export({module}, args, kwargs)"


def package_call(settings: Settings, exported: str) -> str:
    options = (
        f", inductor_configs=torch._inductor.list_mode_options({settings['mode']!r})"
        if "mode" in settings
        else ""
    )
    package = f"torch._inductor.aoti_compile_and_package({exported}{options})"
    return f"torch._inductor.aoti_load_package({package})"


def mode_argument(settings: Settings) -> str:
    """A mode would override the flag set's own options, and torch refuses mode= together with
    options=.
    """
    mode = settings["mode"]
    own = [key for key in compiler_options(settings) if config_of(key)[0] == CONFIGS[""]]
    if not own:
        return f'mode="{mode}"'
    of_mode = f'torch._inductor.list_mode_options("{mode}")'
    return f"options={{k: v for k, v in {of_mode}.items() if k not in {own}}}"


def compile_call(settings: Settings, function: str, own_backend: Optional[str] = None) -> str:
    """`function` and `own_backend` are expressions.

    Of the backends that have a name, only inductor takes a mode.
    """
    if settings.get("candidate") == AOT_INDUCTOR:
        return (
            f"(lambda *args, **kwargs: {package_call(settings, export_call(function))}(*args, "
            "**kwargs))"
        )
    arguments = [function]
    if not uses_inductor(settings):
        arguments.append(f"backend={json.dumps(settings['backend'])}")
    elif own_backend and "backend" not in settings:
        arguments.append(f"backend={own_backend}")
    arguments += [f"{key}={settings[key]!r}" for key in ("dynamic", "fullgraph") if key in settings]
    if settings.get("mode") and uses_inductor(settings):
        arguments.append(mode_argument(settings))
    return f"torch.compile({', '.join(arguments)})"
