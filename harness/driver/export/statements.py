"""The statements of a script: make the inputs, run each side, and compare.

Where neither side changes anything, both are called on the same inputs. Otherwise a function `run`
makes them anew for each.
"""

import ast
from dataclasses import replace

from ...core import flags, syntax
from ...core.jobs import SpelledCall
from ...core.python_names import PythonNames
from . import assertions, calls
from .draft import INNER_NAMES, Draft, Precaution


def compiled(draft: Draft, function: str) -> str:
    if not draft.compiles:
        return function
    own_backend = "BACKEND" if PythonNames(draft.cell.bundle.code).defines("BACKEND") else None
    return flags.compile_call(draft.cell.settings, function, own_backend)


def seeding(draft: Draft) -> list[str]:
    seed = draft.cell.bundle.meta.seed
    names = PythonNames(draft.cell.bundle.code)
    others = [module for module in ("random", "numpy.random") if names.uses(module)]
    lines = [
        line for module in others for line in (f"import {module}", f"{module}.seed({seed % 2**32})")
    ]
    return [f"torch.manual_seed({seed})", *lines] if draft.is_seeded else lines


def plain_function(draft: Draft) -> str | None:
    """The program's own name, where no model has to be built."""
    spelled = draft.spelled
    construction = draft.model.construction
    is_name = isinstance(syntax.parse_expression(construction), ast.Name | ast.Attribute)
    has_state = (
        spelled.is_module
        or spelled.weights
        or draft.resets
        or any(call.state for call in spelled.calls)
    )
    parts = [
        draft.check.observed,
        *spelled.tensors,
        *(f"{call.args}, {call.kwargs}" for call in spelled.calls),
    ]
    names_model = any("model" in calls.names_in(part) for part in parts)
    return construction if is_name and not has_state and not names_model else None


def building(draft: Draft) -> list[str]:
    return (
        []
        if plain_function(draft)
        else [f"model = {draft.model.construction}", *draft.spelled.weights]
    )


def can_share_state(draft: Draft) -> bool:
    """Whether both sides can be written as calls on the same inputs."""
    check = draft.check
    made = draft.spelled.calls
    changes_state = draft.is_random or draft.resets or any(call.state for call in made)
    needs_function = check.needs_float64 or check.may_be_absent or draft.model.names & INNER_NAMES
    has_plain_arguments = not any(calls.arguments_of(call).setup for call in made)
    has_one_mode = len({tuple(calls.contexts_of(call, draft)) for call in made}) == 1
    if changes_state or needs_function or not has_plain_arguments or not has_one_mode:
        return False
    if any(call.backward for call in made):
        has_one_result = len(made) == 1 and len(made[0].backward) == 1
        return (
            has_one_result
            and draft.spelled.sums
            and not check.compares
            and not calls.contexts_of(made[0], draft)
        )
    return calls.names_in(check.observed) == ["out"]


def with_shared_state(draft: Draft, in_test_case: bool) -> list[str]:
    *earlier, last = draft.spelled.calls
    function = plain_function(draft) or draft.spelled.entry
    setup = [*seeding(draft), *building(draft), *draft.spelled.tensors]
    observed = calls.backward_line(last, draft) if last.backward else draft.check.observed

    def side(callee: str) -> str:
        return calls.substituted(observed, {"out": f"{callee}({calls.arguments_of(last).text})"})

    if earlier:
        setup.append(f"compiled = {compiled(draft, function)}")
    lines = [f"compiled({calls.arguments_of(call).text})" for call in earlier]
    callee = "compiled" if earlier else compiled(draft, function)
    lines += assertions.ending(draft, side(function), side(callee), in_test_case)
    return [*setup, *([""] if setup else []), *calls.within(calls.contexts_of(last, draft), lines)]


