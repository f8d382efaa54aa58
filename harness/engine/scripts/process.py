"""A script's processes: its own, and every Python that it starts.

Nothing here imports torch before the script does.
"""

from __future__ import annotations

import ast
import atexit
import contextlib
import json
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import threading
import traceback
import types
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn
from unittest import mock

from ...core import devices, flags, protocol, syntax
from ...core.evidence import Failure
from ...core.failures import OWN_FRAMES, describe_error
from ...core.files import PACKAGE, is_users, write_atomically
from ...core.jobs import Moment, Tally, WatchScript
from ...core.protocol import Context
from ...core.python_names import PythonNames
from ...core.serial import from_json, to_json
from ..file_view import writes
from ..recording import main
from ..recording.reads import ReadLog
from ..sides import without_gpu
from .imports import ImportHooks
from .ranks import run_ranks

if TYPE_CHECKING:
    from ..whole_runs.whole_run import WholeRun

JOB = "REPROMATRIX_WATCH"
BOOT = PACKAGE / "engine" / "worker" / "boot.py"
SITECUSTOMIZE = (
    f"import runpy\nrunpy.run_path({str(BOOT)!r})['load']('engine.scripts.process').watch_child()\n"
)
MOMENT_SIZE = 4000
# Before the arguments, where the script has been started by one of its own processes.
AS_CHILD = "--child"


class Process:
    def __init__(self, job: WatchScript, context: Context, name: str) -> None:
        self.job = job
        self.context = context
        self.name = name
        self.tally = Tally()
        self.moment = Moment()
        self.file = -1
        self.reads = ReadLog(context)
        self.hooks = ImportHooks()
        self.on_cpu = not devices.is_accelerator(job.device)
        os.register_at_fork(after_in_child=self.forked)
        sys.dont_write_bytecode = True
        tempfile.tempdir = os.environ["TMPDIR"] = str(context.temporary_folder)
        self.linked_files = writes.assist(context)
        if self.on_cpu:
            without_gpu.rewrite_imports(self.compile)
        self.hooks.after("torch", self.watch)
        if job.judges:
            self.reads.start()

    def forked(self) -> None:
        self.name = str(os.getpid())
        self.file = -1
        vars(self.tally).update(vars(Tally()))
        vars(self.moment).update(vars(Moment()))

    def save(self) -> None:
        write_atomically(
            self.context.path(f"tallies/{self.name}.json"), json.dumps(to_json(self.tally))
        )

    def mark(self) -> None:
        """Several times a call, so it is one write to a file that stays open."""
        if self.file < 0:
            self.save()
            self.file = os.open(
                self.context.path(f"tallies/{self.name}.now"), os.O_WRONLY | os.O_CREAT
            )
        os.pwrite(self.file, json.dumps(to_json(self.moment)).encode().ljust(MOMENT_SIZE), 0)

    def compile(self, text: str, path: str) -> types.CodeType:
        tree = syntax.parse(text, path)
        if self.on_cpu and without_gpu.MENTIONS_GPU.search(text):
            before = ast.dump(tree)
            pretend = self.job.script.pretend_gpu
            tree = ast.fix_missing_locations(without_gpu.WithoutGpu("'cpu'", pretend).visit(tree))
            # One that asks whether there is a GPU, or is told to use the CPU, has its own way of
            # doing without.
            is_told = without_gpu.names_cpu(self.job.script.args)
            does_without = is_told or (not pretend and PythonNames(text).mentions("is_available"))
            self.tally.device_changed |= ast.dump(tree) != before and not does_without
        return compile(tree, path, "exec", dont_inherit=True)

    def watch(self, torch: Any) -> None:
        from .. import torch_private
        from ..sides.generated import GeneratedCode
        from ..sides.generators import seed_everything
        from ..sides.settings import apply_shared
        from ..torch_private import shortcuts
        from ..torch_private.entry_points import EntryPoints
        from .watcher import Watcher

        def use_caches(module: object) -> None:
            if not self.context.stock:
                shortcuts.install()
                shortcuts.keep_graph_caches_in(self.context.path("graphs"))

        torch_private.before_saving(self.linked_files.before_writing).start()
        if self.job.judges:
            self.reads.follow_torch(torch)
        apply_shared(self.job.settings)
        seed_everything(0)
        self.hooks.after("numpy.random", lambda module: module.seed(0))
        if self.on_cpu:
            without_gpu.load_onto_cpu(torch)
        torch_private.clear_counters()
        code = GeneratedCode(self.context.path("output_code.py"))
        self.watcher = Watcher(self.job, self, code, self.join_whole_run())
        torch_private.overhear_generated_code(self.watcher.note_generated_code)
        for name, patch in EntryPoints(self.watcher).interceptor().patches().items():
            self.hooks.after(name, patch)
        self.hooks.after(shortcuts.COMPILER, use_caches)
        # Inductor fixes the place of its precompiled headers when this is imported.
        toolchain = str(shortcuts.toolchain_folder())
        self.hooks.around[shortcuts.CODECACHE] = lambda: mock.patch.object(
            tempfile, "tempdir", toolchain
        )
        if self.job.device == devices.INTERPRETER:
            torch_private.interpret_triton()
            torch_private.clear_counters()

    def join_whole_run(self) -> WholeRun | None:
        from ..whole_runs.whole_run import WholeRun, note_training_of_child

        if self.job.part is None:
            return None
        if self.name == "main":
            return WholeRun(self.job.part, self.context, self.job.device)
        note_training_of_child(self.job.part, self.context)
        return None

    def leave_out_test(self) -> None:
        self.tally.tests_left_out += 1

    def compiling(self) -> Any:
        return self.reads.paused() if self.job.judges else contextlib.nullcontext()


