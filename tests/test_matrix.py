"""The whole path, with real compiles on two real releases."""

import json
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import (
    NEW,
    OLD,
    ROOT,
    SAMPLE,
    cells,
    cli,
    cli_json,
    plain_python,
    python,
    verdicts_of,
    with_torch,
    write_bundle,
)

pytestmark = pytest.mark.workers
EAGER = "settings: {backend: eager}\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ünï cöde")
    for name in ("norm_size1_shape", "intmin_sigfpe"):
        shutil.copytree(ROOT / "repros" / name, folder / "repros" / name)
    shutil.copytree(SAMPLE, folder / "repros" / "sample")
    (folder / "matrix.yaml").write_text(
        f"torch: [{OLD}, {NEW}]\ndevices: cpu\ndtypes: fp32\nflags: [default, no-epilogue-fusion]"
    )
    (folder / "first.json").write_text(
        cli("run", "--json", "--junit", "junit.xml", cwd=folder, status=0).stdout
    )
    return folder


def test_real_bugs_turn_clean_in_a_later_release(folder):
    found = {cell["id"]: cell for cell in json.loads((folder / "first.json").read_text())["cells"]}
    assert found[f"norm_size1_shape/{OLD}/cpu/float32/default"]["verdict"] == "diverges"
    assert found[f"intmin_sigfpe/{OLD}/cpu/native/default"]["verdict"] == "crashes"
    assert {cell["verdict"] for cell in found.values() if cell["torch"] == NEW} <= {
        "identical",
        "rounding",
    }
    assert found[f"sample/{NEW}/cpu/float32/no-epilogue-fusion"]["changed_code"] is False


def test_the_issue_has_the_conclusion_a_verified_script_and_the_versions(folder):
    issue = (folder / "results/intmin_sigfpe/issue.md").read_text()
    assert f"The compiled program crashes on torch {OLD}. It passes on {NEW}." in issue
    assert f"the script fails on torch {OLD}, and passes on {NEW}" in issue
    assert "Floating point exception" in issue
    assert f"PyTorch version: {OLD}" in issue
    assert "torch.load" not in issue


def test_a_second_run_repeats_nothing_and_an_edit_only_its_own_cells(folder):
    assert all(cell["cached"] for cell in cli_json("run", cwd=folder)["cells"])
    with (folder / "repros/sample/model.py").open("a") as file:
        file.write("# edited\n")
    next((folder / "results/norm_size1_shape/cells").glob(f"{NEW}*")).write_text(
        '{"format": 1, "verd'
    )
    rerun = {
        (cell["repro"], cell["torch"])
        for cell in cli_json("run", "--torch", NEW, cwd=folder)["cells"]
        if not cell["cached"]
    }
    assert rerun == {("sample", NEW), ("norm_size1_shape", NEW)}


def test_torchs_bisector_can_choose_the_backend_of_an_exported_script(folder):
    script = folder / "results/norm_size1_shape/repro.py"
    done = plain_python(script, cwd=folder, release=OLD, TORCH_BISECT_BACKEND="eager")
    assert done.returncode == 0, done.stderr
    assert len(script.read_text().splitlines()) <= 15


def test_a_packed_zip_is_complete_private_and_runs_again(folder):
    cli("pack", "norm_size1_shape", "-o", "packed.zip", cwd=folder, status=0)
    with zipfile.ZipFile(folder / "packed.zip") as archive:
        assert {
            "repro.py",
            "torch_trace.log",
            "output_code.py",
            "results/norm_size1_shape/issue.md",
        } <= {*archive.namelist()}
        assert not [
            name
            for name in archive.namelist()
            if str(folder.home()).encode() + b"/" in archive.read(name)
        ]
    again = cells("packed.zip", "--torch", OLD, "--results", "again", cwd=folder, status=0)
    assert again["norm_size1_shape"]["verdict"] == "diverges"


def test_diff_compares_two_releases(folder):
    changes = cli_json("diff", NEW, OLD, "norm_size1_shape", cwd=folder, status=1)["changes"]
    assert [(change["change"], change["eager"]) for change in changes] == [("regressed", "same")]


def test_shards_merge_to_the_same_verdicts(folder):
    for number in (1, 2):
        cli(
            "run",
            "norm_size1_shape",
            "--shard",
            f"{number}/2",
            "--results",
            f"shard{number}",
            "--no-script",
            cwd=folder,
            status=0,
        )
    cli("merge", "shard1", "shard2", "--results", "merged", cwd=folder, status=0)
    conclusions = {
        re.search("Since when.*", (folder / name / "norm_size1_shape/issue.md").read_text())[0]
        for name in ("merged", "results")
    }
    assert len(conclusions) == 1


def test_a_new_failure_is_confirmed_on_stock_torch_and_is_flaky_if_it_does_not_repeat(tmp_path):
    """The bundle fails only where something of ours has been put into torch, so it must turn out
    flaky.
    """
    code = """
    from torch._inductor import codecache, cpu_vec_isa, graph
    owners = (codecache, codecache.FxGraphCache, cpu_vec_isa, cpu_vec_isa.VecISA, graph.GraphLowering)
    found = [getattr(owner, name, None) for owner in owners for name in list(vars(owner))]
    PATCHED = any("repromatrix" in str(getattr(value, "__module__", "")) for value in found)
    del owners, found
    f = lambda x: x + (compiling() and PATCHED)
    """
    write_bundle(tmp_path / "repros/flaky", code, EAGER)
    write_bundle(tmp_path / "repros/steady", "f = lambda x: x + compiling()", EAGER)
    found = cells("--python", python(), "--no-script", "--git-bisect", cwd=tmp_path, status=1)
    assert (found["steady"]["confirmed"], found["flaky"]["confirmed"]) == (True, False)
    assert found["flaky"]["reason"].startswith("The failure is flaky: it showed in 1 of 5 runs")


