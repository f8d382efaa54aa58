"""What rules a device or a cell out before anything is installed."""

from packaging.version import Version

from ...core import devices
from ...core.evidence import Evidence, Skipped
from ...core.flags import uses_inductor
from ..cells.cell import Cell
from ..environments.cuda_builds import why_none_suits
from ..environments.machine import Machine
from ..environments.releases import Release

BRING_A_BUILD = (
    "is not supported, and no build is installed for it. "
    "Pass --python with an interpreter that has one"
)


def unused(device: str) -> str:
    name = devices.UNSUPPORTED[device][0]
    return (
        f"This machine has {name}, which this run does not use. It {BRING_A_BUILD}, "
        f"and --device {device}."
    )


def device_obstacle(device: str, release: Release, machine: Machine) -> Evidence | None:
    has_own_build = release.python or (release.tag or "").startswith(device)
    if device in devices.UNSUPPORTED and not has_own_build:
        return Evidence(result=Skipped(f"{devices.UNSUPPORTED[device][0]} {BRING_A_BUILD}"))
    if device == devices.INTERPRETER and not (release.python or machine.system.startswith("Linux")):
        return Evidence(result=Skipped("Triton is published only for Linux"))
    return cuda_obstacle(release, machine) if device == "cuda" else None


def cuda_obstacle(release: Release, machine: Machine) -> Evidence | None:
    if machine.gpu_doubt:
        return Evidence.of_trouble(f"this machine has a GPU, but {machine.gpu_doubt}")
    if not machine.gpus:
        hint = "".join(
            f". It has {devices.UNSUPPORTED[name][0]}: see --device {name}"
            for name in machine.others
        )
        return Evidence(
            result=Skipped(
                f"this machine has no CUDA GPU, and a CPU run says nothing about one{hint}"
            )
        )
    if any(devices.is_jetson(gpu.name) for gpu in machine.gpus) and not release.python:
        return Evidence(result=Skipped(f"a Jetson {BRING_A_BUILD}"))
    is_our_choice = not release.python and not release.tag
    if is_our_choice and (reason := why_none_suits(Version(release.version), machine.gpus)):
        return Evidence.of_trouble(
            f"{reason}. Choose another release, or pass --python with a build of your own"
        )
    return None


def obstacle(cell: Cell, machine: Machine) -> Evidence | None:
    if found := device_obstacle(cell.device, cell.release, machine):
        return found
    if not machine.compiler and uses_inductor(cell.settings):
        return Evidence.of_trouble(
            "there is no C++ compiler, which inductor needs. Install g++, or set CXX"
        )
    return None
