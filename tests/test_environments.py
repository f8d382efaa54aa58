"""Real uv against a loopback index that is laid out like PyTorch's.

Its wheels hold only a version.
"""

import io
import json
import platform
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import COMMAND, cli, cli_json, serve
from packaging.version import Version
from repromatrix.driver.console import Console
from repromatrix.driver.environments.index import versions_in
from repromatrix.driver.environments.releases import Release
from repromatrix.driver.releases.bisect import anchors_of, releases_between
from repromatrix.driver.running.pool import PoolSettings, open_pool

NIGHTLIES = [f"2.17.0.dev202612{day:02}" for day in (1, 2, 3, 4)]
SHADOWING = {"extra": ["0.5"], "numpy": ["1.26"], "torchvision": ["0.31+cpu"], "torchtune": ["0.1"]}
INDEXES = {
    "/whl/cpu": {"torch": ["2.3.1+cpu", "2.15.0+cpu", "2.15.1+cpu", "2.16.0+cpu"], **SHADOWING},
    "/whl/nightly/cpu": {"torch": [f"{version}+cpu" for version in NIGHTLIES], **SHADOWING},
    "/whl/test/cpu": {"torch": ["2.16.1+cpu"]},
    "/simple": {
        "torch": ["2.15.1", "2.16.0"],
        "numpy": ["2.0"],
        "setuptools": ["80"],
        "triton": ["3.7.1"],
        "extra": ["1.0"],
        "torchvision": ["0.32"],
    },
}


def wheel(name, version):
    buffer, info = io.BytesIO(), f"{name}-{version}.dist-info"
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(f"{name}/__init__.py", "#" * 100_000)
        archive.writestr(
            f"{name}/version.py", f"__version__ = {version!r}\ngit_version = 'c{version[-6:-4]}'"
        )
        archive.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        archive.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr(f"{info}/RECORD", "")
    return buffer.getvalue()


@pytest.fixture
def index(project, monkeypatch):
    pages = {}
    for base, packages in INDEXES.items():
        for name, versions in packages.items():
            files = {
                f"/files/{name}-{v.replace('+', '%2B')}-py3-none-any.whl": wheel(name, v)
                for v in versions
            }
            pages |= {
                **files,
                f"{base}/{name}/": "".join(
                    f'<a href="{file}">wheel</a>' for file in files
                ).encode(),
            }
    with serve(pages) as (address, requests):
        monkeypatch.setenv("REPROMATRIX_PYTORCH_INDEX", f"{address}/whl")
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"{address}/simple")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield address, pages, requests


def installed():
    return {
        row["name"]: row["torch"]
        for row in cli_json("envs", "list")["environments"]
        if row["ready"]
    }


@pytest.mark.parametrize(
    ("value", "envs"),
    [
        ("2.15", ["2.15.1"]),
        ("latest", ["2.16.0"]),
        (">=2.15", ["2.15.1", "2.16.0"]),
        ("nightly", NIGHTLIES[-1:]),
        ("rc", ["2.16.1rc"]),
    ],
)
def test_axis_values_are_resolved_from_the_index(index, value, envs):
    assert [cell["env"] for cell in cli_json("run", "--list", "--torch", value)["cells"]] == envs


def test_cpu_wheels_are_preferred_and_an_environment_is_reused_without_a_network(index):
    first = cli("envs", "path", "2.16.0", status=0).stdout
    cli("envs", "path", "nightly", status=0)
    cli("envs", "path", "2.16.1rc1", status=0)
    assert sorted(installed().values()) == ["2.16.0+cpu", "2.16.1+cpu", f"{NIGHTLIES[-1]}+cpu"]
    index[2].clear()
    assert cli("envs", "path", "2.16.0", status=0).stdout == first
    assert not index[2]


def test_the_default_index_takes_over_with_a_note_and_a_setting_pins_it(index):
    del index[1]["/whl/cpu/torch/"]
    assert "using your default index" in cli("envs", "path", "2.16.0", status=0).stderr
    assert (
        "default index" not in cli("envs", "path", "2.15.1", "--index", "default", status=0).stderr
    )
    assert sorted(installed().values()) == ["2.15.1", "2.16.0"]


