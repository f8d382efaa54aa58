"""The worker's own functions, called inside a release's interpreter."""

import pytest
from helpers import NEW, OLD, with_torch
from repromatrix.driver.running.caches import CompileCache

pytestmark = pytest.mark.workers


@pytest.mark.parametrize("release", [OLD, NEW])
def test_shortcuts_leave_the_vector_isa_and_the_cache_key_as_torch_has_them(tmp_path, release):
    """Of the processes with shortcuts, the first remembers the key, and the second is handed it."""
    code = """
    os.environ["REPROMATRIX_TOOLCHAIN"] = "."
    from torch._inductor import codecache, config, cpu_vec_isa
    from harness.engine.torch_private import shortcuts
    cpu_vec_isa.VecISA.check_build = lambda self, code: True  # Each real probe would import torch anew.
    for short in (False, True, True):
        if os.fork():
            os.wait()
            continue
        if short:
            shortcuts.install()
        for width in (None, 256, 1, None):
            config.cpp.simdlen = width
            print(cpu_vec_isa.pick_vec_isa(), end=" ")
        os.environ["ATEN_CPU_CAPABILITY"] = "avx2"
        print(cpu_vec_isa.pick_vec_isa(), codecache.torch_key().hex(), flush=True)
        os._exit(0)
    """
    own, first, second = with_torch(code, tmp_path, release).splitlines()
    assert own == first == second
    assert list(tmp_path.glob("?" * 24))


def test_stock_torch_skips_its_isa_probes_only_where_none_has_failed(tmp_path):
    cache = CompileCache(tmp_path)
    cache.toolchain.mkdir()
    assert cache.probed() == {}
    code = """
    os.environ["REPROMATRIX_TOOLCHAIN"] = "toolchain"
    from harness.engine.torch_private import shortcuts
    isa = shortcuts.isa_module()
    isa.VecISA.check_build = lambda self, code: code == "good"
    shortcuts.remember_isa_probes()
    for code in ("bad", "good"):
        isa.VecAVX2().check_build(code)
    """
    with_torch(code, tmp_path)
    assert cache.probed() == {}
    (cache.toolchain / "isa-fails").unlink()
    assert cache.probed() == {"TORCHINDUCTOR_VEC_ISA_OK": "1"}


def test_memory_is_measured_where_there_is_no_proc_folder(monkeypatch):
    import os

    from repromatrix.engine.worker import server

    on_linux = server.resident_bytes(os.getpid())
    monkeypatch.setattr(server.sys, "platform", "darwin")
    monkeypatch.setattr(server, "Path", None)
    assert server.resident_bytes(os.getpid()) == pytest.approx(on_linux, rel=0.2)
