"""Print the verdict of one use of the library, and its reason: gpu_library.py FUNCTION DEVICE"""

import contextlib
import json
import sys

import torch

import harness as repromatrix


def check_cuda_graphs(x: torch.Tensor) -> repromatrix.Result:
    model = torch.nn.Sequential(
        torch.nn.Linear(32, 32), torch.nn.BatchNorm1d(32), torch.nn.GELU()
    ).to(x.device)
    return repromatrix.check(model, (x,), backward=True, mode="reduce-overhead")


def check_illegal_access(x: torch.Tensor) -> repromatrix.Result:
    """Without its check of an index, inductor reads far outside the tensor."""

    def far_away(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        return x[index * (1 << 34 if torch.compiler.is_compiling() else 1)] + 1

    index = torch.ones(8, dtype=torch.long, device=x.device)
    return repromatrix.check(far_away, (x, index), options={"assert_indirect_indexing": False})


def watch_during_capture(x: torch.Tensor) -> repromatrix.Result:
    compiled = torch.compile(lambda x: x.sin() + 1)
    expected = compiled(x)
    graph = torch.cuda.CUDAGraph()
    with repromatrix.watch() as seen, torch.cuda.graph(graph):
        captured = compiled(x)
    graph.replay()
    assert torch.equal(captured, expected)
    return seen.results[0]


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        result = globals()[sys.argv[1]](torch.randn(64, 32, device=sys.argv[2]))
    print(json.dumps([result.verdict, result.reason]), flush=True)
