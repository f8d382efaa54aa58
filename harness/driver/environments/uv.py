"""Calling uv."""

import os
import subprocess

from ..errors import MachineError
from ..files import cache_folder
from ..processes import Supervised
from .index import PYPI, configured_index, uv_index, without_credentials


def run(*arguments: str, fallback: str | None = None) -> str:
    """`fallback` is an index for the packages that the user's own lacks."""
    from uv import find_uv_bin

    # A cache of our own lies on the environments' file system, so they can link to it, and can be
    # pruned.
    variables = {**os.environ, "UV_CACHE_DIR": str(cache_folder() / "uv"), "NO_COLOR": "1"}
    for name in ("VIRTUAL_ENV", "UV_PYTHON", "UV_TORCH_BACKEND", "UV_SYSTEM_PYTHON"):
        variables.pop(name, None)
    if "UV_CONFIG_FILE" in variables:
        variables["UV_CONFIG_FILE"] = os.path.abspath(variables["UV_CONFIG_FILE"])
    if fallback:  # Not on the command line, where others could read a password.
        variables["UV_INDEX"] = (
            f"{variables.get('UV_INDEX', '')} {configured_index() or PYPI}".strip()
        )
        variables["UV_DEFAULT_INDEX"] = fallback
        variables.pop("UV_INDEX_URL", None)
    elif not uv_index() and (index := configured_index()):
        variables["UV_DEFAULT_INDEX"] = index
    cache_folder().mkdir(parents=True, exist_ok=True)
    # Not in the user's folder, whose pyproject.toml could constrain or redirect the install.
    with Supervised(
        [find_uv_bin(), *arguments],
        env=variables,
        cwd=cache_folder(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        output, errors = (stream.decode(errors="replace") for stream in process.communicate())
    if process.returncode:
        raise MachineError(
            without_credentials(" ".join(errors.split())[-600:])
            or f"uv ended with status {process.returncode}"
        )
    return str(output.strip())
