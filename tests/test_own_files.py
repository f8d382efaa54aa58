"""A run replaces no other's report, leaves nothing outdated, and reuses no verdict whose inputs
have changed.
"""

import os
import tempfile
from pathlib import Path

import pytest
from helpers import HEADER, NEW, cells, cli, serve, write_bundle

pytestmark = pytest.mark.workers
FAST = "fast = lambda f: torch.compile(f, backend='eager')\n"
EAGER = "settings: {backend: eager}\n"
KERNEL = """
class Model(nn.Module):
    def forward(self, x):
        return x + 1
class ModelNew(nn.Module):
    def forward(self, x):
        return x + OFFSET
OFFSET = int(open(os.path.join(os.path.dirname(__file__), "offset.txt")).read())
get_inputs = lambda: [torch.rand(4)]
get_init_inputs = lambda: []
"""


def script(path, code):
    path.parent.mkdir(exist_ok=True)
    path.write_text(HEADER + FAST + code)
    return path


def only_cell(*arguments, cwd):
    (cell,) = cells(*arguments, "--torch", NEW, cwd=cwd).values()
    return cell


def test_a_script_of_the_same_name_gets_a_report_of_its_own(tmp_path):
    first = script(tmp_path / "expA/train.py", "fast(lambda x: x + compiling())(torch.ones(2))")
    second = script(tmp_path / "expB/train.py", "fast(torch.sin)(torch.ones(2))")
    names = [
        only_cell(path, "--no-script", cwd=tmp_path)["repro"]
        for path in (first, second, first, second)
    ]
    assert names == ["train", "train-expB"] * 2
    assert "diverges" in (tmp_path / "results/train/issue.md").read_text()


def test_a_pass_leaves_no_script_or_variant_of_an_older_failure(tmp_path):
    path = script(
        tmp_path / "bug.py", "fast(lambda x: x + compiling() * (x == 0).all())(torch.ones(2))"
    )
    assert only_cell(path, "--vary", cwd=tmp_path)["verdict"] == "diverges"
    results = tmp_path / "results/bug"
    assert (results / "repro.py").exists() and any((results / "variants").iterdir())
    (results / "notes.txt").write_text("mine")
    script(path, "fast(torch.sin)(torch.ones(2))")
    assert only_cell(path, cwd=tmp_path)["verdict"] == "identical"
    assert not (results / "repro.py").exists() and not list(results.glob("variants/*"))
    assert (results / "notes.txt").read_text() == "mine"


def verdicts_as_it_changes(source, data, cwd):
    """With the file at 1, again so, and then at 2."""
    found = []
    for text in ("1", None, "2"):
        if text:
            data.write_text(text)
        cell = only_cell(source, "--no-script", "--no-vary", cwd=cwd)
        found.append((cell["verdict"], cell["cached"]))
    return found


FOLLOWS_ITS_DATA = [("identical", False), ("identical", True), ("diverges", False)]


def test_a_bundle_is_run_again_when_a_file_that_it_read_has_changed(tmp_path):
    data = tmp_path / "offset.txt"
    code = (
        f"offset = int(open({str(data)!r}).read())\nf = lambda x: "
        "x + (offset if compiling() else 1)"
    )
    assert (
        verdicts_as_it_changes(write_bundle(tmp_path / "bundle", code, EAGER), data, tmp_path)
        == FOLLOWS_ITS_DATA
    )


def test_so_is_a_kernel_file(tmp_path):
    kernel = script(tmp_path / "kernel.py", KERNEL)
    assert verdicts_as_it_changes(kernel, tmp_path / "offset.txt", tmp_path) == FOLLOWS_ITS_DATA


@pytest.mark.parametrize(
    "reading", ["int(open({file!r}).read())", "int(next(os.scandir({folder!r})).stat().st_mtime)"]
)
def test_so_is_a_script_that_reads_shared_memory_or_scans_a_folder(tmp_path, reading):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        data = Path(folder, "offset.txt")
        code = f"offset = {reading.format(file=str(data), folder=folder)}\n"
        path = script(
            tmp_path / "job.py",
            code + "fast(lambda x: x + (offset if compiling() else 1))(torch.ones(2))",
        )
        found = []
        for number in (1, 2):
            data.write_text(str(number))
            os.utime(data, (number, number))
            found.append(only_cell(path, "--no-script", cwd=tmp_path)["verdict"])
    assert found == ["identical", "diverges"]


def test_a_script_reads_the_users_download_caches_and_can_change_neither(tmp_path):
    files = [
        tmp_path / "torch/hub/checkpoints/mine.pth",
        tmp_path / "hf/hub/models--acme--net/blobs/abc",
    ]
    for file in files:
        file.parent.mkdir(parents=True)
        file.write_text("mine")
    code = """
import shutil
weights = torch.hub.get_dir() + "/checkpoints/mine.pth"
model = os.environ["HF_HOME"] + "/hub/models--acme--net"
assert open(weights).read() == open(model + "/blobs/abc").read() == "mine"
torch.save(0, weights)
shutil.rmtree(model)
fast(torch.sin)(torch.ones(2))
"""
    variables = ["--env", f"TORCH_HOME={tmp_path / 'torch'}", "--env", f"HF_HOME={tmp_path / 'hf'}"]
    assert (
        only_cell(script(tmp_path / "job.py", code), *variables, cwd=tmp_path)["verdict"]
        == "identical"
    )
    assert [file.read_text() for file in files] == ["mine", "mine"]


def test_what_a_script_downloads_is_downloaded_once(tmp_path, torch):
    torch.save({"x": torch.ones(2)}, tmp_path / "weights.pth")
    name = f"/{tmp_path.parent.name}-{os.getpid()}.pth"
    with serve({name: (tmp_path / "weights.pth").read_bytes()}) as (address, requests):
        path = script(
            tmp_path / "job.py",
            f"fast(torch.sin)(torch.hub.load_state_dict_from_url('{address}{name}')['x'])",
        )
        for _ in range(2):
            cli(
                "run",
                path,
                "--torch",
                NEW,
                "--force",
                "--env",
                f"TORCH_HOME={tmp_path / 'torch'}",
                cwd=tmp_path,
                status=0,
            )
    assert len(requests) == 1
    assert not (tmp_path / "torch").exists()