def call_lines(
    draft: Draft, call: SpelledCall, arguments: calls.CallArguments, keeps_result: bool
) -> list[str]:
    expression = f"fn({arguments.text})"
    contexts = calls.contexts_of(call, draft)
    backward = [calls.backward_line(call, draft)] if call.backward else []
    before = [*calls.state_lines(call), *arguments.setup]
    if (
        backward
        and not (keeps_result or contexts)
        and calls.names_in(backward[0]).count("out") == 1
    ):
        return [*before, calls.substituted(backward[0], {"out": expression})]
    forward = [f"out = {expression}" if keeps_result or backward else expression]
    if draft.check.mode:
        forward.append(f"mode = {draft.check.mode}")
    return [*before, *calls.within(contexts, forward), *backward]


def returning(draft: Draft, observed: str) -> list[str]:
    if not draft.check.may_be_absent:
        return [f"return {observed}"] if draft.check.compares else []
    return [
        "try:",
        f"    result = {observed}",
        "except (LookupError, AttributeError, TypeError):",
        '    return "nothing"',
        "return result if isinstance(result, (int, float, str, "
        "type(None))) else type(result).__name__",
    ]


def running(draft: Draft) -> list[str]:
    """Every call of one side, and what it returns to be compared."""
    *earlier, last = draft.spelled.calls
    needed = calls.names_in(draft.check.observed) if draft.check.compares else []
    lines = []
    for call in earlier:
        lines += call_lines(
            draft, call, calls.arguments_of(call), keeps_result="previous_out" in needed
        )
        if call.backward and draft.spelled.is_module:
            lines.append("model.zero_grad()")
    if "previous_out" in needed:
        lines.append("previous_out = out")
    arguments = calls.arguments_of(last, draft.check.observed)
    lines += call_lines(draft, last, arguments, keeps_result="out" in needed)
    return [*lines, *returning(draft, calls.substituted(draft.check.observed, arguments.by_path))]


def with_fresh_state(draft: Draft, in_test_case: bool) -> list[str]:
    run = draft.name("run")
    entry = draft.spelled.entry
    changed = dict.fromkeys(name for names in draft.resets.values() for name in names)
    body = [f"global {', '.join(changed)}"] if changed else []
    body += [*seeding(draft), *draft.resets, *building(draft)]
    if function := plain_function(draft):
        parameter = "fn"
        eager = function
        candidate = compiled(draft, function)
    else:
        parameter = "use_compile"
        eager = "use_compile=False"
        candidate = "use_compile=True"
        body.append(f"fn = {compiled(draft, entry)} if use_compile else {entry}")
    body += draft.spelled.tensors
    if draft.is_random and draft.spelled.draws:
        body.append(f"torch.manual_seed({draft.cell.bundle.meta.seed})")

    parameters = f"{parameter}, dtype=None" if draft.check.needs_float64 else parameter
    definition = [f"def {run}({parameters}):", *calls.indented([*body, *running(draft)])]
    sides = assertions.ending(draft, f"{run}({eager})", f"{run}({candidate})", in_test_case)
    if draft.check.needs_float64:
        sides[0] = f"{draft.name('reference')} = {run}({eager}, dtype=torch.float64)"
    return [*definition, "", "", *sides]


def statements_of(draft: Draft, in_test_case: bool = False) -> list[str]:
    shares_state = "fresh state" in draft.omitted and can_share_state(draft)
    lines = (with_shared_state if shares_state else with_fresh_state)(draft, in_test_case)
    comparison = assertions.comparison(draft, in_test_case) if draft.check.compares else []
    return [*lines, *calls.waiting_lines(draft), *comparison]


def precautions_of(draft: Draft) -> list[Precaution]:
    """Returns the precautions that the script has, and that might go."""
    has_globals_to_keep = draft.spelled.draws or not draft.model.resets
    found: dict[Precaution, bool] = {
        "one thread": "threads" not in draft.cell.settings,
        "grad mode": any(call.grad in calls.GRAD_CONTEXTS for call in draft.spelled.calls),
        "fresh globals": not has_globals_to_keep,
    }
    barest = replace(draft, omitted=frozenset(name for name, applies in found.items() if applies))
    found["fresh state"] = can_share_state(barest)
    sides_get_equal_inputs = found["fresh state"] or not draft.check.compares
    found["seed"] = (
        draft.spelled.draws
        and not draft.is_random
        and draft.check.suits_other_inputs
        and sides_get_equal_inputs
    )
    return [name for name, applies in found.items() if applies]
