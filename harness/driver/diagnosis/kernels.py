"""Picking the kernel to show out of all the code that a cell generated."""

import itertools
import re

from ...core.evidence import Output

MODULE = re.compile(r"^# Generated in call \d+\.\n", re.M)
EVENT = re.compile(r"^# Call (\d{1,9}) (?:runs module (\d{1,9})|raises)\.$", re.M)
KERNEL = re.compile(r"^(\w+) = async_compile\.\w+\(.*?'''.*?'''.*?\)$", re.M | re.S)
TRITON_KERNEL = re.compile(r"^@triton\.jit\ndef ([^\W_]\w*)\(.*\n(?:(?: .*)?\n)*", re.M)
# A line that writes to memory, or that opens a kernel or a loop.
OUTLINE = re.compile(
    r"store\w*\(|atomic_add|^\s*\w+\[.*\] [-+*]?= |^\s*(for|if)\b|^\w|^@|\bkernel\("
)
KERNEL_LIMIT = 7_500
LINES_BEFORE_A_STORE = (40, 20, 10, 5, 2, 0)


def code_of_call(code: str, call: int | None) -> str:
    """The modules that this call ran, whichever call compiled them; with no call given, the last
    one's.
    """
    modules = dict(enumerate(MODULE.split(code)[1:], 1))
    events = [(int(number) - 1, int(module or 0)) for number, module in EVENT.findall(code)]
    latest = max((number for number, _ in events if call is None or number <= call), default=None)
    return "".join(modules.get(module, "") for number, module in events if number == latest)


def around_stores(lines: list[str], before: int, marker: str) -> str:
    stores = [number for number, line in enumerate(lines) if OUTLINE.search(line)]
    kept = {number for store in stores for number in range(store - before, store + 1)}
    runs = itertools.groupby(enumerate(lines), lambda entry: entry[0] in kept)
    shown = []
    for is_kept, run in runs:
        shown += [line for _, line in run] if is_kept else [marker]
    return "\n".join(shown)


def shortened(kernel: str) -> str:
    """A wrong value reaches memory through a store, so those stay, with as much as fits of what
    leads to them.
    """
    if len(kernel) <= KERNEL_LIMIT:
        return kernel
    is_cpp = 'extern "C"' in kernel
    lines = [
        re.sub(r"^(?:    )+", lambda indent: " " * (len(indent[0]) // 4), line)
        for line in kernel.splitlines()
    ]
    marker = "// ..." if is_cpp else "# ..."
    versions = (
        "\n".join(lines),
        *(around_stores(lines, before, marker) for before in LINES_BEFORE_A_STORE),
    )
    last_stores = marker + "\n" + versions[-1][-KERNEL_LIMIT:].partition("\n")[2]
    return next((version for version in versions if len(version) <= KERNEL_LIMIT), last_stores)


def kernel_of(code: str | None, operators: list[str], fault: Output | None) -> str | None:
    """The kernel that is named after most of the operators; with no kernel, the calls that run
    instead.

    A crash has no fault. For it, and for a wrong gradient, the later of two such kernels is the
    likelier.
    """
    code = code_of_call(code or "", fault.call if fault else None)
    order = 1 if fault and fault.role != "gradient" else -1
    if kernels := (list(TRITON_KERNEL.finditer(code)) or list(KERNEL.finditer(code)))[::order]:
        text = max(
            kernels, key=lambda kernel: sum(name.strip("_") in kernel[1] for name in operators)
        )[0].rstrip()
    else:
        text = "".join(
            re.findall(r"^ *def call\(.*?^ *return [^\n]*", code, re.M | re.S)[::order][:1]
        )
    return shortened(text) or None
