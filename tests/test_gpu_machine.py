"""Cards, drivers and their errors, with a stand-in nvidia-smi and the messages that torch really gives."""

import os
from dataclasses import replace

import pytest
from helpers import MACHINE, NEW, SAMPLE, cells, cli, evidence, record, subject, write_bundle
from packaging.version import Version
from repromatrix.cells.cell import Cell
from repromatrix.config.bundle import load_bundle
from repromatrix.core.evidence import Failure, Stage
from repromatrix.core.jobs import Spelled, SpelledCall
from repromatrix.core.judge import judge
from repromatrix.environments import machine
from repromatrix.environments.index import Indexes
from repromatrix.environments.releases import Release
from repromatrix.errors import MachineError
from repromatrix.export.check import Check
from repromatrix.export.draft import Draft
from repromatrix.export.statements import statements_of
from repromatrix.hosts.execution.obstacles import device_obstacle
from repromatrix.hosts.execution.sandbox import gpu_files
from repromatrix.hosts.execution.variables import worker_variables
from repromatrix.reports.advice import device_notes
from repromatrix.reports.conclusion import conclude

H100, T4, ORIN = "NVIDIA H100, GPU-aa, 580.65", "Tesla T4, GPU-bb, 550.54", "Orin (nvgpu), GPU-cc, N/A"
MESSAGES = {
    "OutOfMemoryError: out of resource: shared memory, Required: 294912, Hardware limit: 232448": "crashes",
    "RuntimeError: No valid triton configs. OutOfMemoryError: out of resource: triton_mm": "crashes",
    "AcceleratorError: CUDA error: an illegal memory access was encountered": "crashes",
    "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB": "error",
    "AssertionError: libcuda.so cannot found!": "error",
    "OSError: CUDA_HOME environment variable is not set. Please set it to your CUDA install root.": "error",
    "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`": "error",
    "RuntimeError: Triton Error [CUDA]: device kernel image is invalid": "error",
    "AcceleratorError: CUDA error: no kernel image is available for execution on the device": "error",
    "AcceleratorError: CUDA error: CUDA-capable device(s) is/are busy or unavailable": "error",
}


@pytest.fixture
def cards(tmp_path, monkeypatch):
    def install(*rows, visible=None):
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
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
    assert judge(evidence(stage=Stage.COMPILED, failure=failure)).verdict == MESSAGES[text]
    if MESSAGES[text] == "error":
        assert judge(evidence(stage=Stage.EAGER, failure=failure)).verdict == "error"


def test_cards_are_chosen_by_number_in_nvidia_smis_order(cards, tmp_path):
    assert [gpu.selector for gpu in cards(H100, T4, visible="GPU-bb").gpus] == ["1"]
    assert worker_variables(tmp_path, tmp_path, {}, gpu=True)["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    assert [gpu.selector for gpu in cards(T4, T4.replace("bb", "dd"), visible="1").gpus] == ["1"]
    found = judge(device_obstacle("cuda", Release.of(NEW), cards(H100, T4, visible="1")))
    assert (found.verdict, "Set CUDA_DEVICE_ORDER" in found.reason) == ("error", True)


@pytest.mark.parametrize(
    ("card", "version", "flavour"),
    [(H100, "2.12.1", "cuda"), (T4, "2.12.1", "cu126"), (T4, "2.10.0", "cuda"), (ORIN, "2.12.1", "cuda")],
)
def test_the_build_suits_the_driver(cards, card, version, flavour):
    assert Indexes(cards(card), None, print).flavour(None, Version(version)) == flavour


def test_where_no_build_suits_that_is_said(cards, tmp_path, monkeypatch):
    monkeypatch.setenv("REPROMATRIX_PYTORCH_INDEX", tmp_path.as_uri())
    notes = []
    indexes = Indexes(cards(T4), None, notes.append)
    assert indexes.install_url(Version(NEW), "stable", "cu126") is None
    assert "need NVIDIA's driver 580, and yours is older" in notes[0]
    with pytest.raises(MachineError, match=r"rocm6\.4 index cannot be reached, and no other build would do"):
        indexes.install_url(Version(NEW), "stable", replace(indexes, for_gpu=False).flavour("rocm6.4"))


@pytest.mark.parametrize(("device", "name"), [("rocm", "ROCm"), ("xpu", "XPU"), ("mps", "MPS"), ("cuda", "Jetson")])
def test_unsupported_devices_are_named_and_need_the_users_own_build(cards, device, name):
    found, release = cards(ORIN), Release.of(NEW)
    assert f"{name} is not supported" in device_obstacle(device, release, found).unavailable
    assert device_obstacle(device, replace(release, python="python"), found) is None
    (note,) = device_notes([record(device=device, machine={**MACHINE, "gpu": found.description["gpu"]})])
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
    assert "synchronize" not in "".join(statements_of(replace(draft, cell=replace(cell, device="cpu"))))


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
    assert "built without xpu" in cli("run", *options, "--device", "xpu", cwd=tmp_path, status=3).stdout
