"""The hardware and compiler, as far as they can change a result."""

import functools
import os
import platform
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

import psutil

from ..errors import MachineError
from ..files import digest_of

VECTOR_FEATURES = ("avx", "amx", "fma", "f16c", "sse4", "asimd", "sve", "bf16", "i8mm", "vsx", "vx")
LIST_GPUS = (
    "nvidia-smi",
    "--query-gpu=name,uuid,driver_version,compute_cap,memory.total",
    "--format=csv,noheader",
)
# One that does not know compute_cap refuses the whole query. The name fills that column, and reads
# as unknown.
LIST_GPUS_OF_OLD_DRIVER = (
    "nvidia-smi",
    "--query-gpu=name,uuid,driver_version,name,memory.total",
    "--format=csv,noheader",
)


@dataclass(frozen=True)
class Gpu:
    name: str
    selector: str  # What CUDA_VISIBLE_DEVICES must say for this card alone.
    driver: str
    capability: int = 0  # 90 for sm_90, and 0 where it is not known.
    memory: int = 0  # In bytes, and 0 where it is not known.

    @property
    def driver_series(self) -> int:
        """0 where it is not known, as on a Jetson."""
        series = self.driver.partition(".")[0]
        return int(series) if series.isdigit() else 0


class Description(TypedDict):
    """Names no host, user or card, so that machines which are alike count as one."""

    id: str
    system: str
    cpu: str
    vector: str | None
    compiler: str | None
    gpu: str | None


@dataclass(frozen=True)
class Machine:
    system: str
    cpu: str
    features: tuple[str, ...]
    compiler: str | None
    gpus: tuple[Gpu, ...]
    gpu_doubt: str | None = None  # Why its NVIDIA cards cannot be used.
    others: tuple[str, ...] = ()  # Its accelerators that we do not support.

    @property
    def is_arm(self) -> bool:
        return self.system == "Linux aarch64"

    @functools.cached_property
    def description(self) -> Description:
        vector = next(
            (name for name in ("avx512f", "avx2", "sve", "asimd") if name in self.features), None
        )
        gpus = ", ".join(sorted({f"{gpu.name} (driver {gpu.driver})" for gpu in self.gpus})) or None
        found = Description(
            id="", system=self.system, cpu=self.cpu, vector=vector, compiler=self.compiler, gpu=gpus
        )
        return {
            **found,
            "id": digest_of({k: v for k, v in found.items() if k != "id"}, self.features)[:8],
        }


def output_of(*command: str, timeout: float | None = 60) -> str | None:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=timeout, stdin=subprocess.DEVNULL
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def compiler_command() -> str:
    return os.environ.get("CXX") or ("clang++" if platform.system() == "Darwin" else "g++")


def cards_in(listing: str) -> dict[Gpu, str]:
    """Each with its UUID, from what LIST_GPUS has printed."""
    rows = [
        [field.strip() for field in line.rsplit(",", 4)]
        for line in listing.splitlines()
        if line.count(",") > 3
    ]
    cards = {}
    for index, (name, uuid, driver, capability, memory) in enumerate(rows):
        mebibytes = memory.removesuffix(" MiB")
        size = int(mebibytes) << 20 if mebibytes.isdigit() else 0
        digits = capability.replace(".", "")
        # By number, since inductor's autotuning cannot read a UUID there.
        cards[Gpu(name, str(index), driver, int(digits) if digits.isdigit() else 0, size)] = uuid
    return cards


def find_gpus() -> tuple[tuple[Gpu, ...], str | None]:
    """Workers number the cards as nvidia-smi does. Left to itself, CUDA puts the fastest first."""
    cards = cards_in(output_of(*LIST_GPUS) or output_of(*LIST_GPUS_OF_OLD_DRIVER) or "")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not cards:
        return tuple(cards), None
    chosen = []
    entries = list(filter(None, map(str.strip, visible.split(","))))
    unlike = (
        len({gpu.name for gpu in cards}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    )
    if unlike and any(map(str.isdigit, entries)):
        return (), (
            "its cards differ, so CUDA and nvidia-smi may number them differently. "
            "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or put a UUID in CUDA_VISIBLE_DEVICES"
        )
    for entry in entries:
        if entry.startswith("MIG-"):
            whole = next(iter(cards))
            chosen.append(replace(whole, name=f"{whole.name} (MIG)", selector=entry, memory=0))
        else:
            chosen += [
                gpu
                for gpu, uuid in cards.items()
                if entry == gpu.selector or uuid.startswith(entry)
            ]
    return tuple(chosen), None


def other_accelerators() -> tuple[str, ...]:
    signs = {
        "rocm": Path("/dev/kfd").exists() or shutil.which("rocm-smi"),
        "xpu": shutil.which("xpu-smi"),
        "mps": (platform.system(), platform.machine()) == ("Darwin", "arm64"),
    }
    return tuple(name for name, found in signs.items() if found)


def read_cpu() -> tuple[str, tuple[str, ...]]:
    try:
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return output_of("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine(), ()
    info = {
        key.strip(): value.strip()
        for key, _, value in (line.partition(":") for line in first.splitlines())
    }
    features = (info.get("flags") or info.get("Features") or "").split()
    name = info.get("model name") or f"{platform.machine()} {info.get('CPU part', '')}".strip()
    return name, tuple(
        sorted(feature for feature in features if feature.startswith(VECTOR_FEATURES))
    )


def detect() -> Machine:
    if platform.system() == "Windows":
        raise MachineError("repromatrix runs cells on Linux and macOS. On Windows, use WSL.")
    version = output_of(compiler_command(), "--version")
    compiler = version.splitlines()[0] if version else None
    return Machine(
        f"{platform.system()} {platform.machine()}",
        *read_cpu(),
        compiler,
        *find_gpus(),
        other_accelerators(),
    )


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory() -> int:
    available: int = psutil.virtual_memory().available
    try:
        return min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return available


def free_disk(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
