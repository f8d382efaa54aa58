"""Which releases the package indexes offer."""

import configparser
import contextlib
import json
import os
import re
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
from .machine import Machine

PYTORCH = "https://download.pytorch.org/whl"
PYPI = "https://pypi.org/simple"
FRESH_SECONDS = 6 * 3600
TIMEOUT_SECONDS = 4
FOLDERS = {"stable": "", "nightly": "/nightly", "rc": "/test"}
CUDA_13 = (Version("2.11"), 580)  # The first release whose PyPI build uses it, and the driver that it needs.
WHEEL = re.compile(r"(?<![\w-])torch-(\d[\w.+]*)-(?:\d\w*-)?\w+-\w+-[\w.]+\.whl")


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s@]+@", "", text)


def config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def uv_index() -> str | None:
    """The first that uv asks by itself. A project's own uv.toml is not read, since it may be a stranger's."""
    for variable in ("UV_DEFAULT_INDEX", "UV_INDEX_URL"):
        if os.environ.get(variable):
            return re.sub(r"^[\w-]+=", "", os.environ[variable])
    usual = [] if os.environ.get("UV_NO_CONFIG") else [config_home() / "uv/uv.toml", Path("/etc/uv/uv.toml")]
    for path in filter(Path.is_file, [Path(named)] if (named := os.environ.get("UV_CONFIG_FILE")) else usual):
        import tomlkit

        try:
            settings = tomlkit.parse(path.read_text(encoding="utf-8-sig")).unwrap()
            listed = [entry for entry in settings.get("index", []) if not entry.get("explicit")]
            urls = [entry["url"] for entry in sorted(listed, key=lambda entry: bool(entry.get("default")))]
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
    return parser.get("install", "index-url", fallback=None) or parser.get("global", "index-url", fallback=None)


def versions_in(page: str) -> list[Version]:
    if page.lstrip().startswith("{"):
        files = [file["filename"] for file in json.loads(page)["files"] if not file.get("yanked")]
    else:
        files = [urllib.parse.unquote(link) for link in re.split(r"(?i)<a\s", page) if "data-yanked" not in link]
    found = set()
    for name in files:
        if wheel := WHEEL.search(name):
            with contextlib.suppress(InvalidVersion):
                found.add(Version(wheel[1].partition("+")[0]))
    return sorted(version for version in found if version.release[:2] >= OLDEST.release[:2])


def fetch(index: str) -> list[Version] | None:
    """None where the index cannot be reached."""
    import base64
    import http.client
    import urllib.request

    parts = urllib.parse.urlsplit(index)
    headers = {"Accept": "application/vnd.pypi.simple.v1+json, text/html;q=0.5", "User-Agent": "repromatrix"}
    url = f"{without_credentials(index).rstrip('/')}/torch/"
    try:
        request = urllib.request.Request(url + ("index.html" if parts.scheme == "file" else ""), headers=headers)
        if parts.username:
            login = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}")
            request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            return versions_in(response.read().decode("utf-8", "replace"))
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

    @property
    def has_old_driver(self) -> bool:
        return any(0 < gpu.driver_series < CUDA_13[1] for gpu in self.machine.gpus)

    def flavour(self, tag: str | None = None, version: Version | None = None, triton: bool = False) -> str:
        """Which build to install. A local tag such as cu126 matters only where there is a GPU."""
        if tag and tag.startswith(("rocm", "xpu")):
            return tag
        if not self.gpu:  # PyPI's builds bring the Triton that they were made for.
            return "cuda" if triton else "cpu"
        return tag or ("cu126" if self.has_old_driver and version and version >= CUDA_13[0] else "cuda")

    def pytorch_url(self, channel: str, flavour: str | None = None) -> str:
        flavour = flavour or self.flavour()
        if flavour == "cuda":
            flavour = "cu126" if self.has_old_driver else "cu130"
        return f"{os.environ.get('REPROMATRIX_PYTORCH_INDEX', PYTORCH).rstrip('/')}{FOLDERS[channel]}/{flavour}"

    def live(self, url: str) -> list[Version] | None:
        if url not in self.fetched:
            self.fetched[url] = fetch(url)
        return self.fetched[url]

    def install_url(self, version: Version, channel: str, flavour: str) -> str | None:
        """The index to take torch from, or None for the user's default."""
        if channel != "stable":
            return self.pytorch_url(channel, flavour)
        if self.pinned:
            return None if self.pinned == "default" else self.pinned
        if flavour == "cuda":
            return None
        url = self.pytorch_url(channel, flavour)
        if version in (self.live(url) or ()):
            return url
        state = f"PyTorch's {flavour} index {'cannot be reached' if self.live(url) is None else f'lacks {version}'}"
        if flavour.startswith(("rocm", "xpu")):
            raise MachineError(f"{state}, and no other build would do. Use --python with one of your own")
        old = flavour != "cpu" and self.has_old_driver and version >= CUDA_13[0]
        catch = f"need NVIDIA's driver {CUDA_13[1]}, and yours is older" if old else "are larger"
        self.note(f"{state}; using your default index, whose builds {catch}.")
        return None

    def listing_urls(self, channel: str) -> list[str]:
        own = configured_index() or PYPI
        if channel != "stable":
            return [self.pytorch_url(channel)]
        if self.pinned:
            return [own if self.pinned == "default" else self.pinned]
        return [own] if self.gpu else [self.pytorch_url(channel), own]

    def versions(self, channel: str = "stable", fresh: bool = False) -> list[Version]:
        """Oldest first. Without a network: the last list seen, else the releases that we shipped with."""
        urls = self.listing_urls(channel)
        memo = cache_folder() / "indexes" / f"{digest_of(urls)}.json"
        known = read_json(memo, Listing)
        if fresh or not known or time.time() - known["time"] > FRESH_SECONDS:
            listed = next((found for url in urls if (found := self.live(url))), None)
            if listed:
                known = {"time": time.time(), "versions": [str(version) for version in listed]}
                with contextlib.suppress(OSError):
                    write_json(memo, known)
            elif known or channel == "stable":
                self.note("No index can be reached, so the list of releases may be out of date.")
        shipped = table().releases if channel == "stable" else []
        texts = known["versions"] if known else shipped
        return [version for version in map(Version, texts) if channel != "stable" or not version.is_prerelease]
