"""Cards, drivers and their errors, with a stand-in nvidia-smi and the messages that torch really
gives.
"""

import contextlib
import os
import subprocess
import threading
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from helpers import (
    MACHINE,
    NEW,
    SAMPLE,
    cells,
    cli,
    evidence,
    record,
    subject,
    wait_for,
    with_torch,
    write_bundle,
)
from packaging.version import Version
from repromatrix.core.evidence import Death, Evidence, Failure, Raised, Stage
from repromatrix.core.jobs import ProgramSpec, RunCell, Spelled, SpelledCall
from repromatrix.core.judge import judge
from repromatrix.core.protocol import Reply
from repromatrix.driver.cells.cell import Cell
from repromatrix.driver.config.bundle import load_bundle
from repromatrix.driver.console import Console
from repromatrix.driver.environments import machine
from repromatrix.driver.environments.index import Indexes
from repromatrix.driver.environments.releases import Release, resolve_version
from repromatrix.driver.errors import MachineError
from repromatrix.driver.export.check import Check
from repromatrix.driver.export.draft import Draft
from repromatrix.driver.export.statements import statements_of
from repromatrix.driver.hunting.examining import Target
from repromatrix.driver.hunting.hunt import Hunt, HuntOptions
from repromatrix.driver.planning.planner import Options, open_planner
from repromatrix.driver.reports.advice import device_notes
from repromatrix.driver.reports.conclusion import conclude
from repromatrix.driver.running.cell_jobs import RunOptions
from repromatrix.driver.running.doctor import Doctor
from repromatrix.driver.running.obstacles import device_obstacle
from repromatrix.driver.running.pool import PoolSettings, open_pool
from repromatrix.driver.running.sandbox import gpu_files
from repromatrix.driver.running.scheduling import Budget
from repromatrix.driver.running.task import Outcome, Task
from repromatrix.driver.running.variables import worker_variables

H100 = "NVIDIA H100, GPU-aa, 580.65, 9.0, 81559 MiB"
T4 = "Tesla T4, GPU-bb, 550.54, 7.5, 16384 MiB"
ORIN = "Orin (nvgpu), GPU-cc, N/A, 8.7, [N/A]"
V100 = "Tesla V100, GPU-ee, 580.65, 7.0, 16384 MiB"
RTX_5090 = "NVIDIA GeForce RTX 5090, GPU-ff, 570.86, 12.0, 16384 MiB"
MESSAGES = {
    (
        "OutOfMemoryError: out of resource: shared memory, Required: 294912, Hardware limit: 232448"
    ): "crashes",
    (
        "RuntimeError: No valid triton configs. OutOfMemoryError: out of resource: triton_mm"
    ): "crashes",
    "AcceleratorError: CUDA error: an illegal memory access was encountered": "crashes",
    "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB": "error",
    "AssertionError: libcuda.so cannot found!": "error",
    "RuntimeError: Ninja is required to load C++ extensions (pip install ninja to get it)": "error",
    (
        "RuntimeError: Error building extension 'k': /bin/sh: 1: /usr/local/cuda/bin/nvcc: "
        "not found"
    ): "error",
    (
        "OSError: CUDA_HOME environment variable is not set. "
        "Please set it to your CUDA install root."
    ): "error",
    (
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
    ): "error",
    "RuntimeError: Triton Error [CUDA]: device kernel image is invalid": "error",
    (
        "AcceleratorError: CUDA error: no kernel image is available for execution on the device"
    ): "error",
    "AcceleratorError: CUDA error: CUDA-capable device(s) is/are busy or unavailable": "error",
}


@pytest.fixture
def cards(tmp_path, monkeypatch):
    def install(*rows, visible=None):
        (tmp_path / "nvidia-smi").write_text(
            "#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows)
        )
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
        if visible is None:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        return machine.detect()

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return install


@pytest.mark.parametrize("text", MESSAGES)
def test_a_gpus_errors_are_laid_at_the_right_door(text):
    failure = Failure(*text.split(": ", 1), "f", "")
    assert judge(evidence(stage=Stage.COMPILED, result=Raised(failure))).verdict == MESSAGES[text]
    if MESSAGES[text] == "error":
        assert judge(evidence(stage=Stage.EAGER, result=Raised(failure))).verdict == "error"


