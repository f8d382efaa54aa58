"""A script starts from the user's files, sees its own writes, and changes nothing."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from helpers import COMMAND, HEADER, NEW, OLD, cells, cli, with_torch

NOBODY = 65534
# As in a container: the limit holds only in this new user namespace, where no mount namespace can
# then be made.
WITHOUT_MOUNTS = [
    "unshare",
    "-r",
    "sh",
    "-c",
    'echo 0 > /proc/sys/user/max_mnt_namespaces && exec "$@"',
    "sh",
]
ENTER = """
import ctypes, errno, os, shutil, subprocess, sys
from pathlib import Path
from repromatrix.engine import file_view
from repromatrix.core.protocol import Context, FileAccess
from repromatrix.engine.file_view import linux, writes
top, way = Path(sys.argv[1]), sys.argv[2]
if way == "beside a mount":
    linux.enter_mount_namespace()
    linux.bind(top / "outside", top / "project/mounted")
if way != "as it is" and way != "without mounts" and os.geteuid() == 0:
    os.setgroups([4242])
    os.setgid(65534)
    os.setuid(65534)
    linux.call("prctl", 4, 1, 0, 0, 0)  # As after an exec, it may write to its own files in /proc.
os.chdir(top / "job")
access = FileAccess([str(top / "allowed")], [], str(top / "project"), hidden=[str(top / "project/results")])
context = Context(str(top / "job"), files=access)
file_view.enter(context)
writes.assist(context)
os.chdir(Path(file_view.path_in_view(context, str(top / "project/train.py"))).parent)
"""
WORK = """
assert Path("log.txt").read_text() == "old" and Path("../outside/data.txt").read_text() == "data"
with open("log.txt", "a") as log:
    log.write(" new")
with open("large.bin", "ab") as large:
    large.write(b"!")
os.remove("runs/checkpoints/1.pt")
os.rename("runs/checkpoints", "runs/older")
os.makedirs("out")
os.makedirs("results/cells")
subprocess.run("echo child > out/child.txt && rm train.py", shell=True, check=True)
assert Path("log.txt").read_text() == "old new" and os.path.getsize("large.bin") == (2 << 20) + 1
assert os.listdir("runs/older") == ["2.pt"] and Path("out/child.txt").read_text() == "child\\n"
(top / "allowed/kept.txt").write_text("kept")
by_absolute_path = subprocess.run(f"echo changed > {top}/outside/data.txt", shell=True, capture_output=True)
print(by_absolute_path.returncode == 0, (top / "outside/data.txt").read_text().strip())
"""
TRAIN = """
import glob, subprocess
model, first = nn.Linear(8, 1), 0
if os.path.exists("checkpoints/last.pt"):
    first = torch.load("checkpoints/last.pt")["step"] + 1
assert first == 1 and open("log.txt").read() == "step 0\\n"
os.makedirs("out")
os.makedirs("results")
compiled = torch.compile(model, backend="eager")
loader = torch.utils.data.DataLoader(torch.randn(8, 8), batch_size=4, num_workers=1)
for step, batch in enumerate(loader, first):
    compiled(batch).sum().backward()
    for name in ("best.pt", "checkpoints/last.pt", f"checkpoints/step{step}.pt"):
        torch.save({"step": step}, name)
    for old in sorted(glob.glob("checkpoints/step*.pt"))[:-1]:
        os.remove(old)
    with open("log.txt", "a") as log:
        print("step", step, file=log)
subprocess.run("echo done >> log.txt", shell=True, check=True)
assert torch.load("best.pt") == {"step": 2} and open("log.txt").read().count("\\n") == 4
"""


def contents(folder, *left_out):
    paths = (
        path
        for path in folder.rglob("*")
        if not set(left_out) & set(path.relative_to(folder).parts)
    )
    return {path: path.read_bytes() if path.is_file() else None for path in paths}


def needs_namespaces():
    if subprocess.run([*WITHOUT_MOUNTS, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no user namespaces")


@pytest.fixture
def top():
    """Not pytest's own folder, which no other user may enter."""
    with tempfile.TemporaryDirectory(prefix="a, b: ") as name:
        top = Path(name)
        for folder in (
            "job",
            "allowed",
            "outside",
            "project/runs/checkpoints",
            "project/mounted",
            "project/results/cells",
        ):
            (top / folder).mkdir(parents=True)
        files = {
            "log.txt": "old",
            "train.py": "",
            "large.bin": "x" * (2 << 20),
            "../outside/data.txt": "data",
        }
        for file, text in {
            **files,
            "runs/checkpoints/1.pt": "1",
            "runs/checkpoints/2.pt": "2",
        }.items():
            (top / "project" / file).write_text(text)
        yield top


