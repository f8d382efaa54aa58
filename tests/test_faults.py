"""What goes wrong in one cell costs that cell, and is never a pass."""

import os
import random
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from helpers import CACHE, COMMAND, NEW, cells, cli, python, wait_for, write_bundle
from repromatrix.driver.running.caches import is_whole_library

pytestmark = pytest.mark.workers
EAGER = "settings: {backend: eager}\n"
ACT = """
import ctypes, signal, subprocess
@torch.compiler.disable
def act():
    {}
def f(x):
    if {}:
        act()
    return x + 1
"""
# name: (action, whether in the compiled run, verdict, part of the reason)
FAULTS = {
    "interrupted": (
        "os.kill(os.getpid(), signal.SIGINT); time.sleep(9)",
        True,
        "error",
        "from outside",
    ),
    "segfault": ("ctypes.string_at(0)", True, "crashes", "SIGSEGV"),
    "segfault_in_eager": ("ctypes.string_at(0)", False, "broken", "in eager"),
    "hang": ("time.sleep(999)", True, "timeout", "compiled run"),
    "memory": ("hoard = [torch.ones(1 << 26) for _ in range(40)]", True, "error", "more memory"),
    "killed": ("os.kill(os.getpid(), signal.SIGKILL)", True, "error", "from outside"),
    "allocation": ("torch.ones(1 << 50)", True, "error", "out of memory"),
    "flood": (
        "for _ in range(300): os.write(1, b'x' * (1 << 20))",
        True,
        "identical",
        "bitwise equal",
    ),
    "stdin": ("input()", False, "broken", "EOFError"),
    "exit": ("os._exit(0)", True, "crashes", "status 0"),
    "exit_in_eager": ("sys.exit(0)", False, "broken", "SystemExit"),
    "children": (
        "subprocess.Popen(['sleep', '98765'], start_new_session=True); subprocess.Popen(['sleep', "
        "'98765'])",
        True,
        "identical",
        "bitwise equal",
    ),
    "disk": ("with open('/dev/full', 'w') as file: file.write('x')", True, "error", "disk is full"),
    "secrets": (
        "assert not {'GITHUB_TOKEN', 'TORCHDYNAMO_DISABLE'} & set(os.environ)",
        False,
        "identical",
        "bitwise equal",
    ),
}


def act(action, compiled):
    return ACT.format(action, "compiling()" if compiled else "True")


def survivors(mark):
    """Processes that descend from the run with this mark. Workers inherit TZ."""
    found = []
    for process in psutil.process_iter():
        try:
            found += [process] * (
                process.environ().get("TZ") == mark and process.status() != psutil.STATUS_ZOMBIE
            )
        except psutil.Error:
            continue
    return found


def handles_signals(pid):
    """Until then SIGINT is as the test run inherited it, and a shell's background job ignores it."""
    caught = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(caught, 16) >> (signal.SIGTERM - 1) & 1


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    for name, (action, compiled, verdict, _) in FAULTS.items():
        write_bundle(
            folder / "repros" / name,
            act(action, compiled),
            f"{EAGER}expected: {{verdict: {verdict}}}",
        )
    variables = {"GITHUB_TOKEN": "secret", "TORCHDYNAMO_DISABLE": "1", "TZ": str(folder)}
    return folder, cells(
        "--torch",
        NEW,
        "--timeout",
        12,
        "--memory",
        "1.5G",
        "--no-script",
        cwd=folder,
        env=variables,
        status=3,
        process=True,
    )


@pytest.mark.parametrize("name", FAULTS)
def test_fault(faulty, name):
    cell = faulty[1][name]
    assert cell["verdict"] == FAULTS[name][2], cell["reason"]
    assert FAULTS[name][3] in cell["reason"]


def test_nothing_is_left_running_and_passing_failures_are_not_reused(faulty):
    folder, _ = faulty
    assert not survivors(str(folder))
    again = cells(
        "hang", "killed", "segfault", "--torch", NEW, "--timeout", 1, "--no-script", cwd=folder
    )
    assert [again[name]["cached"] for name in ("hang", "killed", "segfault")] == [
        False,
        False,
        True,
    ]