def test_cards_are_chosen_by_number_in_nvidia_smis_order(cards, tmp_path):
    assert [gpu.selector for gpu in cards(H100, T4, visible="GPU-bb").gpus] == ["1"]
    assert (
        worker_variables(tmp_path, tmp_path, tmp_path, {}, gpu=True)["CUDA_DEVICE_ORDER"]
        == "PCI_BUS_ID"
    )
    assert [gpu.selector for gpu in cards(T4, T4.replace("bb", "dd"), visible="1").gpus] == ["1"]
    found = judge(device_obstacle("cuda", Release.of(NEW), cards(H100, T4, visible="1")))
    assert (found.verdict, "Set CUDA_DEVICE_ORDER" in found.reason) == ("error", True)


@pytest.fixture
def index(tmp_path, monkeypatch):
    """A copy of PyTorch's, with one wheel for each release in each folder."""
    folders = {
        "cu126": ["2.7.1", "2.10.0", "2.12.1"],
        "cu128": ["2.7.1", "2.8.0", "2.10.0", "2.11.0"],
        "cu129": ["2.8.0"],
        "nightly/cu128": ["2.11.0.dev20260101"],
        "nightly/cu130": ["2.17.0.dev20261201"],
        "nightly/cu134": ["2.17.0.dev20261230"],
    }
    for folder, versions in folders.items():
        processors = ["x86_64", "aarch64"] if folder == "cu129" else ["x86_64"]
        names = [
            f"torch-{v}-cp312-cp312-manylinux_2_28_{one}.whl"
            for v in versions
            for one in processors
        ]
        (tmp_path / folder / "torch").mkdir(parents=True)
        (tmp_path / folder / "torch/index.html").write_text(
            "".join(f'<a href="{n}">{n}</a>' for n in names)
        )
    monkeypatch.setenv("REPROMATRIX_PYTORCH_INDEX", tmp_path.as_uri())
    monkeypatch.setenv("REPROMATRIX_CACHE", str(tmp_path / "cache"))
    return f"{tmp_path.as_uri()}/"


@pytest.mark.parametrize(
    ("card", "processor", "version", "folder"),
    [
        (H100, "x86_64", "2.12.1", None),
        (T4, "x86_64", "2.12.1", "cu126"),
        (T4, "x86_64", "2.10.0", None),
        (V100, "x86_64", "2.12.1", "cu126"),
        (RTX_5090, "x86_64", "2.7.1", "cu128"),
        (RTX_5090, "x86_64", "2.11.0", "cu128"),
        (H100, "aarch64", "2.8.0", "cu129"),
        (H100, "aarch64", "2.12.1", None),
        (H100, "x86_64", "nightly", "nightly/cu134"),
    ],
)
def test_the_build_suits_the_card_the_driver_and_the_processor(
    cards, index, card, processor, version, folder
):
    indexes = Indexes(replace(cards(card), system=f"Linux {processor}"), None, pytest.fail)
    (release,) = resolve_version(version, indexes)
    wanted = Version(release.version)
    assert indexes.install_url(wanted, release.channel, indexes.flavour(None, wanted)) == (
        folder and index + folder
    )


@pytest.mark.parametrize(
    ("card", "version", "reason"),
    [
        (RTX_5090, "2.6.0", "has code for NVIDIA GeForce RTX 5090 (sm_120)"),
        (V100, NEW, "has code for Tesla V100 (sm_70)"),
        (T4, NEW, "needs NVIDIA's driver 580 for this GPU, and this machine has 550.54"),
    ],
)
def test_a_release_without_a_build_for_the_card_is_refused_before_it_is_installed(
    cards, card, version, reason
):
    found = judge(device_obstacle("cuda", Release.of(version), cards(card)))
    assert (found.verdict, reason in found.reason) == ("error", True)


