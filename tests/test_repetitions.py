"""Judging a call changes nothing for the job, and a call that cannot be repeated is compared by its
graphs.
"""

import contextlib
import copy
import csv
import gzip
import inspect
import itertools
import logging.handlers
import queue
import sqlite3
import sys
import threading
import types
import weakref

import pytest
import repromatrix

pytestmark = [pytest.mark.workers, pytest.mark.filterwarnings("ignore")]
STEPS = 3


@pytest.fixture(autouse=True)
def fresh(torch, tmp_path, monkeypatch):
    torch.compiler.reset()
    monkeypatch.chdir(tmp_path)


def scaling(factor):
    return lambda graph, inputs: lambda *args: [y * factor for y in graph(*args)]


def run_steps(torch, action, backend):
    """The results differ in their last digits, which makes for many repetitions."""
    action = torch.compiler.disable(action)
    step = torch.compile(lambda x: (action(), x.softmax(1).sum(0))[1], backend=backend)
    with repromatrix.watch() as seen:
        for _ in range(STEPS):
            step(torch.randn(8, 33))
    return seen


def advancing(iterator):
    return lambda: next(iterator), lambda: int(next(iterator))


def loader(torch, stack):
    return advancing(iter(torch.utils.data.DataLoader(torch.arange(1000))))


def generator(torch, stack):
    return advancing(number for number in range(1000))


def counter(torch, stack):
    return advancing(itertools.count())


def file_to_read(torch, stack):
    with open("data.txt", "w") as file:
        file.writelines(f"{number}\n" for number in range(1000))
    return advancing(stack.enter_context(open("data.txt")))


def rows_in(file, opener=open):
    file.close()
    with opener(file.name, "rb") as written:
        return written.read().count(b"row")


def csv_writer(torch, stack):
    file = open("log.csv", "w")  # noqa: SIM115
    writer = csv.writer(file)
    return lambda: writer.writerow(["row"]), lambda: rows_in(file)


def file_to_update(torch, stack):
    file = open("log.txt", "a+")  # noqa: SIM115
    return lambda: file.write("row\n"), lambda: rows_in(file)


def compressed_file(torch, stack):
    file = gzip.open("log.gz", "wb")  # noqa: SIM115
    return lambda: file.write(b"row\n"), lambda: rows_in(file, gzip.open)


def database(torch, stack):
    connection = stack.enter_context(
        contextlib.closing(sqlite3.connect("log.db", check_same_thread=False))
    )
    connection.execute("create table log(a)")
    count = "select count(*) from log"
    return lambda: connection.execute("insert into log values(1)"), lambda: connection.execute(
        count
    ).fetchone()[0]


def mapped_file(torch, stack):
    import numpy

    mapped = numpy.memmap("count.bin", numpy.int64, "w+", shape=(1,))
    return lambda: mapped.__iadd__(1), lambda: int(mapped[0])


def work_queue(torch, stack):
    waiting = queue.Queue()
    return lambda: waiting.put(1), waiting.qsize


def weak_reference(torch, stack):
    class Meter:
        steps = 0

    meter = Meter()
    reference = weakref.ref(meter)
    return lambda: setattr(reference(), "steps", reference().steps + 1), lambda: meter.steps


def counter_in_a_package(torch, stack):
    package = sys.modules["metering"] = types.ModuleType("metering")
    stack.callback(sys.modules.pop, "metering")
    package.__file__ = torch.__file__.replace("/torch/", "/metering/")
    exec(
        compile("steps = []\ndef count():\n    steps.append(1)", package.__file__, "exec"),
        vars(package),
    )
    return lambda: sys.modules["metering"].count(), lambda: len(package.steps)


EFFECTS = [
    *(
        loader,
        generator,
        counter,
        file_to_read,
        csv_writer,
        file_to_update,
        compressed_file,
        database,
        mapped_file,
    ),
    *(work_queue, weak_reference, counter_in_a_package),
]