def read_job() -> tuple[WatchScript, Context]:
    job, context = protocol.read_job(Path(os.environ[JOB]))
    assert isinstance(job, WatchScript)
    return job, context


def watch_child() -> None:
    """Called as each Python starts that inherits the script's environment, torch's own helpers
    included.
    """
    job, context = read_job()
    program = os.path.abspath(sys.argv[0])
    if program == str(BOOT):
        return
    # The file may be a notebook, or have the strings that this run is to do without.
    if program == job.script.path:
        os.execv(sys.executable, [sys.executable, str(BOOT), "script", AS_CHILD, *sys.argv[1:]])
    process = Process(job, context, str(os.getpid()))
    run_path = runpy.run_path

    def run_script(path: Any, init_globals: Any = None, run_name: Any = None) -> dict[str, object]:
        """This is how multiprocessing runs the script again."""
        if os.path.abspath(path) != job.script.path:
            return run_path(path, init_globals, run_name)
        module = types.ModuleType(run_name)
        module.__file__ = path
        main.use_text(job.script)
        sys.modules[run_name] = module
        exec(process.compile(job.script.text, path), vars(module))
        return vars(module)

    runpy.run_path = run_script  # type: ignore[assignment]


def restart_for_variables(process: Process) -> None:
    """Torch reads its variables as it is imported, which here it was before the script could set
    them.
    """
    variables = dict(os.environ)
    warm = "torch" in sys.modules

    def hear(event: str, details: tuple[Any, ...]) -> None:
        if (
            event == "os.putenv"
            and flags.READ_AT_IMPORT.match(os.fsdecode(details[0]))
            and not process.moment.calls
        ):
            frame: Any = sys._getframe(1)
            while frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
                frame = frame.f_back
            if is_users(frame.f_globals) and process.name == "main":
                os.write(1, b"[started again, so that torch sees this variable]\n")
                os.execve(sys.executable, [sys.executable, str(BOOT), "script"], variables)

    if warm:
        sys.addaudithook(hear)


def run_main() -> NoReturn:
    job, context = read_job()
    atexit._clear()  # noqa: SLF001  # What is registered so far is the parent's.
    process = Process(job, context, "main")
    restart_for_variables(process)
    write_atomically(context.path("site/sitecustomize.py"), SITECUSTOMIZE)
    os.environ["PYTHONPATH"] = str(context.path("site"))
    args = without_gpu.on_cpu(job.script.args) if process.on_cpu else job.script.args
    process.tally.device_changed = args != job.script.args
    os.chdir(os.path.dirname(job.script.path))
    run_to_end(process, args)


def run_again() -> NoReturn:
    """Runs the script again in a new interpreter."""
    if sys.argv[2:3] == [AS_CHILD]:
        run_to_end(Process(*read_job(), str(os.getpid())), sys.argv[3:])
    run_main()


def launch_ranks(process: Process, args: list[str], ranks: int) -> int:
    """Returns the exit status. How the first rank to fail ended counts as the script's ending."""
    with process.compiling():
        failed = run_ranks(process.job.script.path, args, ranks)
    if failed is None:
        return 0
    if failed.returncode < 0:
        message = f"a rank terminated with signal {signal.Signals(-failed.returncode).name}"
        process.tally.failure = Failure("ChildFailedError", message)
        return 1
    with contextlib.suppress(FileNotFoundError):
        saved = process.context.path(f"tallies/{failed.pid}.json").read_bytes()
        process.tally.failure = from_json(Tally, json.loads(saved)).failure
    return failed.returncode


def run_to_end(process: Process, args: list[str]) -> NoReturn:
    script = process.job.script
    namespace = main.become_main(script, args)
    process.mark()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # So that its output is in order.
    if script.ranks and process.name == "main":
        status = launch_ranks(process, args, script.ranks)
    else:
        status = execute_script(process, namespace)
    if hasattr(process, "watcher"):
        process.watcher.finish()
    process.save()
    exit_as_python_does(status)


def execute_script(process: Process, namespace: dict[str, object]) -> int:
    """Returns its exit status."""
    script = process.job.script
    try:
        exec(process.compile(script.text, script.path), namespace)
        moments = process.context.path("tallies").glob("*.now")
        if process.name == "main" and not any(
            json.loads(path.read_bytes())["calls"] for path in moments
        ):
            main.run_tests_or_main(namespace, process.leave_out_test)
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        if status:
            process.tally.failure = describe_error(exit)
        if isinstance(exit.code, str):
            print(exit.code, file=sys.stderr)
        return status
    except BaseException as error:
        process.tally.failure = describe_error(error)
        print(OWN_FRAMES.sub("", traceback.format_exc()), file=sys.stderr)
        return 1
    return 0


def exit_as_python_does(status: int) -> NoReturn:
    """This process is a fork, and must not return into its parent's code."""
    others: list[threading.Thread | BaseProcess] = [
        *threading.enumerate(),
        *multiprocessing.active_children(),
    ]
    for other in others:
        if not other.daemon and other is not threading.current_thread():
            other.join()
    atexit._run_exitfuncs()  # noqa: SLF001
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status & 0xFF)


def watch_script(job: WatchScript, context: Context) -> None:
    os.environ[JOB] = context.folder
    run_main()