def test_a_login_node_asks_a_gpu_node_for_its_card(cards, tmp_path):
    from repromatrix.driver.hosts import HostOptions, slurm

    assert not cards().gpus
    (tmp_path / "srun").write_text(f"#!/bin/sh\necho \"$@\" >{tmp_path}/asked\necho '{V100}'\n")
    (tmp_path / "srun").chmod(0o755)
    (gpu,) = slurm.gpus_of_nodes(
        HostOptions("slurm", "cpus", "gpus", extra=("account=lab",)), print
    )
    assert gpu.capability == 70
    assert "--partition=gpus --account=lab nvidia-smi" in (tmp_path / "asked").read_text()


def test_a_launcher_that_does_not_link_is_the_machines_fault(torch, tmp_path):
    from repromatrix.core.failures import describe_error
    from triton.runtime.build import _build

    (tmp_path / "launcher.c").write_text("int launch;")
    with pytest.raises(subprocess.CalledProcessError) as raised:
        _build(
            "launcher", str(tmp_path / "launcher.c"), str(tmp_path), [], [], ["no_such_cuda"], []
        )
    found = judge(evidence(stage=Stage.COMPILED, result=Raised(describe_error(raised.value))))
    assert (found.verdict, "Triton cannot build its launcher" in found.reason) == ("error", True)


def test_where_no_build_suits_that_is_said(cards, tmp_path, monkeypatch):
    monkeypatch.setenv("REPROMATRIX_PYTORCH_INDEX", tmp_path.as_uri())
    notes = []
    indexes = Indexes(cards(T4), None, notes.append)
    assert indexes.install_url(Version("2.12.1"), "stable", "cuda12") is None
    assert "may not run on this GPU with this driver" in notes[0]
    with pytest.raises(
        MachineError, match=r"rocm6\.4 index cannot be reached, and no other build would do"
    ):
        indexes.install_url(
            Version(NEW), "stable", replace(indexes, for_gpu=False).flavour("rocm6.4")
        )


@pytest.mark.parametrize(
    ("device", "name"), [("rocm", "ROCm"), ("xpu", "XPU"), ("mps", "MPS"), ("cuda", "Jetson")]
)
def test_unsupported_devices_are_named_and_need_the_users_own_build(cards, device, name):
    found, release = cards(ORIN), Release.of(NEW)
    assert f"{name} is not supported" in device_obstacle(device, release, found).result.unavailable
    assert device_obstacle(device, replace(release, python="python"), found) is None
    (note,) = device_notes(
        [record(device=device, machine={**MACHINE, "gpu": found.description["gpu"]})]
    )
    assert "has never been tested" in note
    assert name in note


def test_the_sandbox_gets_every_device_file(tmp_path):
    names = ["dxg", "nvidia-uvm", "nvidia0", "nvidiactl"]
    for name in (*names, "sda"):
        (tmp_path / name).touch()
    assert [path.name for path in gpu_files(tmp_path)] == names


def test_an_exported_script_waits_for_its_kernels():
    spelled = Spelled([], [], [SpelledCall("[]", "{}", {}, "none", None, [])])
    cell = Cell(load_bundle(SAMPLE), Release.of(NEW), "cuda", "native", "default", {})
    draft = Draft(cell, record("crashes"), Check("death"), spelled)
    assert statements_of(draft)[-1].startswith("torch.cuda.synchronize()")
    assert "synchronize" not in "".join(
        statements_of(replace(draft, cell=replace(cell, device="cpu")))
    )


def test_the_interpreter_never_clears_a_bug_that_was_reported_on_cuda():
    text = conclude(subject(reported_on={"device": "cuda"}), [record(device="triton-interpreter")])
    assert "cannot rule out a bug on cuda" in text
    assert "not worth filing" not in text


@pytest.mark.workers
def test_a_card_that_the_build_cannot_use_is_an_error(cards, tmp_path, torch):
    if torch.cuda.is_available() or not torch.version.cuda:
        pytest.skip("it takes a CUDA build without a GPU")
    from helpers import python

    options = ["--python", python(), "--no-script"]
    cards(H100)
    write_bundle(tmp_path / "repros/plain", "f = torch.sin", "settings: {backend: eager}")
    found = cells(*options, by="device", cwd=tmp_path, process=True, status=3)
    assert (found["cpu"]["verdict"], found["cuda"]["verdict"]) == ("identical", "error")
    assert "cannot use the GPU with this driver" in found["cuda"]["reason"]
    assert (
        "built without xpu"
        in cli("run", *options, "--device", "xpu", cwd=tmp_path, status=3).stdout
    )


