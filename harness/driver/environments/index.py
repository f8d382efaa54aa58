"""Which releases the package indexes offer."""

import configparser
import contextlib
import itertools
import json
import os
import re
import sys
import time
import urllib.parse
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from packaging.version import InvalidVersion, Version

from ..config.flags import table
from ..config.names import OLDEST
from ..errors import MachineError
from ..files import cache_folder, digest_of, read_json, write_json
from . import cuda_builds
from .machine import Machine

PYTORCH = "https://download.pytorch.org/whl"
PYPI = "https://pypi.org/simple"
FRESH_SECONDS = 6 * 3600
TIMEOUT_SECONDS = 4
OWN_PYTHON = f"cp{sys.version_info.major}{sys.version_info.minor}"
FOLDERS = {"stable": "", "nightly": "/nightly", "rc": "/test"}
WHEEL = re.compile(r"(?<![\w-])torch-(\d[\w.+]*)-(?:\d\w*-)?(\w+)-\w+-([\w.]+)\.whl")


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s@]+@", "", text)


def config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def uv_index() -> str | None:
    """The first that uv asks by itself.

    A project's own uv.toml is not read, since it may be a stranger's.
    """
    for variable in ("UV_DEFAULT_INDEX", "UV_INDEX_URL"):
        if os.environ.get(variable):
            return re.sub(r"^[\w-]+=", "", os.environ[variable])
    usual = (
        []
        if os.environ.get("UV_NO_CONFIG")
        else [config_home() / "uv/uv.toml", Path("/etc/uv/uv.toml")]
    )
    for path in filter(
        Path.is_file, [Path(named)] if (named := os.environ.get("UV_CONFIG_FILE")) else usual
    ):
        import tomlkit

        try:
            settings = tomlkit.parse(path.read_text(encoding="utf-8-sig")).unwrap()
            listed = [entry for entry in settings.get("index", []) if not entry.get("explicit")]
            urls = [
                entry["url"]
                for entry in sorted(listed, key=lambda entry: bool(entry.get("default")))
            ]
            urls += [settings.get("pip", {}).get("index-url"), settings.get("index-url")]
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise MachineError(f"{path} cannot be read as uv's settings: {error}") from error
        if url := next(filter(None, urls), None):
            return str(url)
    return None


def configured_index() -> str | None:
    """The index that the user chose for uv or pip, if any."""
    return uv_index() or os.environ.get("PIP_INDEX_URL") or pip_index()


def pip_index() -> str | None:
    parser = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(configparser.Error, UnicodeDecodeError):
        usual = ["/etc/pip.conf", Path.home() / ".pip/pip.conf", config_home() / "pip/pip.conf"]
        parser.read([*map(str, usual), os.environ.get("PIP_CONFIG_FILE", "")])
    return parser.get("install", "index-url", fallback=None) or parser.get(
        "global", "index-url", fallback=None
    )


def suits_machine(platform: str, for_arm: bool) -> bool:
    if sys.platform == "darwin":
        return platform == "any" or platform.startswith("macosx")
    return platform == "any" or ("linux" in platform and ("aarch64" in platform) == for_arm)


def versions_in(page: str, for_arm: bool = False) -> list[Version]:
    if page.lstrip().startswith("{"):
        files = [file["filename"] for file in json.loads(page)["files"] if not file.get("yanked")]
    else:
        files = [
            urllib.parse.unquote(link)
            for link in re.split(r"(?i)<a\s", page)
            if "data-yanked" not in link
        ]
    named = filter(None, map(WHEEL.search, files))
    wheels = [wheel for wheel in named if suits_machine(wheel[3], for_arm)]
    # A nightly may have failed to build for one Python. A release that has none for ours gets
    # another Python.
    has_our_python = any(wheel[2] == OWN_PYTHON and ".dev" in wheel[1] for wheel in wheels)
    found = set()
    for wheel in wheels:
        if not (
            has_our_python
            and ".dev" in wheel[1]
            and wheel[2].startswith("cp")
            and wheel[2] != OWN_PYTHON
        ):
            with contextlib.suppress(InvalidVersion):
                found.add(Version(wheel[1].partition("+")[0]))
    return sorted(version for version in found if version.release[:2] >= OLDEST.release[:2])


def fetch(index: str, for_arm: bool = False) -> list[Version] | None:
    """None where the index cannot be reached."""
    import base64
    import http.client
    import urllib.request

    parts = urllib.parse.urlsplit(index)
    headers = {
        "Accept": "application/vnd.pypi.simple.v1+json, text/html;q=0.5",
        "User-Agent": "repromatrix",
    }
    url = f"{without_credentials(index).rstrip('/')}/torch/"
    try:
        request = urllib.request.Request(
            url + ("index.html" if parts.scheme == "file" else ""), headers=headers
        )
        if parts.username:
            login = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}")
            request.add_unredirected_header(
                "Authorization", f"Basic {base64.b64encode(login.encode()).decode()}"
            )
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            return versions_in(response.read().decode("utf-8", "replace"), for_arm)
    except (OSError, ValueError, KeyError, http.client.HTTPException):
        return None


