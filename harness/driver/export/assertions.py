"""The statements with which a script ends.

They fail while the bug is there, and pass once it is fixed.
"""

import builtins

from .draft import Draft


def tolerances(draft: Draft, in_test_case: bool) -> str:
    check = draft.check
    options = "" if check.bound is None else f", rtol=0, atol={check.bound:g}"
    return f"{options}, equal_nan=True" if check.equal_nan and not in_test_case else options


def aggregate(draft: Draft, in_test_case: bool) -> list[str]:
    check = draft.check
    actual, expected, reference, error = map(
        draft.name, ("actual", "expected", "reference", "error")
    )
    statistic = check.statistic.replace("actual", actual).replace("reference", reference)
    lines = [] if check.needs_float64 else [f"{reference} = {expected}.double()"]
    lines += [
        f"{error} = {statistic}.item()",
        "# The limit is the most that rounding explains for these inputs.",
    ]
    if in_test_case:
        return [*lines, f"self.assertLessEqual({error}, {check.bound:g})"]
    return [
        *lines,
        f'assert {error} <= {check.bound:g}, f"the error of the whole result is {{{error}:.2g}}"',
    ]


def comparison(draft: Draft, in_test_case: bool) -> list[str]:
    check = draft.check
    if check.kind == "aggregate":
        return aggregate(draft, in_test_case)
    actual = draft.name("actual") + check.index
    expected = draft.name("expected") + check.index
    if check.kind == "equal" and not in_test_case:
        return [
            f'assert {actual} == {expected}, f"compiled gives {{{actual}}}, '
            f'eager gives {{{expected}}}"'
        ]
    function = "self.assertEqual" if in_test_case else "torch.testing.assert_close"
    remark = ["# atol is the most that rounding explains for these inputs."] if check.bound else []
    return [*remark, f"{function}({actual}, {expected}{tolerances(draft, in_test_case)})"]


def both_must_raise(draft: Draft, eager: str, compiled: str, in_test_case: bool) -> list[str]:
    """The compiler may wrap the exception in one of its own."""
    raises = "self.assertRaises" if in_test_case else "unittest.TestCase().assertRaises"
    exception = draft.check.exception if hasattr(builtins, draft.check.exception) else "Exception"
    return [
        f"with {raises}({exception}):",
        f"    {eager}",
        f"with {raises}(Exception):",
        f"    {compiled}",
    ]


def ending(draft: Draft, eager: str, compiled: str, in_test_case: bool) -> list[str]:
    """`eager` and `compiled` are the expressions that run each side."""
    check = draft.check
    if check.kind == "accepted":
        return both_must_raise(draft, eager, compiled, in_test_case)
    if check.compares:
        return [f"{draft.name('expected')} = {eager}", f"{draft.name('actual')} = {compiled}"]
    what = f"raises {check.exception}" if check.kind == "exception" else "kills the process"
    return [f"{eager}  # Eager works.", f"{compiled}  # This {what}."]
