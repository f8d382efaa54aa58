"""The title of an issue: the backend, the device, the operator, the dtype and the symptom."""

from ...core.evidence import Output
from ...core.flags import AOT_INDUCTOR, is_hand_written
from ...core.words import count, listing, signal_name
from ..results.record import Record

NAMED_OPERATORS = 4
MOST_OPERATORS = 12  # With more, the title names the repro.
COMMON_OPERATORS = (
    "add",
    "sub",
    "mul",
    "div",
    "to",
    "view",
    "reshape",
    "transpose",
    "permute",
    "getitem",
    "contiguous",
)
WRONG_VALUE = {
    "output": "returns a wrong value",
    "gradient": "gives a wrong gradient",
    "input": "leaves a wrong value in its input",
    "state": "leaves a wrong value in the model's state",
}
NAN = {"output": "returns NaN", "gradient": "gives a NaN gradient"}
MISMATCHES = {
    "shape": "gives the wrong shape",
    "dtype": "gives the wrong dtype",
    "traits": "gives the wrong device, layout or requires_grad",
    "aliasing": "changes which tensors share memory",
    "distribution": "draws random numbers from the wrong distribution",
    "mask": "uses other random numbers in backward than in forward",
    "exception": "does not raise as eager does",
    "graph": "loses the graph of a gradient",
    "mode": "leaves a global mode changed",
    "memory": "reads or writes outside a tensor",
}


def symptom_of_fault(fault: Output) -> str:
    differences = fault.differences
    if differences and differences.nan[1] > differences.nan[0] and fault.role in NAN:
        return NAN[fault.role]
    return MISMATCHES.get(fault.kind, WRONG_VALUE[fault.role])


def symptom(record: Record) -> str:
    if record.verdict == "diverges":
        return (
            symptom_of_fault(record.evidence.faults[0])
            if record.evidence.faults
            else "differs from eager"
        )
    key = record.failure_key
    if key.exception:
        return f"raises {key.exception}"
    killer = signal_name(key.status)
    return f"crashes with {killer}" if killer else "ends the process"


def backend_of(record: Record) -> str:
    if record.settings.get("candidate") == AOT_INDUCTOR:
        return "aotinductor"
    if is_hand_written(record.settings):
        return "kernel"
    backend = str(record.settings.get("backend", "inductor"))
    return "dynamo" if backend == "eager" else backend


def program_of(operators: list[str], name: str) -> str:
    """Of many operators, those that nearly every program has say least."""
    distinct = list(dict.fromkeys(operators))
    if not distinct or len(distinct) > MOST_OPERATORS:
        return f"`{name}`"
    if len(distinct) > NAMED_OPERATORS:
        distinct.sort(key=COMMON_OPERATORS.__contains__)
    first, *others = (f"`{operator}`" for operator in distinct)
    if len(others) >= NAMED_OPERATORS:
        others = [
            *others[: NAMED_OPERATORS - 2],
            count(len(others) - NAMED_OPERATORS + 2, "more operator"),
        ]
    return f"{first} with {listing(others)}" if others else first


def dtype_of(record: Record) -> str:
    if record.dtype != "native":
        return record.dtype
    dtypes = record.evidence.eager.dtypes if record.evidence.eager else []
    return listing([dtype for dtype in dtypes if "float" in dtype] or dtypes)


def title_of(record: Record, backend: str, operators: list[str], dtype: str, what: str) -> str:
    on_dtype = f" on {dtype}" if dtype else ""
    return f"[{backend}][{record.device}] {program_of(operators, record.repro)}{on_dtype} {what}"
