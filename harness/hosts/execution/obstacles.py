"""What rules a device or a cell out before anything is installed."""

from ...cells.cell import Cell
from ...core import devices
from ...core.flags import uses_inductor
from ...core.judge import Judgement
from ...environments.machine import Machine
from ...environments.releases import Release

BRING_A_BUILD = "is not supported, and no build is installed for it. Pass --python with an interpreter that has one"


def unused(device: str) -> str:
    name = devices.UNSUPPORTED[device][0]
    return f"This machine has {name}, which this run does not use. It {BRING_A_BUILD}, and --device {device}."


def device_obstacle(device: str, release: Release, machine: Machine) -> Judgement | None:
    if device in devices.UNSUPPORTED and not (release.python or (release.tag or "").startswith(device)):
        return Judgement("skipped", f"{devices.UNSUPPORTED[device][0]} {BRING_A_BUILD}")
    if device == devices.INTERPRETER and not (release.python or machine.system.startswith("Linux")):
        return Judgement("skipped", "Triton is published only for Linux")
    if device != "cuda":
        return None
    if machine.gpu_doubt:
        return Judgement("error", f"this machine has a GPU, but {machine.gpu_doubt}")
    if not machine.gpus:
        hint = "".join(f". It has {devices.UNSUPPORTED[name][0]}: see --device {name}" for name in machine.others)
        return Judgement("skipped", f"this machine has no CUDA GPU, and a CPU run says nothing about one{hint}")
    if any(devices.is_jetson(gpu.name) for gpu in machine.gpus) and not release.python:
        return Judgement("skipped", f"a Jetson {BRING_A_BUILD}")
    return None


def obstacle(cell: Cell, machine: Machine) -> Judgement | None:
    if found := device_obstacle(cell.device, cell.release, machine):
        return found
    if not machine.compiler and uses_inductor(cell.settings):
        return Judgement("error", "there is no C++ compiler, which inductor needs. Install g++, or set CXX")
    return None
