"""Builds each environment once, under a lock, and hands it out."""

import shutil
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import IO

from filelock import FileLock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from ...core import devices
from ..errors import InputError, MachineError
from ..files import cache_folder, digest_of, read_json, write_json
from . import env_cache, uv
from .env_cache import READY, CachedEnvironment
from .environment import Environment, identify, read_contents
from .index import Indexes
from .machine import free_disk
from .patching import build_patched
from .pythons import find_python, is_python, own_python_will_do, wanted_pythons
from .releases import Release

GIB = 1 << 30
DEFAULT_BUDGET = 80 * GIB
SPACE_NEEDED = {"patch": GIB // 2, "cpu": 2 * GIB, "other": 7 * GIB}

TIED_TO_TORCH = {"torchvision", "torchaudio"}

Requirements = tuple[str, ...]


def is_for_device(requirement: str) -> bool:
    return requirement in devices.packages(devices.INTERPRETER)


def asked_for(requirements: Requirements) -> Requirements:
    """The packages to install. What a device needs comes with the right build of torch."""
    return tuple(text for text in requirements if not is_for_device(text) and not is_python(text))


def package_of(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def install(
    cached: CachedEnvironment,
    python: str,
    release: Release,
    requirements: Requirements,
    pins: dict[str, str],
    url: str | None,
) -> None:
    """`url` is the index of PyTorch's own that has the release, if PyPI is not to serve it."""
    version = Version(release.version)
    from_pypi = ["pip", "install", "--quiet", "--python", str(cached.python)]
    if version.is_prerelease:
        from_pypi += ["--prerelease", "if-necessary"]
    from_torchs = [*from_pypi, "--index", url] if url else list(from_pypi)
    if release.channel == "rc":
        from_torchs += ["--refresh-package", "torch"]
    tied = [text for text in requirements if package_of(text) in TIED_TO_TORCH]
    others = [text for text in requirements if text not in tied]
    others += [f"{name}=={number}" for name, number in pins.items()]
    # The compiler imports setuptools, and torch uses numpy, but not every release declares them.
    beside_torch = ["numpy", "setuptools", *tied]

    uv.run("venv", "--quiet", "--no-project", "--python", python, str(cached.folder))
    uv.run(*from_torchs, "--", f"torch=={version}", *beside_torch, *([] if url else others))
    # PyTorch's index has old copies of many packages, which would shadow the new.
    if url and others:
        upgraded = set(map(package_of, requirements)) - {"torch", *TIED_TO_TORCH}
        options = [f"--upgrade-package={name}" for name in upgraded]
        built = f"torch=={read_contents(str(cached.python))['torch']}"
        uv.run(*from_pypi, *options, "--", built, *beside_torch, *others, fallback=url)
    if release.triton:
        uv.run(*from_torchs, "--no-deps", f"triton=={release.triton}")


def users_environment(python: str, requirements: Requirements) -> Environment:
    contents = identify(python)
    wanted = wanted_pythons(requirements)
    if not wanted.contains(contents["python"], True):
        raise MachineError(
            f"the repro needs Python {wanted}, and the interpreter given is {contents['python']}"
        )
    return Environment(Path(python), contents, managed=False)


def patched_place(release: Release, base: Environment) -> CachedEnvironment:
    assert release.patch
    return CachedEnvironment(
        f"{release.version}-patch-{release.patch.digest[:8]}"
        f"-{digest_of(base.identity, base.python)[:8]}"
    )


class Provider:
    def __init__(
        self,
        indexes: Indexes,
        note: Callable[[str], None],
        consent: Callable[[str], bool],
        budget: int | None = None,
    ) -> None:
        self.indexes = indexes
        self.note = note
        self.consent = consent
        self.budget = budget
        self.outcomes: dict[CachedEnvironment, Environment | MachineError] = {}
        self.known: dict[tuple[Release, Requirements], Environment | None] = {}
        self.locks: dict[CachedEnvironment, threading.Lock] = defaultdict(threading.Lock)
        self.holds: dict[CachedEnvironment, IO[str]] = {}
        self.allowed: set[Requirements] = {()}
        self.trusted: set[str] = set()

    def flavour(self, release: Release, requirements: Requirements) -> str:
        return self.indexes.flavour(
            release.tag, Version(release.version), any(map(is_for_device, requirements))
        )

    def cached(self, release: Release, requirements: Requirements = ()) -> CachedEnvironment:
        pinned = (
            self.indexes.pinned
            if release.channel == "stable" and self.indexes.pinned != "default"
            else None
        )
        extras = [release.triton, sorted(asked_for(requirements)), pinned]
        pythons = wanted_pythons(requirements)
        if pythons and not own_python_will_do(Version(release.version), pythons):
            extras.append(str(pythons))
        name = Release.of(release.version, release.channel).name
        suffix = f"-{digest_of(extras)[:8]}" if any(extras) else ""
        usual, wanted = (
            CachedEnvironment(f"{name}-{self.flavour(release, r)}{suffix}")
            for r in ((), requirements)
        )
        found = usual.described() if usual != wanted else None  # One from PyPI has Triton already.
        return usual if found and found.summary["triton"] else wanted

    def look_up(self, release: Release, requirements: Requirements) -> Environment | None:
        if release.patch:
            base = self.described(release.unpatched, requirements)
            return base and patched_place(release, base).described()
        return (
            self.get(release) if release.python else self.cached(release, requirements).described()
        )

    def described(self, release: Release, requirements: Requirements) -> Environment | None:
        """The environment as it was last built, without building it."""
        if (release, requirements) not in self.known:
            self.known[release, requirements] = self.look_up(release, requirements)
        return self.known[release, requirements]

    def exists(self, release: Release, requirements: Requirements = ()) -> bool:
        """Whether it needs no download."""
        return bool(release.python) or self.cached(release, requirements).is_ready()

    def trust(self, requirements: Requirements) -> None:
        """The user named these packages personally."""
        self.trusted |= set(map(package_of, requirements))
        self.allowed.add(asked_for(requirements))

    def approve(self, release: Release, requirements: Requirements, owner: str) -> None:
        """Ask before anything but torch is installed. Call this from the main thread."""
        if asked_for(requirements) in self.allowed or self.exists(release, requirements):
            return
        requirements = asked_for(requirements)
        asking = f"{owner} requires {', '.join(requirements)}."
        named = all(package_of(text) in self.trusted for text in requirements)
        if not named and not self.consent(f"{asking} Install that from your package index?"):
            raise InputError(
                f"{asking} Installing packages runs their code, so it needs your consent: "
                "pass --yes, "
                "or use --python with an interpreter that has them."
            )
        self.allowed.add(requirements)

    def get(self, release: Release, requirements: Requirements = ()) -> Environment:
        """Raises MachineError, each time, for one that could not be built."""
        if release.python and not release.patch:
            return users_environment(release.python, requirements)
        if release.patch:
            cached = patched_place(release, self.get(release.unpatched, requirements))
        else:
            cached = self.cached(release, requirements)
        with self.locks[cached]:
            if cached not in self.outcomes:
                try:
                    self.outcomes[cached] = self.obtain(cached, release, requirements)
                    self.known[release, requirements] = cached.described()
                except (MachineError, OSError) as error:
                    self.outcomes[cached] = MachineError(
                        f"torch {release.name} could not be installed: {error}"
                    )
        outcome = self.outcomes[cached]
        if isinstance(outcome, MachineError):
            raise MachineError(*outcome.problems)
        return outcome

    def obtain(
        self, cached: CachedEnvironment, release: Release, requirements: Requirements
    ) -> Environment:
        self.holds[cached] = cached.hold()
        with FileLock(cached.beside("lock")):
            if not cached.is_ready():
                (self.apply_patch if release.patch else self.build)(cached, release, requirements)
            # Last, so that an interrupted install is never taken for a whole one.
            (cached.folder / READY).touch()
        environment = cached.described()
        assert environment is not None
        return environment

    def make_room(self, needed: int) -> None:
        budget = DEFAULT_BUDGET if self.budget is None else self.budget
        # Adding up the files takes seconds, and a few environments cannot pass the default.
        if (
            self.budget is not None
            or len(env_cache.installed()) * SPACE_NEEDED["other"] > budget
            or free_disk(cache_folder()) < needed
        ):
            for evicted in env_cache.shrink_to(max(0, budget - needed), needed):
                self.note(
                    f"Removed the environment {evicted.name}, the least recently used, "
                    "to make room."
                )
        if (free := free_disk(cache_folder())) < needed:
            raise MachineError(
                f"it needs about {needed / GIB:.0f} GiB, "
                f"and {cache_folder()} has {free / GIB:.1f} GiB free. "
                "Run `repromatrix envs prune`, or point REPROMATRIX_CACHE at a larger disk."
            )

    def build(
        self, cached: CachedEnvironment, release: Release, requirements: Requirements
    ) -> None:
        if asked_for(requirements) not in self.allowed:
            raise MachineError(
                f"installing {', '.join(requirements)} needs your consent; pass --yes"
            )
        python = find_python(Version(release.version), wanted_pythons(requirements))
        url = self.indexes.install_url(
            Version(release.version), release.channel, self.flavour(release, requirements)
        )
        requirements = asked_for(requirements)
        is_cpu_build = url is not None and url.rstrip("/").endswith("/cpu")
        self.make_room(SPACE_NEEDED["cpu" if is_cpu_build else "other"])
        self.note(f"Installing {', '.join([f'torch {release.name}', *requirements])} ...")
        shutil.rmtree(cached.folder, ignore_errors=True)
        # Other releases get the same versions of the requirements, save those tied to torch's.
        pins_file = cache_folder() / "pins" / f"{digest_of(sorted(requirements))}.json"
        pins = read_json(pins_file, dict[str, str]) or {}
        try:
            with FileLock(cache_folder() / "uv.lock"):
                install(cached, python, release, requirements, pins, url)
            contents = read_contents(str(cached.python))
        except MachineError:
            shutil.rmtree(cached.folder, ignore_errors=True)
            raise
        if requirements and not pins_file.exists():
            pinned = set(map(package_of, requirements)) - TIED_TO_TORCH
            write_json(
                pins_file,
                {name: number for name, number in contents["packages"].items() if name in pinned},
            )
        write_json(cached.beside("json"), contents)

    def apply_patch(
        self, cached: CachedEnvironment, release: Release, requirements: Requirements
    ) -> None:
        """Raises InputError where it does not apply."""
        assert release.patch
        self.make_room(SPACE_NEEDED["patch"])
        shutil.rmtree(cached.folder, ignore_errors=True)
        try:
            contents = build_patched(
                cached.folder, self.get(release.unpatched, requirements), release.patch
            )
        except (MachineError, OSError):
            shutil.rmtree(cached.folder, ignore_errors=True)
            raise
        write_json(cached.beside("json"), contents)

    def let_go(self) -> None:
        """Allow every environment to be evicted again."""
        while self.holds:
            cached, hold = self.holds.popitem()
            hold.close()
            self.outcomes.pop(cached, None)
