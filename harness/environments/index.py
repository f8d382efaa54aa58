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
from ..files import cache_folder, digest_of, read_json, write_json
from .machine import Machine

PYTORCH = "https://download.pytorch.org/whl"
PYPI = "https://pypi.org/simple"
FRESH_SECONDS = 6 * 3600
TIMEOUT_SECONDS = 4
FOLDERS = {"stable": "", "nightly": "/nightly", "rc": "/test"}
WHEEL = re.compile(r"(?<![\w-])torch-(\d[\w.+]*)-(?:\d\w*-)?\w+-\w+-[\w.]+\.whl")


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s@]+@", "", text)


def configured_index() -> str | None:
    """The index that the user chose for uv or pip, if any."""
    for variable in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"):
        if os.environ.get(variable):
            return re.sub(r"^[\w-]+=", "", os.environ[variable])
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    parser = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(configparser.Error, UnicodeDecodeError):
        usual = ["/etc/pip.conf", Path.home() / ".pip/pip.conf", home / "pip/pip.conf"]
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

    def flavour(self, tag: str | None = None) -> str:
        """Which build to install. A local tag such as cu126 matters only where there is a GPU."""
        return "cpu" if not self.gpu else tag or "cuda"

    def pytorch_url(self, channel: str, tag: str | None = None) -> str:
        flavour = self.flavour(tag)
        if flavour == "cuda":
            drivers = [int(gpu.driver.partition(".")[0] or 0) for gpu in self.machine.gpus]
            flavour = "cu130" if min(drivers, default=0) >= 580 else "cu126"
        return f"{os.environ.get('REPROMATRIX_PYTORCH_INDEX', PYTORCH).rstrip('/')}{FOLDERS[channel]}/{flavour}"

    def live(self, url: str) -> list[Version] | None:
        if url not in self.fetched:
            self.fetched[url] = fetch(url)
        return self.fetched[url]

    def install_url(self, version: Version, channel: str, tag: str | None) -> str | None:
        """The index to take torch from, or None for the user's default."""
        if channel != "stable":
            return self.pytorch_url(channel, tag)
        if self.pinned:
            return None if self.pinned == "default" else self.pinned
        if self.flavour(tag) == "cuda":
            return None
        url = self.pytorch_url(channel, tag)
        if version in (self.live(url) or ()):
            return url
        state = "cannot be reached" if self.live(url) is None else f"lacks {version}"
        self.note(f"PyTorch's {self.flavour(tag)} index {state}; using your default index, whose builds are larger.")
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
