"""Flag sets, checked against the options that supported releases really have."""

import functools
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...core.files import modules_in
from ...core.flags import HAND_WRITTEN, Settings
from ...core.serial import from_json
from ..errors import suggest
from . import names
from .document import Written, spelling

TABLE = Path(__file__).with_name("torch_table.json")
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite")
OWN_KEYS = (
    "mode",
    "backend",
    "dynamic",
    "fullgraph",
    "tf32",
    "autocast",
    "threads",
    "env",
    "candidate",
    "torch.default_dtype",
    "torch.float32_matmul_precision",
    "torch.deterministic_algorithms",
    "torch.fill_uninitialized_memory",
)
PREFIXES = {
    "torch._inductor.config.": "",
    "torch._dynamo.config.": "dynamo.",
    "torch._functorch.config.": "functorch.",
    "inductor.": "",
}
BUILT_IN: dict[str, Settings] = {
    "default": {},
    "no-epilogue-fusion": {"epilogue_fusion": False},
    "no-pattern-matcher": {"pattern_matcher": False},
    "emulate-precision-casts": {"emulate_precision_casts": True},
    "strict-numerics": {"numerics": "strict"},
    "max-autotune": {"mode": "max-autotune"},
    "reduce-overhead": {"mode": "reduce-overhead"},
    "dynamic": {"dynamic": True},
    "freezing": {"freezing": True},
    "cpp-wrapper": {"cpp_wrapper": True},
    "aot-inductor": {"candidate": "aot_inductor", "backend": "inductor"},
    "aot-eager": {"backend": "aot_eager"},
    "eager": {"backend": "eager"},
}
# torch.compile's backends in order, each with the stage that it adds to the one before.
LADDER = {
    "eager": "dynamo",
    "aot_eager": "aot_autograd",
    "aot_eager_decomp_partition": "decomposition",
    "inductor": "inductor",
}
# The harness sets these itself, and one that a bundle changed would mix caches or load other code.
OWN_VARIABLES = re.compile(
    r"REPROMATRIX_.*|PYTHON.*|LD_.*|DYLD_.*|PATH|HOME|TMPDIR|.*_CACHE_DIR|CUDA_VISIBLE_DEVICES"
)


class FlagProblems(ValueError):
    def __init__(self, problems: list[tuple[str, str]]) -> None:
        super().__init__(" ".join(message for _, message in problems))
        self.problems = problems


@dataclass(frozen=True)
class Flag:
    first: str  # Minor releases.
    last: str
    types: list[str]


@dataclass(frozen=True)
class Table:
    """Made by `nox -s table` from one installed release of each minor version."""

    releases: list[str]
    backends: list[str]
    flags: dict[str, Flag]


@functools.cache
def table() -> Table:
    return from_json(Table, json.loads(TABLE.read_bytes()))


def canonical_key(written: str) -> str:
    key = written.strip()
    known = table().flags
    for prefix, ours in PREFIXES.items():
        if key.lower().startswith(prefix):
            key = ours + key[len(prefix) :]
    folded = key.lower().replace("-", "_")
    if folded in OWN_KEYS or re.fullmatch(r"torch\.backends(\.[a-z]\w*){2,3}", folded):
        return folded
    if key in known:
        return key
    alike = [name for name in known if name.lower() == folded]
    if len(alike) != 1:
        hint = suggest(folded, [*OWN_KEYS, *known], listing=False)
        raise ValueError(f'no supported torch release has the flag "{written}". {hint}'.strip())
    return str(alike[0])


def boolean(key: str, value: object) -> bool:
    text = spelling(value).lower()
    if text not in ("true", "false", "1", "0", "yes", "no", "on", "off"):
        raise ValueError(f'{key} takes true or false, not "{spelling(value)}".')
    return text in ("true", "1", "yes", "on")


def choice(key: str, value: object, choices: tuple[str, ...] | list[str]) -> str:
    spelled = {name.replace("_", "-"): name for name in choices}
    text = spelling(value).lower().replace("_", "-")
    if text not in spelled:
        raise ValueError(f'unknown {key} "{spelling(value)}". {suggest(text, choices)}')
    return spelled[text]


def variable_text(value: object) -> str:
    if isinstance(value, bool):
        return str(int(value))
    return "" if value is None else spelling(value)


