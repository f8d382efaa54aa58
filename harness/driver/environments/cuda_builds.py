"""Which CUDA builds of a release can run on a machine's cards.

A wheel holds code for some architectures only.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from packaging.version import Version

from .machine import Gpu, Machine

Minor = tuple[int, ...]
NO_END = (99, 0)


@dataclass(frozen=True)
class Family:
    """Builds that run on the same cards and drivers."""

    name: str
    tags: tuple[str, ...]  # Folders of PyTorch's index, of which each release has only some.
    capabilities: range  # Compute capabilities, with 90 for sm_90.
    driver: int
    releases: tuple[Minor, Minor]  # The first and the last that were built so.
    on_pypi: tuple[Minor, Minor]

    def has_code_for(self, gpus: Sequence[Gpu]) -> bool:
        return all(gpu.capability in self.capabilities for gpu in gpus if gpu.capability)

    def suits(self, gpus: Sequence[Gpu]) -> bool:
        return self.has_code_for(gpus) and not any(
            0 < gpu.driver_series < self.driver for gpu in gpus
        )


FAMILIES = (
    Family(
        "cuda13",
        ("cu130", "cu132", "cu134", "cu135"),
        range(75, 1000),
        580,
        ((2, 9), NO_END),
        ((2, 11), NO_END),
    ),
    Family(
        "cuda12.8", ("cu128", "cu129"), range(75, 1000), 525, ((2, 7), (2, 11)), ((2, 8), (2, 10))
    ),
    Family(
        "cuda12",
        ("cu126", "cu124", "cu121"),
        range(50, 100),
        525,
        ((2, 4), (2, 14)),
        ((2, 4), (2, 7)),
    ),
)
FIRST_WITH_CUDA_FOR_ARM_ON_PYPI = (2, 11)


def is_within(version: Version, span: tuple[Minor, Minor]) -> bool:
    return span[0] <= version.release[:2] <= span[1]


def families_of(version: Version) -> list[Family]:
    return [family for family in FAMILIES if is_within(version, family.releases)]


def pypi_suits(version: Version, machine: Machine) -> bool:
    if machine.is_arm and version.release[:2] < FIRST_WITH_CUDA_FOR_ARM_ON_PYPI:
        return False
    return any(
        is_within(version, family.on_pypi) and family.suits(machine.gpus) for family in FAMILIES
    )


def suitable_family(version: Version | None, gpus: Sequence[Gpu]) -> Family | None:
    """The newest, of this release or of any."""
    families = families_of(version) if version else FAMILIES
    return next((family for family in families if family.suits(gpus)), None)


def why_none_suits(version: Version, gpus: Sequence[Gpu]) -> str | None:
    if suitable_family(version, gpus):
        return None
    if drivers := [family.driver for family in families_of(version) if family.has_code_for(gpus)]:
        return (
            f"torch {version} needs NVIDIA's driver {min(drivers)} for this GPU, "
            f"and this machine has {gpus[0].driver}"
        )
    cards = " and ".join(sorted({f"{gpu.name} (sm_{gpu.capability})" for gpu in gpus}))
    return f"no published build of torch {version} has code for {cards}"