def test_small_jobs_share_a_card_by_its_memory_and_a_script_waits_for_all_of_it(cards):
    def budget_of(*rows):
        return Budget(16, 1 << 40, {gpu.selector: gpu.memory for gpu in cards(*rows).gpus})

    assert [
        budget_of(*rows).at_once(gpu=True) for rows in ([H100], [T4, T4], [ORIN], [H100, H100])
    ] == [13, 4, 1, 16]
    budget = budget_of(T4)
    order = []

    def run(use):
        with budget.claim(1, 0, use):
            order.append(use)

    with budget.claim(1, 0, "share"):
        run("share")
        (script := threading.Thread(target=run, args=("whole",))).start()
        wait_for(lambda: budget.waiting_for_cards)
        (later := threading.Thread(target=run, args=("share",))).start()
    script.join()
    later.join()
    assert order == ["share", "whole", "share"]


def test_a_cell_that_finds_its_card_full_gets_the_whole_card(cards):
    cards(H100)
    uses = []

    def attempt(task):
        uses.append(task.card_use)
        full = (
            Failure("OutOfMemoryError", "CUDA out of memory.") if task.card_use == "share" else None
        )
        return Outcome(Reply(Evidence(result=Raised(full))), Death(0), Path())

    with open_pool(PoolSettings(), Console()) as pool, mock.patch.object(pool, "attempt", attempt):
        outcome = pool.perform(Task(Release.of(NEW), RunCell(ProgramSpec("")), device="cuda"))
    assert (uses, outcome.reply.answer.failure) == (["share", "whole"], None)


def test_hunt_starts_no_more_threads_than_its_card_can_serve(cards, tmp_path):
    cards(T4)
    options = Options(results=tmp_path / "results", torch=[NEW], jobs=16)
    threads = []
    with contextlib.chdir(tmp_path), open_planner(options, RunOptions()) as planner:
        target = Target(Release.of(NEW), "cuda", "default", {})
        hunt = Hunt(
            planner.runner,
            tmp_path,
            target,
            tmp_path / "templates.json",
            HuntOptions(60, 0, [], (1, 1)),
        )
        hunt.work = threads.append
        hunt.run()
    assert sorted(threads) == [0, 1]


def test_the_places_of_tritons_tools_reach_cells_and_the_checks_of_doctor(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_PTXAS_PATH", "/opt/cuda/bin/ptxas")
    monkeypatch.setenv("TRITON_DEBUG", "1")
    passed = worker_variables(tmp_path / "bin" / "python", tmp_path, tmp_path, {}, gpu=True)
    assert (passed["TRITON_PTXAS_PATH"], "TRITON_DEBUG" in passed) == ("/opt/cuda/bin/ptxas", False)
    assert passed["PATH"].startswith(f"{tmp_path}/bin:")

    pool = mock.MagicMock(
        **{"settings.root": tmp_path, "perform.side_effect": MachineError("It has no card.")}
    )
    pool.provider.get.return_value.identity = "build"
    pool.machine.description = MACHINE
    Doctor(pool, {"TRITON_LIBCUDA_PATH": "/opt/lib", "DATA": "x"}).check(
        "caches", Release.of(NEW), (), "cuda"
    )
    assert pool.perform.call_args.args[0].variables == {"TRITON_LIBCUDA_PATH": "/opt/lib"}


@pytest.mark.workers
def test_programs_for_cuda_have_only_the_dtypes_that_it_takes(tmp_path):
    code = """
    from harness.engine.generating.operators import operator_table, templates_of
    info = next(info for info in operator_table() if info.name == "matmul")
    print(*("int64" in templates_of(info, device)[0].dtypes for device in ("cpu", "cuda")))
    """
    assert with_torch(code, tmp_path).split() == ["True", "False"]