def variables(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError("env takes variables and their values, like {ATEN_CPU_CAPABILITY: avx2}.")
    for name, text in value.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name) or "\0" in spelling(text):
            raise ValueError(f'"{name}" is not a valid environment variable.')
        if OWN_VARIABLES.fullmatch(name):
            raise ValueError(
                f"{name} cannot be set in a flag set, since repromatrix sets it. Remove it."
            )
    return {name: variable_text(text) for name, text in value.items()}


def thread_count(value: object) -> int:
    text = spelling(value)
    if not text.isdigit() or not 1 <= int(text) <= 1024:
        raise ValueError(f'threads takes a whole number from 1 to 1024, not "{text}".')
    return int(text)


def autocast_type(value: object) -> bool | str:
    """True stands for the device's usual type."""
    if isinstance(value, bool) or value is None:
        return bool(value)
    return choice("autocast", names.dtype(value), ("bfloat16", "float16"))


def own_value(key: str, value: object) -> object:
    readers: dict[str, Callable[[], object]] = {
        "env": lambda: variables(value),
        "mode": lambda: choice(key, value or "default", MODES),
        "backend": lambda: choice(key, value, table().backends),
        "candidate": lambda: choice(
            key, value, [*modules_in("engine/bundles/candidates"), HAND_WRITTEN]
        ),
        "threads": lambda: thread_count(value),
        "autocast": lambda: autocast_type(value),
        "dynamic": lambda: None if spelling(value) == "None" else boolean(key, value),
        "torch.default_dtype": lambda: choice(key, names.dtype(value), names.DTYPES[1:]),
        "torch.float32_matmul_precision": lambda: choice(key, value, ("highest", "high", "medium")),
    }
    return readers[key]() if key in readers else boolean(key, value)


def plain(value: object) -> object:
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("a flag's value must be a finite number.")
    if isinstance(value, list):
        return [plain(item) for item in value]
    return float(value) if isinstance(value, Written) else value


def option_value(key: str, value: object) -> object:
    """Torch takes the text "false" for true, so a value of the wrong type is refused here."""
    types = set(table().flags[key].types if key in table().flags else ["NoneType"])
    if value is None or (value == "None" and "str" not in types):
        return None
    if types == {"bool"}:
        return boolean(key, value)
    if isinstance(value, str) and "str" not in types:
        if value.strip().lower() in ("true", "false"):
            return boolean(key, value)
        if re.fullmatch(r"\s*-?\d+\s*", value):
            return int(value)
    accepted = {
        "int": (int,),
        "float": (int, float),
        "str": (str,),
        "dict": (dict,),
        "list": (list,),
        "bool": (bool,),
    }
    if types <= accepted.keys() and not any(isinstance(value, accepted[name]) for name in types):
        if types == {"int"} and isinstance(value, float):
            return plain(value)
        raise ValueError(
            f'{key} takes a value of type {" or ".join(sorted(types))}, not "{spelling(value)}".'
        )
    return plain(value)


def flag_set(written: object) -> Settings:
    if written is None:
        return {}
    if not isinstance(written, dict):
        raise ValueError("a flag set maps flags to values, like {epilogue_fusion: false}.")
    settings: Settings = {}
    problems = []
    for name, value in written.items():
        try:
            key = canonical_key(name)
            if key in settings:
                raise ValueError(f"{key} is given twice. Keep one.")
            settings[key] = own_value(key, value) if key in OWN_KEYS else option_value(key, value)
        except ValueError as error:
            problems.append((name, str(error)))
    if problems:
        raise FlagProblems(problems)
    return settings


def overlay(base: Settings, flags: Settings) -> Settings:
    merged = {**base, **flags}
    if "env" in base and "env" in flags:
        merged["env"] = {**base["env"], **flags["env"]}
    return merged


def spell(settings: Settings) -> str:
    return ", ".join(
        f"{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in settings.items()
    )


def backends_below(settings: Settings) -> list[str]:
    """Returns the backends that stop at an earlier stage than the one that the settings choose, the
    earliest first.
    """
    ladder = list(LADDER)
    own = settings.get("backend", "inductor")
    return ladder[: ladder.index(own)] if own in ladder else ladder[:-1]