@pytest.mark.parametrize("effect", EFFECTS)
def test_each_step_has_its_effect_once_and_is_judged(torch, effect):
    with contextlib.ExitStack() as stack:
        action, count = effect(torch, stack)
        seen = run_steps(torch, action, "aot_eager_decomp_partition")
        assert count() == STEPS
    assert [result.verdict in ("identical", "rounding") for result in seen.results] == [
        True
    ] * STEPS, seen.results


def test_a_fault_is_found_in_the_graphs_and_a_pass_says_what_it_leaves_out(torch):
    action = loader(torch, None)[0]
    assert run_steps(torch, action, scaling(1.01)).results[0].verdict == "diverges"
    torch.compiler.reset()
    result = run_steps(torch, action, "eager").results[0]
    assert result.verdict == "identical"
    assert "python" in [limitation["kind"] for limitation in result.limitations]


def test_a_function_with_its_own_backward_is_repeated_as_a_whole(torch):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

    result = repromatrix.check(lambda x: Double.apply(x) + 1, (torch.ones(2),), backend="eager")
    assert (result.verdict, result.limitations) == ("identical", [])


def test_logging_is_as_it_was_and_a_repetition_logs_nothing(torch):
    before = logging.Handler.handle, logging.Logger.handle
    logger = logging.Logger("job")
    logger.addHandler(kept := logging.handlers.BufferingHandler(100))
    run_steps(torch, lambda: logger.warning("a step"), "aot_eager_decomp_partition")
    repromatrix.check(torch.sin, (torch.ones(2),), backend="eager")
    assert (logging.Handler.handle, logging.Logger.handle) == before
    assert len(kept.buffer) == STEPS


def test_another_thread_never_sees_a_copy_of_the_jobs_variables(torch):
    scale = torch.ones(33)
    address = id(scale)
    seen_by_thread = set()
    stop = threading.Event()

    def look():
        while not stop.wait(0.0005):
            seen_by_thread.add(id(scale))

    thread = threading.Thread(target=look)
    thread.start()
    try:
        with repromatrix.watch() as seen:
            torch.compile(lambda x: (x * scale).softmax(1), backend=scaling(1.01))(
                torch.randn(8, 33)
            )
    finally:
        stop.set()
        thread.join()
    assert (seen_by_thread, seen.results[0].verdict) == ({address}, "diverges")


def test_a_copy_of_a_compiled_module_is_watched_too(torch):
    with repromatrix.watch() as seen:
        copy.deepcopy(torch.compile(torch.nn.Linear(2, 2), backend=scaling(2)))(torch.ones(2))
    assert [result.verdict for result in seen.results] == ["diverges"]


@pytest.mark.parametrize(("attribute", "verdict"), [("_cache", "unstable"), ("cache", "diverges")])
def test_a_library_may_keep_other_private_state_while_it_is_compiled(
    torch, tmp_path, monkeypatch, attribute, verdict
):
    code = f"""
import torch
class Layer(torch.nn.Module):
    def forward(self, x):
        self.{attribute} = None if torch.compiler.is_compiling() else x
        return x + 1
"""
    (packages := tmp_path / "site-packages").mkdir()
    (packages / f"library{attribute}.py").write_text(code)
    monkeypatch.syspath_prepend(packages)
    layer = __import__(f"library{attribute}").Layer()
    assert repromatrix.check(layer, (torch.ones(2),), backend="eager").verdict == verdict


def test_no_thread_of_ours_outlives_its_work(torch):
    from repromatrix.engine.live_calls.aside import aside

    assert not any(aside(threading.current_thread).is_alive() for _ in range(200))


def test_no_python_of_ours_hears_audit_events_once_a_check_is_over(torch):
    from repromatrix.engine.live_calls.side_effects import AuditHook

    repromatrix.check(torch.sin, (torch.ones(2),), backend="eager")
    assert inspect.isbuiltin(AuditHook.__call__)