def test_a_parent_that_dies_costs_only_the_cell_that_killed_it(tmp_path):
    write_bundle(
        tmp_path / "repros/a_killer",
        act("os.kill(os.getppid(), signal.SIGKILL); time.sleep(99)", True),
        EAGER,
    )
    write_bundle(tmp_path / "repros/bystander", act("time.sleep(1)", False), EAGER)
    found = cells("--torch", NEW, cwd=tmp_path, env={"TZ": str(tmp_path)}, status=3, process=True)
    assert [cell["verdict"] for cell in found.values()] == ["error", "identical"]
    wait_for(lambda: not survivors(str(tmp_path)), 10)


def test_a_failing_compiler_is_an_error_not_a_crash(tmp_path):
    write_bundle(tmp_path / "repros/fine", "f = torch.sin")
    compiler = tmp_path / "g++"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *.cpp*|*.h*) echo "internal compiler error" >&2; exit 1;; esac\n'
        'exec g++ "$@"\n'
    )
    compiler.chmod(0o755)
    variables = {"CXX": str(compiler), "REPROMATRIX_CACHE": str(tmp_path / "cache")}
    (tmp_path / "repros/script.py").write_text(
        "import torch\ntorch.compile(torch.sin)(torch.ones(64))"
    )
    found = cells("--python", python(), cwd=tmp_path, env=variables, status=3, process=True)
    for cell in (found["fine"], found["script"]):
        assert cell["verdict"] == "error", cell["reason"]
        assert "C++ compiler" in cell["reason"]
    assert found["script"]["evidence"]["script"]["verdict"] == "error"
    assert "Describe the bug" not in (tmp_path / "results/script/issue.md").read_text()


@pytest.mark.parametrize("victim", ["g++", "cc1plus", "collect2"])
def test_a_compiler_that_is_killed_is_an_error_not_a_crash(tmp_path, victim):
    """The bundle puts itself between torch and g++, and between g++ and its programs, for its own
    kernel only.
    """
    (wrapper := tmp_path / "wrapper").write_text(
        f'#!/bin/sh\ncase "$1" in *{victim}) kill $$;; esac\nexec "$@"\n'
    )
    wrapper.chmod(0o755)
    code = f"""
import subprocess
start, killed = subprocess.Popen.__init__, []
def once(self, command, *args, **kwargs):
    if not killed and any(str(word).endswith(".so") for word in command):
        killed.append(command := [{str(wrapper)!r}, *command, "-wrapper", {str(wrapper)!r}])
    start(self, command, *args, **kwargs)
if not hasattr(subprocess, "is_wrapped"):
    subprocess.Popen.__init__, subprocess.is_wrapped = once, True
f = lambda x: x * {random.Random(str(tmp_path)).randrange(10**6, 10**7)}
"""
    write_bundle(tmp_path / "repros/fine", code)
    cell = cells("--torch", NEW, cwd=tmp_path, status=3)["fine"]
    assert (cell["verdict"], "stopped from outside" in cell["reason"]) == ("error", True), cell[
        "reason"
    ]


def test_a_damaged_kernel_in_the_cache_is_not_a_compiler_crash(tmp_path):
    constant = random.Random(str(tmp_path)).randrange(10**6, 10**7)
    write_bundle(tmp_path / "repros/fine", f"f = lambda x: x * {constant}")
    cells("--torch", NEW, cwd=tmp_path, status=0)
    sources = [
        path
        for path in CACHE.glob("compile/*/kernels/*/*.cpp")
        if str(constant) in path.read_text()
    ]
    library = next(
        library
        for source in sources
        for library in source.parent.glob(f"{source.name.split('.')[0]}*.so")
    )
    assert is_whole_library(library)
    library.write_bytes(b"")
    assert (
        cells("--torch", NEW, "--force", cwd=tmp_path, status=0)["fine"]["verdict"] == "identical"
    )