@pytest.mark.parametrize(
    "way", ["as it is", "without root", "of another group", "beside a mount", "without mounts"]
)
def test_a_job_sees_its_own_writes_and_changes_only_what_is_allowed(top, way):
    needs_namespaces()
    if way in ("of another group", "beside a mount") and os.geteuid() != 0:
        pytest.skip("setting this up needs root")
    if way not in ("as it is", "without mounts") and os.geteuid() == 0:
        for path in (top, *top.rglob("*")):
            is_shared = (
                way == "of another group" and "project" in path.parts and path.name != "large.bin"
            )
            os.chown(path, NOBODY, 4242 if is_shared else NOBODY)
    before = contents(top, "job", "allowed")
    prefix = WITHOUT_MOUNTS if way == "without mounts" else []
    work = WORK.replace("{top}", "'{top}'")
    done = subprocess.run(
        [*prefix, sys.executable, "-c", ENTER + work, top, way], capture_output=True, text=True
    )
    assert done.stdout == ("False data\n" if way == "without mounts" else "True changed\n"), (
        done.stderr
    )
    assert contents(top, "job", "allowed") == before
    assert (top / "allowed/kept.txt").read_text() == "kept"


@pytest.mark.parametrize("prefix", [[], WITHOUT_MOUNTS], ids=["overlay", "copy"])
def test_data_beside_a_script_is_not_copied(top, prefix):
    needs_namespaces()
    (top / "project/images").mkdir()
    for number in range(3000):
        (top / f"project/images/{number}.png").write_bytes(b"x" * 1000)
    with (top / "project/tokens.bin").open("wb") as tokens:
        tokens.truncate(50 << 30)
    code = ENTER + "print(len(os.listdir('images')), os.path.getsize('tokens.bin') >> 30)"
    done = subprocess.run(
        [*prefix, sys.executable, "-c", code, top, "as it is"], capture_output=True, text=True
    )
    assert done.stdout == "3000 50\n", done.stderr
    copied = [Path(folder, name) for folder, _, names in os.walk(top / "job") for name in names]
    assert sum(path.lstat().st_size for path in copied if not path.is_symlink()) < 1000


def test_where_nothing_can_protect_the_files_a_script_is_not_run(tmp_path, monkeypatch):
    from repromatrix.core.failures import UnprotectedFiles
    from repromatrix.core.protocol import Context, FileAccess
    from repromatrix.engine import file_view

    monkeypatch.setattr(file_view, "overlays_work", lambda: False)
    monkeypatch.setattr(file_view, "landlock_works", lambda: False)
    with pytest.raises(UnprotectedFiles, match=r"was not run.*--allow-write /"):
        file_view.enter(Context(str(tmp_path), files=FileAccess(project=str(tmp_path))))


@pytest.fixture
def training(tmp_path, torch):
    project = tmp_path / "project"
    (project / "checkpoints").mkdir(parents=True)
    for name in ("checkpoints/last.pt", "checkpoints/step0.pt"):
        torch.save({"step": 0}, project / name)
    torch.save(torch.zeros(1 << 20), project / "best.pt")
    (project / "log.txt").write_text("step 0\n")
    (project / "train.py").write_text(HEADER + TRAIN)
    return project


def assert_ran_to_its_end(cell):
    script = cell["evidence"]["script"]
    assert (cell["verdict"], script["ending"]["status"], script["judged"]) == ("identical", 0, 2), (
        cell["reason"]
    )


@pytest.mark.workers
def test_a_training_project_is_left_byte_for_byte_as_it_was(tmp_path, training):
    (tmp_path / "elsewhere.txt").write_text("mine")
    with (training / "train.py").open("a") as script:
        script.write(f"torch.save(0, {str(tmp_path / 'elsewhere.txt')!r})")
    before = contents(tmp_path)
    found = cells("train.py", "--torch", OLD, "--torch", NEW, cwd=training, by="torch", status=0)
    assert contents(tmp_path, "results") == before
    for release in (OLD, NEW):
        assert_ran_to_its_end(found[release])


@pytest.mark.workers
def test_without_mounts_it_runs_in_a_copy_and_a_refused_write_is_not_blamed_on_it(
    tmp_path, training
):
    needs_namespaces()
    code = (
        "torch.compile(torch.sin, backend='eager')(torch.ones(2))\n"
        f"open({str(tmp_path / 'new.txt')!r}, 'w')"
    )
    (training / "outside.py").write_text(HEADER + code)
    before = contents(tmp_path)
    command = [*WITHOUT_MOUNTS, *COMMAND, "run", "train.py", "outside.py", "--torch", NEW, "--json"]
    done = subprocess.run(command, cwd=training, capture_output=True, text=True)
    found = {cell["repro"]: cell for cell in json.loads(done.stdout)["cells"]}
    assert contents(tmp_path, "results") == before
    assert_ran_to_its_end(found["train"])
    assert found["outside"]["verdict"] == "error"
    assert "--allow-write" in found["outside"]["reason"]


