"""Simpler programs than a given one. Pure: the caller tries them, and a worker refuses those that
are not valid.

Each candidate has fewer statements, results or traits, or one more plain statement, so a search
through them ends.
"""

from collections.abc import Iterator
from dataclasses import replace

from ...core.programs import GeneratedProgram, Role, Statement, TensorSpec

Step = tuple[str, GeneratedProgram]  # A name for the change, and the program that it gives.
PLAIN_DTYPE = "float32"
# What stands in for a statement whose own operator does not matter.
PLAIN: dict[Role, str] = {"write": "{0}.add_(1)", "value": "{0} + 2", "view": "{0}[1:]"}


def is_plain(statement: Statement) -> bool:
    return statement.text == PLAIN[statement.role]


def memory_of(program: GeneratedProgram) -> dict[str, str]:
    """For each tensor, the one whose memory it is a view of, or itself."""
    owners = {name: program.inputs[0][0] if spec.view else name for name, spec in program.inputs}
    for statement in program.statements:
        if statement.target:
            owners[statement.target] = (
                owners[statement.operands[0]] if statement.role == "view" else statement.target
            )
    return owners


def pruned(program: GeneratedProgram, observed: list[str] | None = None) -> GeneratedProgram:
    """Returns the program without all that cannot reach the results or these tensors.

    By default, every input is observed.
    """
    owners = memory_of(program)
    needed = {*program.results, *(dict(program.inputs) if observed is None else observed)}
    kept: list[Statement] = []
    for statement in reversed(program.statements):
        is_seen_write = statement.target is None and owners[statement.operands[0]] in map(
            owners.get, needed
        )
        if is_seen_write or statement.target in needed:
            kept.insert(0, statement)
            needed.update(statement.operands)
    used = {*program.results, *(name for statement in kept for name in statement.operands)}
    used |= {owners[name] for name, spec in program.inputs if spec.view and name in used}
    return replace(
        program, inputs=[pair for pair in program.inputs if pair[0] in used], statements=kept
    )


def without(program: GeneratedProgram, statement: Statement) -> GeneratedProgram:
    return replace(
        program, statements=[other for other in program.statements if other is not statement]
    )


def bypassed(program: GeneratedProgram, statement: Statement) -> GeneratedProgram:
    """What read its result reads its first operand."""

    def renamed(names: list[str]) -> list[str]:
        return [statement.operands[0] if name == statement.target else name for name in names]

    rest = [
        replace(other, operands=renamed(other.operands))
        for other in without(program, statement).statements
    ]
    return replace(program, statements=rest, results=list(dict.fromkeys(renamed(program.results))))


def as_input(program: GeneratedProgram, statement: Statement) -> GeneratedProgram:
    assert statement.target and statement.result
    return replace(
        without(program, statement), inputs=[*program.inputs, (statement.target, statement.result)]
    )


def with_inputs(program: GeneratedProgram, **changes: str | None) -> GeneratedProgram:
    def changed(spec: TensorSpec) -> TensorSpec:
        return spec if spec.values is not None else replace(spec, **changes)  # type: ignore[arg-type]

    return replace(program, inputs=[(name, changed(spec)) for name, spec in program.inputs])


def with_plain_dtype(program: GeneratedProgram) -> GeneratedProgram:
    if all(spec.dtype == PLAIN_DTYPE or spec.values is not None for _, spec in program.inputs):
        return program
    statements = [
        replace(
            one, dtype=PLAIN_DTYPE, result=one.result and replace(one.result, dtype=PLAIN_DTYPE)
        )
        for one in program.statements
    ]
    return replace(with_inputs(program, dtype=PLAIN_DTYPE), statements=statements)


def alone(program: GeneratedProgram, statement: Statement) -> GeneratedProgram:
    """Returns this one statement, with inputs in place of all that it reads."""
    specs = dict(program.inputs)
    specs.update(
        {one.target: one.result for one in program.statements if one.target and one.result}
    )
    inputs = [(name, replace(specs[name], view=None)) for name in dict.fromkeys(statement.operands)]
    return replace(
        program,
        inputs=inputs,
        statements=[statement],
        results=[statement.target] if statement.target else [],
    )


def quicker(program: GeneratedProgram) -> Iterator[Step]:
    yield "one call", replace(program, resized=None)
    yield "no backward", replace(program, backward=False)


def shorter(program: GeneratedProgram) -> Iterator[Step]:
    """Yields shorter programs, from the last statement on, since cutting there removes most."""
    for result in program.results if len(program.results) > 1 else ():
        yield f"only {result}", pruned(replace(program, results=[result]), observed=[])
    for result in program.results:
        yield (
            f"no {result}",
            pruned(
                replace(program, results=[other for other in program.results if other != result])
            ),
        )
    for statement in reversed(program.statements):
        if statement.target is None:
            yield f"no {statement}", pruned(without(program, statement))
            continue
        if statement.target not in program.results:
            yield f"given {statement.target}", pruned(as_input(program, statement))
        yield f"past {statement.target}", pruned(bypassed(program, statement))


def with_plainer_inputs(program: GeneratedProgram) -> Iterator[Step]:
    yield "no aliases", with_inputs(program, view=None)
    yield "contiguous", with_inputs(program, layout=None)
    yield "plain dtype", with_plain_dtype(program)


def with_plainer_statements(program: GeneratedProgram) -> Iterator[Step]:
    """An operator that a plain one can stand in for has no part in the cause."""
    for statement in program.statements:
        plain = replace(
            statement,
            operator=statement.role,
            text=PLAIN[statement.role],
            operands=statement.operands[:1],
        )
        statements = [plain if one is statement else one for one in program.statements]
        yield f"plain {statement}", pruned(replace(program, statements=statements))


def simpler(program: GeneratedProgram) -> list[Step]:
    kinds = (quicker, shorter, with_plainer_inputs, with_plainer_statements)
    steps = (step for kind in kinds for step in kind(program))
    return [
        (change, candidate)
        for change, candidate in steps
        if candidate.statements and candidate != program
    ]