class Listing(TypedDict):
    time: float
    versions: list[str]


@dataclass
class Indexes:
    """`pinned` is a URL, `default` for the user's own index, or None to choose by the machine."""

    machine: Machine
    pinned: str | None
    note: Callable[[str], None]
    fetched: dict[str, list[Version] | None] = field(default_factory=dict)
    for_gpu: bool | None = None  # Given where the builds are meant for another machine.

    @property
    def gpu(self) -> bool:
        return bool(self.machine.gpus) if self.for_gpu is None else self.for_gpu

    def flavour(
        self, tag: str | None = None, version: Version | None = None, triton: bool = False
    ) -> str:
        """Which build to install: `cuda` for PyPI's, a family of CUDA builds, or a folder of
        PyTorch's index.

        A local tag such as cu126 matters only where there is a GPU.
        """
        if tag and tag.startswith(("rocm", "xpu")):
            return tag
        if not self.gpu:  # PyPI's builds bring the Triton that they were made for.
            return "cuda" if triton else "cpu"
        if tag:
            return tag
        if version and not version.is_prerelease and cuda_builds.pypi_suits(version, self.machine):
            return "cuda"
        family = cuda_builds.suitable_family(version, self.machine.gpus)
        return family.name if family else "cuda"

    def pytorch_urls(self, channel: str, flavour: str | None = None) -> list[str]:
        """Returns the indexes that may have such a build, the most usual first."""
        flavour = flavour or self.flavour()
        families = cuda_builds.FAMILIES
        if flavour == "cuda":
            flavour = (cuda_builds.suitable_family(None, self.machine.gpus) or families[0]).name
        tags = next((family.tags for family in families if family.name == flavour), [flavour])
        root = os.environ.get("REPROMATRIX_PYTORCH_INDEX", PYTORCH).rstrip("/")
        return [f"{root}{FOLDERS[channel]}/{tag}" for tag in tags]

    def live(self, url: str) -> list[Version] | None:
        if url not in self.fetched:
            self.fetched[url] = fetch(url, self.machine.is_arm)
        return self.fetched[url]

    def install_url(self, version: Version, channel: str, flavour: str) -> str | None:
        """The index to take torch from, or None for the user's default."""
        if channel == "stable" and self.pinned:
            return None if self.pinned == "default" else self.pinned
        if channel == "stable" and flavour == "cuda":
            return None
        urls = self.pytorch_urls(channel, flavour)
        found = next((url for url in urls if version in (self.live(url) or ())), None)
        if found or channel != "stable":
            return found or urls[0]
        is_unreachable = all(self.live(url) is None for url in urls)
        state = (
            f"PyTorch's {flavour} index "
            f"{'cannot be reached' if is_unreachable else f'lacks {version}'}"
        )
        if flavour.startswith(("rocm", "xpu")):
            raise MachineError(
                f"{state}, and no other build would do. Use --python with one of your own"
            )
        will_do = flavour == "cpu" or cuda_builds.pypi_suits(version, self.machine)
        catch = "are larger" if will_do else "may not run on this GPU with this driver"
        self.note(f"{state}; using your default index, whose builds {catch}.")
        return None

    def listing_urls(self, channel: str) -> list[str]:
        own = configured_index() or PYPI
        if channel != "stable":
            return self.pytorch_urls(channel, self.flavour(version=Version(table().releases[-1])))
        if self.pinned:
            return [own if self.pinned == "default" else self.pinned]
        return [own] if self.gpu else [*self.pytorch_urls(channel), own]

    def listing(self, urls: list[str], channel: str) -> list[Version]:
        if channel == "stable":
            return next((found for url in urls if (found := self.live(url))), [])
        # A folder keeps its last nightlies after PyTorch has stopped building for that version of
        # CUDA.
        listings = filter(None, map(self.live, urls))
        return sorted(set(itertools.chain.from_iterable(listings)))

    def versions(self, channel: str = "stable", fresh: bool = False) -> list[Version]:
        """Oldest first.

        Without a network: the last list seen, else the releases that we shipped with.
        """
        urls = self.listing_urls(channel)
        memo = cache_folder() / "indexes" / f"{digest_of(urls)}.json"
        known = read_json(memo, Listing)
        if fresh or not known or time.time() - known["time"] > FRESH_SECONDS:
            listed = self.listing(urls, channel)
            if listed:
                known = {"time": time.time(), "versions": [str(version) for version in listed]}
                with contextlib.suppress(OSError):
                    write_json(memo, known)
            elif known or channel == "stable":
                self.note("No index can be reached, so the list of releases may be out of date.")
        shipped = table().releases if channel == "stable" else []
        texts = known["versions"] if known else shipped
        return [
            version
            for version in map(Version, texts)
            if channel != "stable" or not version.is_prerelease
        ]
