"""NNSmith's models and tolerance, set against torch.compile: nnsmith_fuzzer.py SECONDS

Its release on PyPI has no backend for torch.compile, so each model is traced and then compiled
here. Each hit is judged by `check`, and the time for that is not counted.
"""

import json
import logging
import multiprocessing
import os
import resource
import sys
import time
import warnings

import torch
from nnsmith.graph_gen import model_gen
from nnsmith.materialize import Model
from nnsmith.util import set_seed
from torch.fx.experimental.proxy_tensor import make_fx

import harness as repromatrix

NODES = 9  # As many as `hunt`'s programs have statements.
DTYPES = ["f32", "f64", "i32", "i64", "bool"]
MEMORY = 4 << 30  # Some of its models would take all there is.
TOLERANCE = {"rtol": 1e-2, "atol": 1e-3, "equal_nan": True}


def generate(kind: type, operators: list, seed: int) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    set_seed(seed)
    options = {
        "method": "symbolic-cinit",
        "max_nodes": NODES,
        "timeout_ms": 10_000,
        "max_elem_per_tensor": 2**16,
    }
    model = kind.from_gir(
        model_gen(opset=operators, seed=seed, dtype_choices=DTYPES, **options).make_concrete()
    )
    model.refine_weights()
    inputs = [torch.as_tensor(array) for array in model.make_oracle().input.values()]
    network = model.torch_model
    # These would read values, which no trace can.
    network.debug_numeric = lambda tensors: None
    network.check_intermediate_numeric = False
    return make_fx(lambda *tensors: network.forward(*tensors))(*inputs), inputs


def compare(model: torch.nn.Module, inputs: list[torch.Tensor]) -> None:
    torch.testing.assert_close(torch.compile(model)(*inputs), model(*inputs), **TOLERANCE)


def judge(
    model: torch.nn.Module, inputs: list[torch.Tensor], answers: multiprocessing.SimpleQueue
) -> None:
    started = time.monotonic()
    result = repromatrix.check(model, inputs)
    answers.put(([result.verdict, result.reason], time.monotonic() - started))


def succeeds_in_child(function: object, *arguments: object) -> bool:
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    child.join(120)
    child.kill()
    return child.exitcode == 0


def try_seed(kind: type, seed: int, answers: multiprocessing.SimpleQueue) -> None:
    """Answers with a hit or None, and the seconds that judging took.

    Where generating fails there is no answer.
    """
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    program = generate(
        kind, [operator for operator in kind.operators() if not operator.limit_domain], seed
    )
    if succeeds_in_child(compare, *program):
        answers.put((None, 0))
    elif not succeeds_in_child(judge, *program, answers):
        answers.put((["crashes", "Its process died."], 0))


def main(seconds: float) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    kind = Model.init("torch", backend_target="cpu")
    kind.add_seed_setter()
    torch.compile(lambda x: x + 1)(torch.ones(4))  # Every child inherits a warm compiler.
    deadline = time.monotonic() + seconds
    answers = multiprocessing.SimpleQueue()
    outcomes = []
    seed = 0
    while time.monotonic() < deadline:
        seed += 1
        if succeeds_in_child(try_seed, kind, seed, answers):
            hit, judging = answers.get()
            outcomes.append(hit)
            deadline += judging
    print(json.dumps({"programs": len(outcomes), "hits": list(filter(None, outcomes))}), flush=True)
    os._exit(0)


main(float(sys.argv[1]))
