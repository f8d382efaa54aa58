"""nox -s matrix, verify, bisect and hunt are the product's commands; the other sessions are for
working on it.
"""

import importlib.util
import shutil
import sys

import nox
from nox.command import CommandFailed

nox.options.sessions = ["matrix"]
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"
INSTALLED = importlib.util.find_spec("repromatrix") is not None


def install(session: nox.Session, extras: str = "") -> None:
    session.install("-e", f".[{extras}]" if extras else ".")


def run_keeping_status(session: nox.Session, *command: str) -> None:
    try:
        session.run(*command, stderr=None, external=True)
    except CommandFailed as failure:
        sys.exit(getattr(failure, "return_code", None) or 1)  # nox would turn every status into 1.
    except KeyboardInterrupt:
        sys.exit(130)


def repromatrix(session: nox.Session, command: str) -> None:
    install(session, "slurm" if "--slurm" in session.posargs else "")
    run_keeping_status(session, "repromatrix", command, *session.posargs)


@nox.session
def matrix(session: nox.Session) -> None:
    """repromatrix run: the bundles in repros/ through matrix.yaml."""
    repromatrix(session, "run")


@nox.session
def verify(session: nox.Session) -> None:
    """repromatrix verify: nox -s verify -- --torch 2.16.0"""
    repromatrix(session, "verify")


@nox.session
def bisect(session: nox.Session) -> None:
    """repromatrix bisect: nox -s bisect -- REPRO"""
    repromatrix(session, "bisect")


@nox.session
def hunt(session: nox.Session) -> None:
    """repromatrix hunt: nox -s hunt -- --torch 2.16.0 --budget 600"""
    repromatrix(session, "hunt")


@nox.session
def quick(session: nox.Session) -> None:
    """The judge, the numerics and the driver's logic, in about a minute.

    It installs one torch release on first use.
    """
    install(session, "test")
    session.run(
        "pytest", "-n", "2", "-m", "not workers and not slow and not slurm", *session.posargs
    )


@nox.session
def tests(session: nox.Session) -> None:
    """All tests. It installs three torch releases on first use."""
    install(session, "test")
    arguments = session.posargs or ["-n", "2"]
    session.run("pytest", *arguments, env={"PYTHONDONTWRITEBYTECODE": None})


@nox.session
def coverage(session: nox.Session) -> None:
    """All tests, with the branch coverage of harness/ in the test processes and in the workers."""
    install(session, "test")
    session.run("pytest", "-n", "2", "--cov", env={"PYTHONDONTWRITEBYTECODE": None})


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code; the layers and strict mypy on the source."""
    install(session, "lint")
    session.install("--no-deps", "torch==2.16.0")  # Only for its annotations.
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-logo", env={"PYTHONPATH": "."})
    session.run("mypy")


@nox.session
def slurm(session: nox.Session) -> None:
    """Test against a real single-node Slurm, started in a network namespace of its own.

    Needs root.
    """
    install(session, "test,slurm")
    session.run(
        "bash", "tools/with_slurm.sh", "pytest", "-m", "slurm", *session.posargs, external=True
    )


@nox.session
def bench(session: nox.Session) -> None:
    """A benchmark of benchmarks/, by name: speed by default."""
    install(session)
    name, *rest = session.posargs or ["speed"]
    session.run("python", "-m", f"benchmarks.{name}", *rest)


@nox.session(venv_backend="none" if INSTALLED else None)
def gpu(session: nox.Session) -> None:
    """Check the CUDA path on this machine's GPU. Where repromatrix is installed beside nox, it
    needs no network.
    """
    if not INSTALLED:
        install(session)
    run_keeping_status(
        session, sys.executable if INSTALLED else "python", "-m", "benchmarks.gpu", *session.posargs
    )


@nox.session
def wheels(session: nox.Session) -> None:
    """Download into .wheels/ what tools/gpu_offline.sh needs on x86-64 Linux: nox -s wheels --
    [PYTHON_VERSION]
    """
    session.install("pip")
    shutil.rmtree(".wheels", ignore_errors=True)
    needed = [*nox.project.load_toml("pyproject.toml")["project"]["dependencies"], "nox"]
    platforms = [
        f"--platform={name}_x86_64" for name in ("manylinux_2_28", "manylinux2014", "manylinux2010")
    ]
    target = [
        f"--python-version={(session.posargs or ['3.12'])[0]}",
        "--only-binary=:all:",
        *platforms,
    ]
    session.run("python", "-m", "pip", "download", "--quiet", "--dest=.wheels", *target, *needed)


@nox.session
def table(session: nox.Session) -> None:
    """Make the table of flags and the JSON Schemas again.

    It installs every supported minor release.
    """
    install(session)
    session.run("python", "tools/make_table.py")
    for kind in ("matrix", "repro"):
        with open(f"schemas/{kind}.schema.json", "w") as file:
            session.run("repromatrix", "schema", kind, stdout=file, stderr=None)


@nox.session
def catalogue(session: nox.Session) -> None:
    """Make the catalogue of known bugs again from repros/, or only the entries of the bundles
    named.
    """
    install(session)
    session.run("python", "tools/make_catalogue.py", *session.posargs)
