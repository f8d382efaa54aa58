"""What is stored about a cell and about a repro."""

import functools
from dataclasses import dataclass, field

from packaging.version import Version

from ...core.devices import stands_for
from ...core.evidence import Evidence, Limitation
from ...core.failure_key import FailureKey
from ...core.flags import Settings, is_hand_written
from ...core.serial import Json, to_json
from ...core.verdict import FAILING, Severity, Verdict
from ..config.bundle import Bundle
from ..config.names import DTYPES
from ..config.schema import ReproFile
from ..environments.environment import Build
from ..environments.machine import Description
from ..privacy.concealing import public_argument, public_arguments, public_code

FORMAT = 1
parse_version = functools.cache(Version)


@dataclass(frozen=True)
class Record:
    repro: str
    env: str
    torch: str
    device: str
    dtype: str
    flags: str
    verdict: Verdict
    reason: str
    bundle: str  # The bundle's digest.
    machine: Description
    key: str | None = None  # Of everything that can change the result. None: never reuse.
    flag_set: Settings = field(default_factory=dict)
    settings: Settings = field(default_factory=dict)
    environment: Build = field(default_factory=Build)
    evidence: Evidence = field(default_factory=Evidence)
    confirmed: bool | None = None
    repeats: list[int] | None = None  # How often the failure showed, and in how many runs.
    finished: float = 0.0
    seconds: float = 0.0
    resolution: float | None = None
    severity: Severity | None = None
    limitations: list[Limitation] = field(default_factory=list)
    # The versions of those that the repro uses.
    packages: dict[str, str] = field(default_factory=dict)
    cached: bool = field(default=False, compare=False)

    @property
    def id(self) -> str:
        return f"{self.repro}/{self.env}/{self.device}/{self.dtype}/{self.flags}"

    @property
    def failure_key(self) -> FailureKey:
        return FailureKey.of(self.verdict, self.evidence)

    def fails_like(self, other: "Record") -> bool:
        """Whether both fail, and in the same way. They may be of different builds."""
        return (
            self.verdict in FAILING
            and self.failure_key.across_releases == other.failure_key.across_releases
        )

    @property
    def given_verdict(self) -> Verdict:
        """Returns the verdict on the given input, whatever its variants show."""
        return self.evidence.variants.given if self.evidence.variants else self.verdict

    @property
    def devices(self) -> set[str]:
        return stands_for(self.device, is_hand_written(self.settings))

    @property
    def combination(self) -> tuple[str, str, str]:
        return self.device, self.dtype, self.flags

    @property
    def release_order(self) -> tuple[Version, bool, str]:
        return parse_version(self.torch), not self.env.endswith("rc"), self.env

    @property
    def order(self) -> tuple[str, tuple[Version, bool, str], str, int, bool, str, str]:
        axes = (self.device, DTYPES.index(self.dtype), self.flags != "default", self.flags)
        return self.repro, self.release_order, *axes, self.machine["id"]

    def to_json(self) -> Json:
        fields = {name: value for name, value in vars(self).items() if name != "cached"}
        return {"format": FORMAT, "id": self.id, **to_json(fields)}


@dataclass(frozen=True)
class ScriptOptions:
    """What running a script again takes, beside its arguments."""

    requirements: list[str]
    variables: list[str]  # Their names only.
    ranks: int | None = None


@dataclass(frozen=True)
class Subject:
    """Holds as much of a bundle as reports need, and may show.

    Rendering never touches the bundle or runs it.
    """

    name: str
    digest: str
    argument: str
    code: str
    files: list[str]
    meta: ReproFile
    script: ScriptOptions | None = None
    is_part: bool = False

    @classmethod
    def of(cls, bundle: Bundle) -> "Subject":
        bundle = bundle.origin or bundle
        files = [name for name in ("input.pt", "sd.pt") if (bundle.folder / name).exists()]
        given = bundle.script
        script = (
            ScriptOptions(list(given.requirements), list(given.variables), bundle.ranks)
            if given
            else None
        )
        files = [] if bundle.is_script_only else files
        meta = (
            bundle.meta.model_copy(update={"args": public_arguments(bundle)})
            if bundle.meta.args
            else bundle.meta
        )
        argument = public_argument(bundle.argument)
        code = public_code(bundle)
        return cls(bundle.name, bundle.digest, argument, code, files, meta, script, bundle.is_part)

    def to_json(self) -> Json:
        # Without flag sets: one that a later table of flags rejects must not make old results
        # unreadable.
        meta = self.meta.model_dump(mode="json", exclude_unset=True, exclude={"settings", "matrix"})
        return {"format": FORMAT, **vars(self), "meta": meta, "script": to_json(self.script)}