def test_a_failed_install_is_an_error_and_is_tried_again(index):
    files = {path: index[1].pop(path) for path in list(index[1]) if path.startswith("/files/torch")}
    cell = cli_json("run", "--torch", "2.16.0", status=3)["cells"][0]
    assert (cell["verdict"], cell["reason"][:35]) == (
        "error",
        "torch 2.16.0 could not be installed",
    )
    index[1].update(files)
    assert not cli_json("run", "--torch", "2.16.0", status=3)["cells"][0]["cached"]
    assert installed() == {"2.16.0-cpu": "2.16.0+cpu"}


def test_an_interrupted_install_is_built_again_and_two_runs_share_one(index):
    half = Path("cache/envs/2.16.0-cpu/bin")
    half.mkdir(parents=True)
    (half / "python").write_text("half written")
    runs = [
        subprocess.Popen(
            [*COMMAND, "envs", "path", "2.16.0"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        for _ in range(2)
    ]
    outputs = [run.communicate() for run in runs]
    assert outputs[0][0] == outputs[1][0]
    assert sum(b"Installing" in errors for _, errors in outputs) == 1
    assert installed() == {"2.16.0-cpu": "2.16.0+cpu"}


def test_requirements_need_consent_and_triton_can_be_chosen(index):
    Path("repros/sample/repro.yaml").write_text("requirements: extra")
    Path("matrix.yaml").write_text("torch: {name: old, version: 2.16.0, triton: 3.7.1}")
    assert "needs your consent" in cli("run", status=2).stderr
    assert not installed()
    cli("run", "--yes", status=3)  # This torch cannot run anything.
    packages = json.loads(next(Path("cache/envs").glob("*.json")).read_text())["packages"]
    assert (packages["extra"], packages["triton"]) == ("1.0", "3.7.1")


@pytest.mark.parametrize("release", ["2.16.0", NIGHTLIES[0]])
def test_pytorchs_index_does_not_shadow_other_packages(index, release):
    cli("envs", "path", release, *(f"--with={name}" for name in SHADOWING), status=0)
    packages = json.loads(next(Path("cache/envs").glob("*.json")).read_text())["packages"]
    assert [packages[name] for name in ("torch", *SHADOWING)] == [
        f"{release}+cpu",
        "1.0",
        "2.0",
        "0.31+cpu",
        "0.1",
    ]


@pytest.mark.parametrize(
    "text",
    ['index-url = "URL"', '[pip]\r\nindex-url = "URL"', '[[index]]\nurl = "URL"\ndefault = true'],
)
def test_a_users_uv_toml_chooses_the_index_before_pips_settings(index, project, monkeypatch, text):
    (project / "config/uv").mkdir(parents=True)
    (project / "config/uv/uv.toml").write_text(text.replace("URL", f"{index[0]}/simple"))
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(project / "config"))
    monkeypatch.setenv("PIP_INDEX_URL", f"{index[0]}/pips")
    cli("envs", "path", "latest", "--index", "default", status=0)
    assert list(installed().values()) == ["2.16.0"]
    assert not [path for path, _ in index[2] if path.startswith("/pips")]


def test_the_least_recently_used_goes_first_with_its_downloads_but_not_one_in_use(index):
    for release in ("2.15.0", "2.15.1", "2.16.0", "2.15.0"):
        cli("envs", "path", release, status=0)
    total = cli_json("envs", "list")["bytes"]
    assert (
        cli("envs", "prune", "--disk-budget", f"{total / 1024 - 50}K", status=0).stdout
        == "Removed 2.15.1-cpu.\n"
    )
    assert not list(Path("cache/uv").rglob("torch-2.15.1*"))
    with open_pool(PoolSettings(), Console()) as pool:
        pool.provider.get(Release.of("2.16.0"))
        assert "Kept 2.16.0-cpu, which is in use" in cli("envs", "prune", status=0).stdout
    assert list(installed()) == ["2.16.0-cpu"]


def test_a_range_takes_in_nightlies_only_where_an_end_is_one(index):
    with open_pool(PoolSettings(), Console()) as pool:
        stable = releases_between(pool.provider.indexes, Release.of("2.15.0"), Release.of("2.16.0"))
        mixed = releases_between(
            pool.provider.indexes, Release.of("2.15.0"), Release.of(NIGHTLIES[2])
        )
    assert [release.name for release in stable] == ["2.15.0", "2.15.1", "2.16.0"]
    assert [release.name for release in mixed[3:]] == NIGHTLIES[:3]
    assert {release.name for release in anchors_of(mixed, fast=False)} == {
        "2.15.0",
        "2.15.1",
        "2.16.0",
        NIGHTLIES[2],
    }


def test_a_rebuilt_torch_is_another_environment(index):
    python = cli("envs", "path", "2.16.0", status=0).stdout.strip()
    release = Release("dev", "2.16.0", python=python)

    def identity():
        from repromatrix.driver.environments.environment import identify

        identify.cache_clear()
        with open_pool(PoolSettings(), Console()) as pool:
            return pool.provider.get(release).identity

    before = identity()
    assert identity() == before
    next(Path(python).parent.parent.rglob("torch/__init__.py")).touch()
    assert identity() != before


def test_a_scripts_requires_python_chooses_the_interpreter(tmp_path, monkeypatch):
    import sys

    from repromatrix.driver.environments import machine, pythons
    from repromatrix.driver.environments.index import Indexes
    from repromatrix.driver.environments.provider import Provider
    from repromatrix.driver.environments.releases import Release
    from repromatrix.driver.errors import MachineError
    from repromatrix.driver.sources.scripts import declared_requirements

    def declared(wanted):
        return tuple(
            declared_requirements(
                f'# /// script\n# requires-python = "{wanted}"\n# ///\n', "bug.py"
            )
        )

    monkeypatch.setenv("REPROMATRIX_CACHE", str(tmp_path))
    provider = Provider(Indexes(machine.detect(), None, print), print, pytest.fail)
    release, version = Release.of("2.12.1"), Version("2.12.1")
    other = f"!=3.{sys.version_info.minor}.*"
    provider.approve(release, declared(other), "bug")
    assert (
        provider.cached(release, declared(">=3.9"))
        == provider.cached(release)
        != provider.cached(release, declared(other))
    )
    assert pythons.find_python(version, pythons.wanted_pythons(declared(">=3.9"))) == sys.executable
    assert pythons.find_python(version, pythons.wanted_pythons(declared(other))) != sys.executable
    with pytest.raises(
        MachineError, match=r"runs on Python 3\.9 to 3\.12, and the repro needs >=3\.13"
    ):
        provider.get(Release.of("2.4.1"), declared(">=3.13"))
    provider.let_go()


def test_a_package_that_the_user_named_is_trusted_in_any_spelling(index):
    with open_pool(PoolSettings(), Console()) as pool:
        pool.provider.trust(("Some-Package",))
        pool.provider.approve(Release.of("2.16.0"), ("some_package==1.0",), "a bundle")
        assert ("some_package==1.0",) in pool.provider.allowed


def test_a_nightly_counts_only_if_it_was_built_for_this_system_and_this_python():
    ours = f"cp{sys.version_info.major}{sys.version_info.minor}"
    builds = [
        (ours, f"manylinux_2_28_{platform.machine()}"),
        (ours, "win_amd64"),
        ("cp399", "manylinux_2_28_x86_64"),
    ]
    files = [
        f"torch-{day}%2Bcpu-{tag}-{tag}-{system}.whl"
        for day, (tag, system) in zip(NIGHTLIES, builds, strict=False)
    ]
    page = "".join(f'<a href="{file}">wheel</a>' for file in files)
    assert versions_in(page, for_arm=platform.machine() == "aarch64") == [Version(NIGHTLIES[0])]
