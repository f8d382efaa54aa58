"""One cell, measured in this process."""

import functools
import tempfile
from pathlib import Path
from unittest import mock

from helpers import write_bundle
from repromatrix.core.jobs import ProgramSpec, RunCell
from repromatrix.core.protocol import Context
from repromatrix.driver.config.bundle import load_bundle


@functools.cache
def measured(code, meta="", calls=1):
    import torch
    from repromatrix.engine.worker.cell import run_cell

    with tempfile.TemporaryDirectory() as folder:
        meta = load_bundle(write_bundle(Path(folder, "bundle"), code, meta)).meta
        if calls > 1:
            draws = torch.randn(calls, 64, 32, generator=torch.Generator().manual_seed(0))
            torch.save(
                {"__calls__": [{"args": [x.clone()]} for x in draws]}, f"{folder}/bundle/input.pt"
            )
        settings = {"backend": "eager", **meta.settings} if "BACKEND" not in code else {}
        dtype = (meta.matrix.dtypes or ["native"])[0]
        spec = ProgramSpec(f"{folder}/bundle", "cpu", dtype, settings, meta.train, meta.grad)
        # A worker's audit hook would stay for good. On Python 3.11, coverage.py then fails in some
        # threads.
        with mock.patch("sys.addaudithook"):
            return run_cell(RunCell(spec), Context(folder))
