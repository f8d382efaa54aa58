"""Picking the kernel to show out of all the code that a cell generated."""

import re

from ..core.evidence import Output

MODULE = re.compile(r"^# Generated in call \d+\.\n", re.M)
EVENT = re.compile(r"^# Call (\d{1,9}) (?:runs module (\d{1,9})|raises)\.$", re.M)
KERNEL = re.compile(r"^(\w+) = async_compile\.\w+\(.*?'''.*?'''.*?\)$", re.M | re.S)
TRITON_KERNEL = re.compile(r"^@triton\.jit\ndef ([^\W_]\w*)\(.*\n(?:(?: .*)?\n)*", re.M)
KERNEL_LIMIT = 6_000


def code_of_call(code: str, call: int | None) -> str:
    """The modules that this call ran, whichever call compiled them; with no call given, the last one's."""
    modules = dict(enumerate(MODULE.split(code)[1:], 1))
    events = [(int(number) - 1, int(module or 0)) for number, module in EVENT.findall(code)]
    latest = max((number for number, _ in events if call is None or number <= call), default=None)
    return "".join(modules.get(module, "") for number, module in events if number == latest)


def kernel_of(code: str | None, operators: list[str], fault: Output | None) -> str | None:
    """The kernel that is named after most of the operators; with no kernel, the calls that run instead.

    A crash has no fault. For it, and for a wrong gradient, the later of two such kernels is the likelier.
    """
    code = code_of_call(code or "", fault.call if fault else None)
    order = 1 if fault and fault.role != "gradient" else -1
    if kernels := (list(TRITON_KERNEL.finditer(code)) or list(KERNEL.finditer(code)))[::order]:
        text = max(kernels, key=lambda kernel: sum(name.strip("_") in kernel[1] for name in operators))[0].rstrip()
    else:
        text = "".join(re.findall(r"^ *def call\(.*?^ *return [^\n]*", code, re.M | re.S)[::order][:1])
    if len(text) > KERNEL_LIMIT:
        return f"{text[:KERNEL_LIMIT].rpartition(chr(10))[0]}\n// [cut short]"
    return text or None
