"""Against the real cluster that tools/with_slurm.sh starts."""

import json
import shutil
import signal
import subprocess

import pytest
from helpers import COMMAND, NEW, OLD, ROOT, SAMPLE, cells, cli, wait_for, write_bundle
from repromatrix.driver.reports.write import load_results
from repromatrix.driver.results.store import Store

pytestmark = pytest.mark.slurm


def queue(*options):
    return subprocess.check_output(
        ["squeue", "--noheader", "--array", "--format=%i", *options], text=True
    ).split()


def verdicts(folder):
    return {
        record.id: record.verdict
        for _, records in load_results(Store(folder))
        for record in records
    }


def slow_bundles(folder):
    for number in range(8):
        code = (
            f"open({str(folder / f'ran{number}')!r}, 'a').write('x')\ntime.sleep(0.5)\n"
            "f = torch.sin"
        )
        write_bundle(folder / f"repros/r{number}", code, "settings: {backend: eager}")


def test_local_sharded_and_slurm_runs_agree(tmp_path):
    for source in (SAMPLE, ROOT / "repros/norm_size1_shape", ROOT / "repros/intmin_sigfpe"):
        shutil.copytree(source, tmp_path / "repros" / source.name)
    (tmp_path / "matrix.yaml").write_text(
        f"torch: [{OLD}, {NEW}]\ndtypes: [fp32, bf16]\ndevices: cpu"
    )
    cli("run", "--no-script", "--results", "local", cwd=tmp_path, status=0)
    for number in (1, 2, 3):
        cli(
            "run",
            "--no-script",
            "--shard",
            f"{number}/3",
            "--results",
            f"shard{number}",
            cwd=tmp_path,
            status=0,
        )
    cli("merge", "shard1", "shard2", "shard3", "--results", "merged", cwd=tmp_path, status=0)
    assert (
        "with 2 tasks" in cli("run", "--slurm", "--results", "slurm", cwd=tmp_path, status=0).stderr
    )
    assert (
        verdicts(tmp_path / "local")
        == verdicts(tmp_path / "merged")
        == verdicts(tmp_path / "slurm")
    )
    assert {"diverges", "crashes"} < set(verdicts(tmp_path / "slurm").values())


def test_gpu_cells_ask_for_a_gpu_node(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "repros/sample")
    from helpers import python

    cells(
        "--slurm",
        "--gpu-partition",
        "gpus",
        "--python",
        python(),
        "--device",
        "cuda",
        cwd=tmp_path,
        status=3,
    )
    submitted = next(tmp_path.glob("results/.repromatrix/slurm/*_submission.sh")).read_text()
    assert "--gres=gpu:1" in submitted
    assert "--partition=gpus" in submitted


def test_a_job_that_is_taken_away_is_resumed(tmp_path):
    slow_bundles(tmp_path)
    run = subprocess.Popen(
        [*COMMAND, "run", "--slurm", "--torch", NEW, "--json"], cwd=tmp_path, stdout=subprocess.PIPE
    )
    done = wait_for(lambda: [path.parts[-3] for path in tmp_path.glob("results/*/cells/*.json")])[0]
    # As pre-emption does where jobs are not requeued.
    subprocess.run(["scancel", *queue()], check=True)
    builds = (tmp_path / f"ran{done[1:]}").read_text()
    found = json.loads(run.communicate()[0])["cells"]
    assert [cell["verdict"] for cell in found] == ["identical"] * 8
    assert 0 < sum(cell["cached"] for cell in found) < 8
    assert (tmp_path / f"ran{done[1:]}").read_text() == builds


def test_ctrl_c_cancels_the_jobs(tmp_path):
    slow_bundles(tmp_path)
    run = subprocess.Popen(
        [*COMMAND, "run", "--slurm", "--batch", "2", "--torch", NEW], cwd=tmp_path
    )
    wait_for(lambda: queue("--states=RUNNING"))
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130
    wait_for(lambda: not queue(), 20)
    assert len(list(tmp_path.glob("results/*/cells/*.json"))) < 8
