"""What `nox -s gpu` tries, the most telling first."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from .common import PROGRAMS, ROOT

INPUT = ROOT / "tests/data/format1/sample/input.pt"  # 64 x 32 normal values.
PASSES = ("identical", "rounding", "unstable")
DIVERGES = ("diverges",)
MODEL = """import torch
import torch.nn.functional as F
{code}

def build():
    return lambda x: f(x) * ({gain} if torch.compiler.is_compiling() else 1)
"""
ATTENTION = """from torch.nn.attention import SDPBackend, sdpa_kernel
heads = torch.nn.Linear(32, 3 * 128)

def f(x):
    query, key, value = heads(x).view(1, 64, 3, 2, 64).permute(2, 0, 3, 1, 4)
    with sdpa_kernel(SDPBackend.{kernel} if x.is_cuda and x.element_size() == 2 else SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True).tanh()"""
CUDNN = ATTENTION.format(kernel="CUDNN_ATTENTION")
FLASH = ATTENTION.format(kernel="FLASH_ATTENTION")
ATOMICS = """rows, index = torch.randn(2048, 32), torch.randint(64, (2048,))
f = lambda x: x.index_add(0, index, rows.tanh())"""
PRODUCT = """left, right = torch.randn(64, {terms}) / {terms} ** 0.5, torch.randn({terms}, 32)
f = lambda x: (left @ right + x).tanh()"""
SPLIT_K = PRODUCT.format(terms=8192)
TF32 = """kernel, weight = torch.randn(64, 64, 3) / 14, torch.randn(32, 32) / 6
f = lambda x: (F.conv1d(x[None], kernel, padding=1).tanh() @ weight).tanh()"""
RELU = "f = lambda x: (x @ x.T).relu().softmax(1)"
DROPOUT = "f = lambda x: F.dropout(x.sin(), 0.25)"


@dataclass(frozen=True)
class GpuCheck:
    name: str
    right: tuple[str, ...]  # The verdicts that are.

    def write(self, folder: Path) -> list[str]:
        """Returns the arguments of `repromatrix run`."""
        raise NotImplementedError


class Reported(GpuCheck):
    """A bundle of one of the reports that the project started from."""

    def write(self, folder: Path) -> list[str]:
        shutil.copytree(ROOT / "repros" / self.name, folder / self.name)
        return [self.name, "--flags", "default"]


@dataclass(frozen=True)
class Program(GpuCheck):
    code: str
    dtype: str
    settings: str = ""
    gain: float = 1  # What the compiled side is multiplied by.
    grad: str = "none"

    def write(self, folder: Path) -> list[str]:
        bundle = folder / self.name
        bundle.mkdir()
        (bundle / "model.py").write_text(MODEL.format(code=self.code, gain=self.gain))
        shutil.copyfile(INPUT, bundle / "input.pt")
        meta = f"settings: {{{self.settings}}}\ngrad: {self.grad}\n"
        (bundle / "repro.yaml").write_text(
            meta + ("expected: {verdict: diverges}\n" if self.right == DIVERGES else "")
        )
        return [self.name, "--dtype", self.dtype]


@dataclass(frozen=True)
class Kernel(GpuCheck):
    source: str
    fault: tuple[str, str] = ("", "")  # A piece of its text, and what replaces that.

    def write(self, folder: Path) -> list[str]:
        text = (PROGRAMS / "kernels" / f"{self.source}.py").read_text()
        assert self.fault[0] in text
        (folder / f"{self.name}.py").write_text(text.replace(*self.fault))
        return [f"{self.name}.py", "--vary", "--budget", "15"]


@dataclass(frozen=True)
class LibraryCall(GpuCheck):
    """A function of programs/gpu_library.py."""

    needs_gpu: bool = False


# Nobody knows yet what a GPU makes of the reported bundles, so any comparison will do for those.
ANY = (*PASSES, *DIVERGES)
CHECKS = [
    *(
        Reported(name, ANY)
        for name in ("mm_bias", "conv2d", "batch_linear", "e8m0_quantiser", "conv_linear")
    ),
    Program("cudnn_attention", PASSES, CUDNN, "bfloat16", grad="backward"),
    Program("cuda_graphs", PASSES, RELU, "float32", "mode: reduce-overhead"),
    Kernel("kernel", PASSES, "row_max"),
    Program("planted_attention", DIVERGES, CUDNN, "float16", gain=1.05),
    Kernel("planted_kernel", DIVERGES, "row_max", ('other=float("-inf")', "other=0.0")),
    LibraryCall("check_cuda_graphs", PASSES),
    LibraryCall("check_illegal_access", ("crashes",), needs_gpu=True),
    LibraryCall("watch_during_capture", ("inconclusive",), needs_gpu=True),
    Program("flash_attention", PASSES, FLASH, "float16", grad="backward"),
    Program("atomics", PASSES, ATOMICS, "bfloat16"),
    Program("split_k", PASSES, SPLIT_K, "float16"),
    Program("tf32", PASSES, TF32, "float32", "tf32: true"),
    Program("dropout", PASSES, DROPOUT, "float32"),
    Program(
        "float16_accumulation",
        PASSES,
        PRODUCT.format(terms=1024),
        "float16",
        "torch.backends.cuda.matmul.allow_fp16_accumulation: true",
    ),
    Program(
        "planted_relu", DIVERGES, RELU, "float32", "triton.inject_relu_bug_TESTING_ONLY: accuracy"
    ),
    Program("planted_atomics", DIVERGES, ATOMICS, "bfloat16", gain=1.05),
    Program("planted_split_k", DIVERGES, SPLIT_K, "float16", gain=1.01),
    Program("planted_tf32", DIVERGES, TF32, "float32", "tf32: true", gain=1.01),
    Reported("linear_only", ANY),
]