def test_a_full_disk_is_said_plainly_and_spoils_no_result(tmp_path):
    write_bundle(tmp_path / "repros/fine", "f = torch.sin", EAGER)
    (tmp_path / "results").mkdir()
    mount = [
        "unshare",
        "--mount",
        "--map-root-user",
        "sh",
        "-c",
        'mount -t tmpfs -o size=4k none results && "$@"',
        "sh",
    ]
    if subprocess.run([*mount, "true"], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("cannot mount a small file system here")
    done = subprocess.run(
        [*mount, *COMMAND, "run", "--torch", NEW], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 3
    assert re.search(
        rf"cannot write to {re.escape(str(tmp_path))}/results\S*, because its disk is full",
        done.stderr,
    )


def test_two_runs_at_once_share_results(tmp_path):
    for number in range(4):
        write_bundle(tmp_path / f"repros/r{number}", f"f = lambda x: x + {number}", EAGER)
    runs = [subprocess.Popen([*COMMAND, "run", "--torch", NEW], cwd=tmp_path) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert all(cell["cached"] for cell in cells("--torch", NEW, cwd=tmp_path).values())


def test_after_a_kill_at_any_of_20_moments_nothing_lives_on_and_nothing_is_done_twice(tmp_path):
    draw, mark, names = random.Random(0), str(tmp_path), [f"r{number:02}" for number in range(40)]
    for name in names:
        write_bundle(
            tmp_path / "repros" / name,
            act(f"open({str(tmp_path / name)!r}, 'a').write('x'); time.sleep(0.05)", True),
            EAGER,
        )
    python()

    def finished():
        return {path.parts[-3] for path in tmp_path.glob("results/*/cells/*.json")}

    kept, options = {}, ["--torch", NEW, "--allow-write", tmp_path]
    for point in range(20):
        before = finished()
        command = [*COMMAND, "run", *options]
        run = subprocess.Popen(
            command, cwd=tmp_path, env={**os.environ, "TZ": mark}, stderr=subprocess.DEVNULL
        )
        if point % 5 == 0:  # Among the cells; the other points fall in planning and start-up.
            wait_for(lambda before=before: finished() > before)
        time.sleep(draw.uniform(0, 0.4 if point % 5 == 0 else 1.5))
        if (number := draw.choice([signal.SIGKILL, signal.SIGINT])) == signal.SIGINT:
            wait_for(lambda run=run: handles_signals(run.pid))
        run.send_signal(number)
        assert run.wait() in (-number, 130)
        wait_for(lambda: not survivors(mark), 10)
        assert finished() >= before
        kept = {**{name: (tmp_path / name).read_text() for name in finished()}, **kept}
    found = cells(*options, cwd=tmp_path, status=0)
    assert 4 <= len(kept) < len(names)
    assert {name for name, cell in found.items() if cell["cached"]} == kept.keys()
    assert all((tmp_path / name).read_text() == runs for name, runs in kept.items())
    assert {cell["verdict"] for cell in found.values()} == {"identical"}


def test_the_sandbox_refuses_rather_than_running_unprotected(tmp_path):
    write_bundle(tmp_path / "repros/x", "f = torch.sin")
    assert (
        "needs bubblewrap"
        in cli("run", "--sandbox", cwd=tmp_path, env={"PATH": str(tmp_path)}, status=2).stderr
    )


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_the_sandbox_hides_the_network_and_the_users_files(tmp_path):
    from helpers import HEADER, serve

    (tmp_path / "home").mkdir()
    (tmp_path / "home/secret").write_text("mine")
    with serve({}) as (address, requests):
        checks = f"""
import socket
def f(x):
    return x.sin()
port = {address.rpartition(":")[2]}
reached = [os.path.exists({str(tmp_path / "home/secret")!r}), socket.socket().connect_ex(("127.0.0.1", port)) == 0]
if any(reached):
    raise RuntimeError(reached)
"""
        write_bundle(tmp_path / "repros/bundle", checks)
        (tmp_path / "script.py").write_text(
            f"{HEADER}{checks}torch.compile(f, backend='eager')(torch.ones(3))"
        )
        variables = {"HOME": str(tmp_path / "home"), "REPROMATRIX_CACHE": str(CACHE)}
        found = cells(
            "bundle",
            "script.py",
            "--torch",
            NEW,
            "--sandbox",
            cwd=tmp_path,
            env=variables,
            status=0,
        )
        assert {cell["verdict"] for cell in found.values()} <= {"identical", "rounding"}
        assert not requests
        outside = cells(
            "bundle", "--torch", NEW, "--force", "--flags", "eager", cwd=tmp_path, env=variables
        )
        assert "[True, True]" in outside["bundle"]["reason"]
