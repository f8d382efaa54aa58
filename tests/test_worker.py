"""The worker's own functions, called inside a release's interpreter."""

import pytest
from helpers import NEW, OLD, with_torch, write_bundle

pytestmark = pytest.mark.torch


def test_casts_keep_layout_sharing_ties_and_masks(tmp_path):
    code = """
    from harness.worker.tensors import Converter, convert_in_place
    base = torch.arange(24.0).view(4, 6)
    cast = Converter("cpu", torch.bfloat16, copy=True)
    gapped, wide = cast(base[1:, ::2]), cast(base[0].expand(3, 6))
    shared = gapped.untyped_storage().data_ptr() == wide.data_ptr()
    print(gapped.stride(), gapped.storage_offset(), wide.stride(), shared)
    print(Converter("cpu", torch.float16)(torch.tensor([torch.finfo().min, -torch.inf, -1e9, 2.0])).tolist())
    a, b = nn.Linear(2, 2), nn.Linear(2, 2)
    b.weight = a.weight
    convert_in_place([*a.parameters(), *b.parameters()], "cpu", torch.float16)
    print(a.weight is b.weight, b.weight.dtype)
    """
    assert with_torch(code, tmp_path, OLD).splitlines() == [
        "(6, 2) 6 (0, 1) True",
        "[-65504.0, -inf, -65504.0, 2.0]",
        "True torch.float16",
    ]


def test_reduced_precision_is_rounding_only_where_it_is_allowed(tmp_path):
    """This CPU has no TF32, so its operands are cut by hand, as the hardware would."""
    write_bundle(tmp_path, "f = lambda x: x @ x.T")
    code = """
    from harness.worker.compare import Comparison
    from harness.worker.eager import EagerSide
    from harness.worker.observe import Run
    from harness.worker.program import Program
    from harness.worker.rounding.precision import TF32, Precision, roundoff_of
    spec = dict(folder=".", device="cpu", dtype="native", seed=0, train=False, grad="none")
    spec.update(settings={}, weights_cache=None)
    side = EagerSide(Program(spec))
    def tf32(x):
        cut = ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
        return cut @ cut.T
    faulty = lambda x: tf32(x) * 1.02
    for function, precision in ((tf32, Precision()), (tf32, Precision(TF32)), (faulty, Precision(TF32))):
        compiled = Run(side.program, side.instance(), function).observe()
        print(Comparison(side, side.twice(), compiled, precision).run()["faulty_outputs"])
    x = torch.randn(128, 128)
    print(roundoff_of(tf32(x).fill_diagonal_(0), (x.double() @ x.double().T).fill_diagonal_(0)) == TF32)
    """
    assert with_torch(code, tmp_path).split() == ["1", "0", "1", "True"]


@pytest.mark.parametrize("release", [OLD, NEW])
def test_shortcuts_leave_the_vector_isa_and_the_cache_key_as_torch_has_them(tmp_path, release):
    """The first process remembers the key, and the second is handed it."""
    code = """
    os.environ.update(REPROMATRIX_TOOLCHAIN=".", TORCHINDUCTOR_VEC_ISA_OK="1")
    from torch._inductor import codecache, config, cpu_vec_isa
    from harness.worker.internals import shortcuts
    if {short}:
        shortcuts.pay_once_a_build()
    for width in (None, 256, 1, None):
        config.cpp.simdlen = width
        print(cpu_vec_isa.pick_vec_isa())
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"
    print(cpu_vec_isa.pick_vec_isa(), codecache.torch_key().hex())
    """
    own, first, second = (with_torch(code.format(short=short), tmp_path, release) for short in (False, True, True))
    assert own == first == second
    assert list(tmp_path.glob("?" * 24))