def test_trials_give_a_rate_without_recompiling_and_a_tolerance_adds_a_column(tmp_path):
    write_bundle(tmp_path / "repros/rare", "f = lambda x: x + (compiling() * (x[0, 0] > 0))", EAGER)
    cell = cells("--torch", NEW, "--trials", 20, "--atol", "1e-5", cwd=tmp_path, status=1)["rare"]
    trials = cell["variants"]["trials"]
    assert (trials["run"], trials["new_graphs"]) == (20, 0)
    assert 3 < trials["diverging"] == trials["outside_tolerance"] < 17
    assert "atol 1e-5" in (tmp_path / "results/rare/issue.md").read_text()
    assert (cell["verdict"], cell["confirmed"]) == ("diverges", True)
    assert cell["reason"].startswith(
        "The given input passes. Of 20 inputs drawn like the given one, "
    )
    (variant,) = (tmp_path / "results/rare/variants").iterdir()
    assert [*verdicts_of(tmp_path, variant).values()] == ["diverges"]


def test_an_inconclusive_trial_is_counted_and_is_no_pass(tmp_path):
    code = """
    def f(x):
        y = (x / 3 if compiling() else x * (1 / 3)).sigmoid()
        for _ in range(100):
            y = 3.99 * y * (1 - y)
        return torch.where(x[0, 0] > 0, y, x)
    """
    write_bundle(tmp_path / "repros/chaos", code, EAGER)
    assert cells("--torch", NEW, cwd=tmp_path, status=0)["chaos"]["verdict"] == "identical"
    cell = cells("--torch", NEW, "--trials", 6, cwd=tmp_path, status=3)["chaos"]
    assert (cell["verdict"], 0 < cell["variants"]["trials"]["inconclusive"] < 6) == (
        "inconclusive",
        True,
    )
    assert re.match(
        r"Of 6 inputs drawn like the given one, \d could not be decided", cell["reason"]
    )


def test_tensor_files_as_people_save_them(tmp_path):
    names = ("plain", "prefixed", "nested", "on_cuda", "legacy", "pickled", "unfit")
    for name in names:
        shutil.copytree(SAMPLE, tmp_path / "repros" / name)
    code = """
    import zipfile
    state = torch.load("repros/plain/sd.pt")
    torch.save({f"module._orig_mod.{key}": value for key, value in state.items()}, "repros/prefixed/sd.pt")
    torch.save({"epoch": 3, "state_dict": state}, "repros/nested/sd.pt")
    torch.save(state, "repros/legacy/sd.pt", _use_new_zipfile_serialization=False)
    torch.save(nn.Linear(32, 8), "repros/pickled/sd.pt")
    torch.save({"0.weight": state["0.weight"]}, "repros/unfit/sd.pt")
    torch.serialization.register_package(0, lambda storage: "cuda:0", lambda storage, location: None)
    torch.save(state, "repros/on_cuda/sd.pt")
    """
    with_torch(code, tmp_path)
    found = cells("--torch", NEW, "--flags", "eager", cwd=tmp_path, status=3)
    assert len({found[name]["evidence"]["eager_answer"]["digest"] for name in names[:4]}) == 1
    assert "not in torch's zip format" in found["legacy"]["reason"]
    assert "needs full unpickling" in found["pickled"]["reason"]
    assert "lacks 0.bias" in found["unfit"]["reason"]


def test_every_release_gets_the_same_seeded_weights(tmp_path):
    code = (
        "def build():\n    weight = torch.randn(32) + float(torch.__version__[2:4])\n"
        "    return lambda x: x * weight"
    )
    write_bundle(tmp_path / "repros/seeded", f"# {tmp_path}\n{code}", EAGER)
    found = cells("--torch", OLD, "--torch", NEW, by="torch", cwd=tmp_path, status=0)
    assert (
        found[OLD]["evidence"]["eager_answer"]["digest"]
        == found[NEW]["evidence"]["eager_answer"]["digest"]
    )


def test_the_installed_wheel_works_in_an_empty_folder(tmp_path):
    for name in ("harness", "templates"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run(
        [*uv, "build", "--wheel", "source", "--out-dir", "dist"], cwd=tmp_path, check=True
    )
    subprocess.run([*uv, "venv", "--python", sys.executable, "venv"], cwd=tmp_path, check=True)
    subprocess.run(
        [*uv, "pip", "install", "--python", "venv", next(tmp_path.glob("dist/*.whl"))],
        cwd=tmp_path,
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        sources = {
            f"repromatrix/{path.relative_to(ROOT / 'harness')}"
            for path in (ROOT / "harness").rglob("*.py")
        }
        assert sources <= set(wheel.namelist())
    shutil.copytree(SAMPLE, tmp_path / "empty" / "mine")
    subprocess.run(
        [tmp_path / "venv/bin/repromatrix", "run", "mine", "--torch", NEW],
        cwd=tmp_path / "empty",
        check=True,
    )
    assert "agree bit for bit" in (tmp_path / "empty/results/mine/issue.md").read_text()
