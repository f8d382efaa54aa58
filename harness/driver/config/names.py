"""Axis values, from any common spelling to ours.

Each function raises ValueError with the remedy.
"""

import re
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from ...core.devices import DEVICES
from ..errors import suggest
from .document import spelling

OLDEST = Version("2.4.0")
CHANNELS = ("latest", "nightly", "rc")
DTYPES = ("native", "float64", "float32", "bfloat16", "float16")
LONGEST_NAME = 80
DTYPE_SPELLINGS = {
    **{name: name for name in DTYPES},
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("bf16", "bfloat"), "bfloat16"),
}
DEVICE_SPELLINGS = {**{name: name for name in DEVICES}, "gpu": "cuda", "hip": "rocm"}


def dtype(value: Any) -> str:
    text = spelling(value).lower().removeprefix("torch.")
    if text not in DTYPE_SPELLINGS:
        raise ValueError(f'unknown dtype "{spelling(value)}". {suggest(text, DTYPES)}')
    return DTYPE_SPELLINGS[text]


def device(value: Any) -> str:
    text = spelling(value).lower().removesuffix(":0").replace("_", "-")
    if text in DEVICE_SPELLINGS:
        return DEVICE_SPELLINGS[text]
    if number := re.fullmatch(r"(?:cuda|gpu):(\d+)", text):
        raise ValueError(
            f'"{text}" names one card. Write cuda, and set CUDA_VISIBLE_DEVICES={number[1]}.'
        )
    raise ValueError(f'unknown device "{spelling(value)}". {suggest(text, DEVICES)}')


def reported_device(value: object) -> str:
    """A report may come from a device that we cannot run."""
    text = spelling(value).lower().partition(":")[0]
    return DEVICE_SPELLINGS.get(text, text)


def release_range(value: object) -> str:
    """A PEP 440 range. A bare version means that release, or every patch of that minor release."""
    text = re.sub(r"\s", "", spelling(value).lower()).removeprefix("torch")
    if re.match(r"v?\d", text):
        text = text.removeprefix("v").partition("+")[0]
        text = f"=={text}.*" if re.fullmatch(r"\d+\.\d+", text) else f"=={text}"
    try:
        SpecifierSet(text)
    except InvalidSpecifier:
        raise ValueError(
            f'"{spelling(value)}" is not a range of releases. Write one like ">=2.7,<2.12".'
        ) from None
    return text


def release(value: Any) -> str:
    text = re.sub(r"\s", "", spelling(value).lower()).removeprefix("torch").removeprefix("==")
    text = text.removesuffix(".*").removesuffix(".x")
    if text in CHANNELS:
        return text
    if text[:1] in tuple("<>=!~"):
        return release_range(text)
    try:
        version = Version(text)
    except InvalidVersion:
        raise ValueError(
            f'"{spelling(value)}" is not a torch release. Write one like 2.14.1, 2.14, ">=2.12", '
            "latest or nightly."
        ) from None
    if len(version.release) < 2 or version.release[:2] < OLDEST.release[:2]:
        raise ValueError(
            f"torch {text} is not supported. The oldest supported release is {OLDEST}."
        )
    return str(version)


def label(value: object) -> str:
    """A name that can stand in a cell's id."""
    text = spelling(value)
    if (
        not text
        or len(text) > LONGEST_NAME
        or re.search(r"[/\\\x00-\x1f]", text)
        or text.startswith(".")
    ):
        raise ValueError(
            f"{text!r} cannot be a name: use 1 to {LONGEST_NAME} characters, "
            "no slash and no leading dot."
        )
    return text


def requirement(value: object) -> str:
    try:
        parsed = Requirement(spelling(value))
    except InvalidRequirement:
        parsed = None
    if (
        parsed is None
        or parsed.url
        or parsed.marker
        or parsed.name.lower().endswith((".whl", ".zip", ".gz", ".tar", ".tgz", ".bz2", ".xz"))
    ):
        raise ValueError(
            f'"{spelling(value)}" is not a package name. Write one like einops or einops==0.8.0.'
        )
    if parsed.name.lower() == "torch":
        raise ValueError("torch is an axis of the matrix, not a requirement. Remove it here.")
    return str(parsed)


def in_range(version: str, releases: str) -> bool:
    """A dev version or release candidate belongs with the release that it leads to, unless the
    range names one.
    """
    parsed = Version(version)
    for clause in SpecifierSet(releases):
        names_prerelease = clause.prereleases or "dev" in clause.version
        compared = parsed.public if names_prerelease else parsed.base_version
        if not clause.contains(Version(compared), prereleases=True):
            return False
    return True
