"""NNSmith's models and tolerance, set against torch.compile: nnsmith_fuzzer.py SECONDS

Its release on PyPI has no backend for torch.compile, so each model is traced and then compiled here. Each hit is
judged by `check`, and the time for that is not counted.
"""

import itertools
import json
import logging
import multiprocessing
import os
import sys
import time
import warnings

import torch
from nnsmith.graph_gen import model_gen
from nnsmith.materialize import Model
from nnsmith.narrow_spec import auto_opset
from nnsmith.util import set_seed
from torch.fx.experimental.proxy_tensor import make_fx

import harness as repromatrix

NODES = 9  # As many as `hunt`'s programs have statements.
TOLERANCE = {"rtol": 1e-2, "atol": 1e-3, "equal_nan": True}


def generate(kind: type, operators: list, seed: int) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    set_seed(seed)
    generator = model_gen(opset=operators, method="symbolic-cinit", seed=seed, max_nodes=NODES, timeout_ms=10_000)
    model = kind.from_gir(generator.make_concrete())
    model.refine_weights()
    inputs = [torch.as_tensor(array) for array in model.make_oracle().input.values()]
    return make_fx(lambda *tensors: model.torch_model.forward(*tensors))(*inputs), inputs


def compare(model: torch.nn.Module, inputs: list[torch.Tensor]) -> None:
    torch.testing.assert_close(torch.compile(model)(*inputs), model(*inputs), **TOLERANCE)


def judge(model: torch.nn.Module, inputs: list[torch.Tensor], verdicts: multiprocessing.SimpleQueue) -> None:
    result = repromatrix.check(model, inputs)
    verdicts.put([result.verdict, result.reason])


def succeeds_in_child(function: object, *arguments: object) -> bool:
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    child.join(120)
    child.kill()
    return child.exitcode == 0


def main(seconds: float) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    kind = Model.init("torch", backend_target="cpu")
    kind.add_seed_setter()
    operators = auto_opset(kind)
    torch.set_grad_enabled(False)
    torch.compile(lambda x: x + 1)(torch.ones(4))  # Every child inherits a warm compiler.
    deadline = time.monotonic() + seconds
    programs = 0
    hits = []
    for seed in itertools.count(1):
        if time.monotonic() > deadline:
            break
        try:
            program = generate(kind, operators, seed)
        except Exception:
            continue
        programs += 1
        if not succeeds_in_child(compare, *program):
            started = time.monotonic()
            verdicts = multiprocessing.SimpleQueue()
            hits.append(verdicts.get() if succeeds_in_child(judge, *program, verdicts) else ["crashes", "It died."])
            deadline += time.monotonic() - started
    print(json.dumps({"programs": programs, "hits": hits}), flush=True)
    os._exit(0)


main(float(sys.argv[1]))