@pytest.mark.workers
def test_writes_reach_only_what_is_allowed(tmp_path):
    code = """
    for path in ("out/kept.txt", "lost.txt", os.environ["HF_HOME"] + "/hub/model", os.environ["HF_HOME"] + "/token"):
        open(path, "w").write("written")
    torch.compile(torch.sin, backend="eager")(torch.ones(2))
    """
    (tmp_path / "case.py").write_text(HEADER + textwrap.dedent(code))
    options = [
        "run",
        "case.py",
        "--torch",
        NEW,
        "--allow-write",
        "out",
        "--env",
        f"HF_HOME={tmp_path / 'hf'}",
    ]
    assert '"out" does not exist' in cli(*options, cwd=tmp_path, status=2).stderr
    (tmp_path / "out").mkdir()
    cli(*options, cwd=tmp_path, status=0)
    written = [path for path, data in contents(tmp_path).items() if data == b"written"]
    assert sorted(written) == [tmp_path / "out/kept.txt"]


@pytest.mark.workers
@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_in_the_sandbox_each_execution_starts_afresh_too(tmp_path):
    code = "os.makedirs('out')\ntorch.compile(torch.sin, backend='eager')(torch.ones(2))"
    (tmp_path / "case.py").write_text(HEADER + code)
    found = cells("case.py", "--torch", NEW, "--sandbox", cwd=tmp_path, status=0)["case"]
    assert found["evidence"]["script"]["ending"]["status"] == 0


def test_a_folder_that_is_deleted_while_the_view_is_built_is_left_out(top):
    needs_namespaces()
    if os.geteuid() != 0:
        pytest.skip("setting this up needs root")
    (top / "project/vanishing").mkdir()
    for path in (top, *top.rglob("*")):
        os.chown(path, NOBODY, NOBODY)
    deleting = """
bind = linux.bind
def bind_too_late(source, target, **options):
    if target.name == "vanishing":
        os.rmdir(top / "project/vanishing")
    bind(source, target, **options)
linux.bind = bind_too_late
"""
    code = (
        ENTER.replace("file_view.enter(", f"{deleting}file_view.enter(")
        + "print(os.getcwd() == str(top / 'project'))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, top, "beside a mount"], capture_output=True, text=True
    )
    assert done.stdout == "True\n", done.stderr


def run_in_view(top, preparation, work):
    code = (
        ENTER.replace("file_view.enter(", f"{textwrap.dedent(preparation)}\nfile_view.enter(")
        + work
    )
    return subprocess.run(
        [sys.executable, "-c", code, top, "as it is"], capture_output=True, text=True
    )


def test_the_view_needs_no_mount_setattr(top):
    needs_namespaces()
    before = contents(top, "job", "allowed")
    done = run_in_view(top, "linux.SYS_MOUNT_SETATTR = 9999", WORK.replace("{top}", "'{top}'"))
    assert (done.stdout, contents(top, "job", "allowed")) == ("True changed\n", before), done.stderr


def test_what_is_mounted_later_in_an_automounts_folder_can_be_read_and_not_written(top):
    if os.geteuid() != 0:
        pytest.skip("setting this up needs root")
    needs_namespaces()
    (top / "home/later").mkdir(parents=True)
    preparation = """
    linux.enter_mount_namespace()
    linux.call("mount", b"none", bytes(top / "home"), b"tmpfs", 0, None)
    linux.call("mount", None, bytes(top / "home"), None, 1 << 20, None)  # Shared, as an automount is.
    (top / "home/later").mkdir()
    real_mounts = linux.mounts
    linux.mounts = lambda: ((place, writable, place == top / "home") for place, writable, _ in real_mounts())
    mounting = ["sh", "-c", 'read _ && mount --bind "$0/outside" "$0/home/later"', top]
    daemon = subprocess.Popen(mounting, stdin=subprocess.PIPE)
    """
    work = (
        "daemon.communicate(b'\\n')\ndata = top / 'home/later/data.txt'\nprint(data.read_text())\n"
        "data.write_text('x')"
    )
    done = run_in_view(top, preparation, work)
    assert (done.stdout, "PermissionError" in done.stderr) == ("data\n", True), done.stderr


def test_landlocks_first_version_is_not_used(monkeypatch):
    from repromatrix.engine import file_view

    monkeypatch.setattr(file_view.linux, "landlock_version", lambda: 1)
    assert not file_view.landlock_works()


@pytest.mark.workers
def test_where_the_kernel_protects_nothing_a_bundle_cannot_write_from_python(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "mine.txt").write_text("mine")
    code = """
    from harness.engine import file_view
    from harness.core.protocol import Context, FileAccess
    file_view.overlays_work = file_view.landlock_works = lambda: False
    file_view.enter(Context(os.path.abspath("job"), files=FileAccess()))
    open("job/own.txt", "w").close()
    for change in (lambda: open("mine.txt", "w"), lambda: os.remove("mine.txt"), lambda: torch.save(0, "mine.txt")):
        try:
            change()
        except OSError:
            print("refused")
    """
    assert with_torch(code, tmp_path) == "refused\n" * 3
    assert (tmp_path / "mine.txt").read_text() == "mine"
