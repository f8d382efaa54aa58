"""All that is known of one cell's run. The worker measures it, the judge reads it, and results
store it.

Field names are the keys of `--json` and of stored results: add to them, and never rename one. A
figure is None where it is not finite, which JSON cannot say.
"""

import enum
from dataclasses import dataclass, field, replace
from typing import Literal, Optional, Union

from .serial import FLAT
from .variants import Variants
from .verdict import Verdict

Role = Literal["output", "gradient", "input", "state"]
Limit = Literal["time", "memory"]
MismatchKind = Literal[
    "shape",
    "dtype",
    "value",
    "traits",
    "aliasing",
    "distribution",
    "mask",
    "exception",
    "graph",
    "mode",
    "memory",
]
AggregateTest = Literal["rms", "scale", "offset", "spread"]
LimitationKind = Literal[
    "eager_fallback",
    "device",
    "size",
    "ranks",
    "calls",
    "modules",
    "python",
    "gradients",
    "configurations",
    "variants",
    "random_numbers",
    "recording",
    "results",
    "bound",
]


class Stage(enum.Enum):
    """What a job is doing. It is noted beforehand, so it also tells where a dead process died."""

    START = "start"
    SETUP = "setup"
    LOAD = "load"
    EAGER = "eager"
    COMPILED = "compiled"
    AFTER_EAGER_RAISED = "after eager raised"  # The compiled run of a program that fails in eager.
    JUDGE = "judge"
    DONE = "done"


@dataclass(frozen=True)
class Failure:
    """An exception, named by its innermost cause."""

    type: str
    message: str = ""
    function: str = ""
    traceback: str = ""
    # The program's own strings in these texts. They are concealed, and this is dropped, once it has
    # been judged.
    private: Optional[list[str]] = None
    # Whether it began in our code that stands between a program and torch.
    is_of_our_hooks: Optional[bool] = None


@dataclass(frozen=True)
class Death:
    """How a process ended that left no answer."""

    status: Optional[int]  # Negative for a signal.
    log: str = ""
    killed_for: Optional[Limit] = None
    after: Optional[float] = None  # Seconds.
    # The machine's or our own failure, which kept the job from running.
    trouble: Optional[str] = None
    # The type of the exception with which the same call ends in eager.
    eager_raises: Optional[str] = None


@dataclass(frozen=True)
class Mismatch:
    """A difference in something other than numbers."""

    kind: MismatchKind
    eager: str
    compiled: str
    # What the result shares memory with, on the side that says "shared".
    other: Optional[str] = None


@dataclass(frozen=True)
class Aggregate:
    """A test of a result as a whole, which it failed."""

    test: AggregateTest
    value: float
    bound: float


@dataclass(frozen=True)
class Element:
    index: list[int]
    eager: str
    compiled: str
    reference: Optional[str]
    bound: Optional[float]


@dataclass(frozen=True)
class Bounds:
    """A result against its envelope."""

    unexplained: int  # Elements beyond rounding.
    open: int  # Differing elements that the program leaves undefined.
    bound: Optional[float]  # The largest of any element.
    typical_bound: Optional[float]
    rms_bound: Optional[float]
    aggregate: Optional[Aggregate]
    worst: Optional[Element] = None
    # Of the largest fault, against its element or the result's RMS, whichever is larger.
    size: Optional[float] = None
    # The smallest relative error of the whole result that would not have passed.
    resolution: Optional[float] = None
    # Further from both eager and float64 than last digits, and its bound is wider than those.
    suspect: bool = False
    # In float64 it is as good as zero, so eager's own is all rounding error.
    vanishes: bool = False
    replayed: bool = True  # False: the bound is a rule of thumb.
    undefined: Optional[str] = None  # Which operator leaves elements open, and why.
    # True where `unexplained` was counted in a part of a large result.
    estimated: Optional[bool] = None


@dataclass(frozen=True)
class Differences:
    """Plain figures, for two results of one shape and dtype."""

    elements: int
    differing: int
    max_abs: Optional[float]
    max_rel: Optional[float]
    magnitude: Optional[float]  # The RMS of eager's values.
    spread: Optional[float]
    rms_difference: Optional[float]
    nan: tuple[int, int]  # In eager, and compiled.
    inf: tuple[int, int]
    eager_error: Optional[float] = None  # RMS, against float64.
    compiled_error: Optional[float] = None
    outside_tolerance: Optional[int] = None

    @property
    def alike_finite(self) -> bool:
        return self.nan[0] == self.nan[1] and self.inf[0] == self.inf[1]


@dataclass(frozen=True)
class StockChecks:
    """What the two checks that maintainers ask for say, at their defaults.

    They decide nothing here.
    """

    assert_close: Optional[bool]
    same: Optional[bool]


@dataclass(frozen=True)
class Output:
    """One thing that a caller can see after one call."""

    call: int
    path: str
    role: Role
    differs: bool
    only_open: bool
    mismatch: Optional[Mismatch]
    note: Optional[str]  # Why a difference was let pass without comparing values.
    step: Optional[str]  # The discontinuous operator before it.
    type: str = ""
    is_index: bool = False
    # Its form differs as rounding can make it, so its values could not be set side by side.
    uncompared: bool = False
    checks: Optional[StockChecks] = field(default=None, metadata=FLAT)
    bounds: Optional[Bounds] = field(default=None, metadata=FLAT)
    differences: Optional[Differences] = field(default=None, metadata=FLAT)

    @classmethod
    def of_mismatch(cls, call: int, path: str, role: Role, mismatch: Mismatch) -> "Output":
        return cls(
            call, path, role, differs=True, only_open=False, mismatch=mismatch, note=None, step=None
        )

    @property
    def is_fault(self) -> bool:
        is_out_of_bounds = self.bounds and (self.bounds.unexplained or self.bounds.aggregate)
        return bool(self.mismatch or is_out_of_bounds)

    @property
    def kind(self) -> str:
        return self.mismatch.kind if self.mismatch else "values"


@dataclass(frozen=True)
class Problems:
    """Why a part of the check could not be made."""

    replays: Optional[str] = None
    reference: Optional[str] = None
    failed_replays: Optional[str] = None

    @property
    def first(self) -> Optional[str]:
        return self.replays or self.reference or self.failed_replays


@dataclass(frozen=True)
class Comparison:
    # Faults first, then other differences. A long list is cut; the counts are whole.
    outputs: list[Output]
    observed: int
    differing_outputs: int
    faulty_outputs: int
    open_outputs: int
    outside_tolerance: Optional[int]
    eager_error_norm: Optional[float]
    unobserved: list[str] = field(default_factory=list)
    eager_repeats: bool = True
    replays: int = 0
    problems: Problems = Problems()
    overflows: bool = False
    other_strides: Optional[list[str]] = None  # The results that have them. That is no fault.
    coarsest: Optional[float] = None  # The largest resolution of any result.
    largest_fault: Optional[float] = None  # The largest size.

    @classmethod
    def of_faults(cls, faults: list[Output]) -> "Comparison":
        """Where nothing else was compared."""
        count = len(faults)
        return cls(
            faults,
            count,
            count,
            count,
            open_outputs=0,
            outside_tolerance=None,
            eager_error_norm=None,
        )


@dataclass(frozen=True)
class Answer:
    """Eager's results in brief, so that two releases can be compared without
    keeping their tensors.
    """

    digest: str
    form: str  # Covers all but finite numbers.
    norm: float
    # Random projections. The RMS distance of two estimates that of the numbers.
    sketch: list[float]


@dataclass(frozen=True)
class EagerRun:
    calls: int
    dtypes: list[str]
    devices: list[str]
    random: bool
    fallback_random: bool
    tf32: Optional[dict[str, bool]]
    eager_answer: Optional[Answer]  # None in the library, which keeps no results.
    is_training: bool = False
    has_marks: bool = False  # Whether an input is marked dynamic or static.
    ran_kernels: bool = False  # Whether inductor's code ran on this side too.


@dataclass(frozen=True)
class Limitation:
    """One way in which what was compared falls short of the user's program."""

    kind: LimitationKind
    text: str  # Whole sentences.


@dataclass(frozen=True)
class GraphBreak:
    place: str  # The name of a file, and a line.
    cause: str  # In dynamo's words.


@dataclass(frozen=True)
class CompiledShare:
    """The operators of a compiled call that ran in graphs, and those that ran in eager between
    them.
    """

    operators: int
    eager_operators: int
    layers: int  # Linear layers and convolutions, which are among the operators.
    eager_layers: int
    breaks: list[GraphBreak]  # Those after which most ran in eager.

    @property
    def all_operators(self) -> int:
        return self.operators + self.eager_operators


@dataclass(frozen=True)
class Proof:
    """A candidate's word on whether it, and not eager, produced the other side."""

    engaged: bool = True  # It handled the program at all, so a difference is its doing.
    lacking: Optional[str] = None  # Why agreement would prove nothing.
    caveat: Optional[str] = None
    whole: bool = True  # False where some calls ran in eager.
    share: Optional[CompiledShare] = None


@dataclass(frozen=True)
class Compilation:
    """What torch.compile did, for reports. The judge reads only the Proof."""

    code_digest: Optional[str]
    graphs: int = 0
    frames: int = 0
    suppressed_errors: bool = False
    graph_breaks: int = 0
    fallback_frames: int = 0
    recompile_limit: bool = False
    break_reasons: list[str] = field(default_factory=list)
    passes: dict[str, int] = field(default_factory=dict)
    kernels: int = 0
    library_calls: list[str] = field(default_factory=list)
    launches: Optional[int] = None  # Of Triton kernels, where the interpreter runs them.


@dataclass(frozen=True)
class WideRun:
    """Both sides again in float64, which a logic error survives and rounding does not."""

    outcome: Literal["agrees", "differs", "unclear", "failed"]
    detail: Optional[str] = None


@dataclass(frozen=True)
class ModulesApart:
    """One module of each kind, compiled and judged by itself."""

    kinds: int
    resolution: Optional[float] = None  # The largest, where all of them pass.
    failing: Optional[str] = None  # The class of one that diverges.
    problem: Optional[str] = None  # Why it decides nothing.


@dataclass(frozen=True)
class GeneratorTest:
    """The candidate's own random numbers, which the main comparison replaces with eager's."""

    runs: int
    # Whether forward and backward use one draw. None: it could not be tested.
    same_mask: Optional[bool]
    problem: Optional[str] = None
    # The replacement failed, which may be all that the comparison's faults show.
    other_draws: bool = False


@dataclass(frozen=True)
class Rewrite:
    """A candidate that is another program, and not this one compiled."""

    # Whether replays of the candidate itself explain the faults beyond doubt.
    own_rounding: bool = False
    # The least accurate result, where every fault is a matter of accuracy.
    path: Optional[str] = None
    factor: float = 0.0  # Its RMS error against float64, over the reference's.
    # The reference errs less than one rounding there, which then takes its place.
    exact: bool = False
    # Those replays cover the faults, but are too coarse to be sure.
    may_be_own_rounding: Optional[bool] = None
    # Nobody asked for its gradients. They cancel more than results do, so any loss by its own
    # rounding is allowed.
    has_implied_gradients: Optional[bool] = None
    raised_itself: Optional[bool] = None  # Its RuntimeError came from none of torch's operators.
    # With which of its autotune configurations this happens, in sentences.
    configuration: Optional[str] = None
    # The given input was too large, so all is about a smaller one. That counts only where variants
    # do.
    scaled_down: Optional[Literal["as a variant", "without variants"]] = None


@dataclass(frozen=True)
class Losses:
    """A training run's loss at each step."""

    path: str
    free: bool  # Each side went on from its own state. Otherwise both had eager's at every step.
    eager: list[Optional[float]]
    compiled: list[Optional[float]]
    band: list[Optional[float]]  # How far from eager rounding alone takes it.


@dataclass(frozen=True)
class Ending:
    """How one run of a script ended."""

    status: Optional[int]
    failure: Optional[Failure] = None  # What it did not catch.
    lines: list[int] = field(default_factory=list)  # The script's own in that traceback.

    def is_like(self, other: Optional["Ending"]) -> bool:
        return other is not None and self.outline == other.outline

    @property
    def outline(self) -> object:
        return self.status, self.failure and self.failure.type, self.lines


@dataclass(frozen=True)
class ScriptRun:
    """A script as it was written, with each compiled call judged live.

    Further runs are made only where they decide.
    """

    ending: Ending
    output: str = ""
    calls: int = 0
    judged: int = 0
    compiled: int = 0  # Objects, called or not.
    # Why calls or their gradients could not be judged.
    unjudged: list[str] = field(default_factory=list)
    fallback_random: bool = False
    device_changed: bool = False
    # Variables that it asked for, and the user has, and it lacked.
    withheld: list[str] = field(default_factory=list)
    unrecorded: Optional[str] = None  # Why bundles do not hold all of its calls.
    without_compiler: Optional[Ending] = None
    unwatched: Optional[Ending] = None  # With the compiler, and nothing judged or imposed.
    # With the compiler, and eager's numbers in place of the judged ones.
    with_eager_values: Optional[Ending] = None
    with_other_random_numbers: Optional[Ending] = None  # Without the compiler.
    # Whether it ended on a write that its private view could not take.
    write_refused: Optional[bool] = None
    tests_left_out: Optional[int] = None  # They need fixtures.
    # A call that differs from its copy even with the compiler off.
    differs_from_copy: Optional[str] = None
    tested_generator: Optional[bool] = None  # Whether inductor's own random numbers were tested.
    failing_call: Optional[int] = None  # From 1: the latest call when a failure was seen.
    # Where the cell's verdict is its bundle's, the script's own.
    verdict: Optional[Verdict] = None
    reason: Optional[str] = None


@dataclass(frozen=True)
class SelfCheck:
    """One of `doctor`'s."""

    name: str
    ok: bool
    detail: str


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float


@dataclass(frozen=True)
class Refused:
    """The repro cannot be run as it is."""

    refused: str


@dataclass(frozen=True)
class Skipped:
    """This machine or this release lacks something that the cell needs."""

    unavailable: str


@dataclass(frozen=True)
class Undecidable:
    """Nothing can be said of the call, though nothing is wrong with it."""

    cannot_judge: str


@dataclass(frozen=True)
class Raised:
    """One side raised an exception. The stage says which."""

    failure: Failure
    eager: Optional[EagerRun] = field(default=None, metadata=FLAT)  # Where eager had returned.
    # The operator that may as well raise on these operands, and why.
    undefined_failure: Optional[str] = None


@dataclass(frozen=True)
class Compared:
    """Both sides ran to their end."""

    comparison: Comparison = field(metadata=FLAT)
    eager: EagerRun = field(metadata=FLAT)
    wide: Optional[WideRun] = None  # Where it differs, the comparison is that run's.
    modules: Optional[ModulesApart] = None  # Where one fails, the comparison is that module's.
    generator: Optional[GeneratorTest] = None
    # What a hand-written candidate was seen to do wrong, in sentences.
    symptoms: Optional[list[str]] = None
    losses: Optional[Losses] = None

    @property
    def faults(self) -> list[Output]:
        return [output for output in self.comparison.outputs if output.is_fault]


RunResult = Union[Death, Skipped, Refused, Undecidable, Raised, Compared]


@dataclass(frozen=True)
class RunConditions:
    """How and where a run was made. Each is None where it does not hold, or is not known."""

    tolerance: Optional[Tolerance] = None
    interpreted: Optional[bool] = None  # Whether the device is Triton's interpreter.
    isolated: Optional[bool] = None
    toolchain_broken: Optional[bool] = None
    failed_checks: Optional[list[SelfCheck]] = None  # Those that this cell's verdict would rest on.
    vector_isa: Optional[str] = None
    reduced_precision: Optional[dict[str, float]] = None
    seconds: Optional[dict[str, float]] = None  # By stage.
    peak_memory: Optional[int] = None


@dataclass(frozen=True)
class Evidence:
    """A run has at most one result.

    The other parts may go with any result, and are None where they do not apply.
    """

    stage: Optional[Stage] = None
    result: Optional[RunResult] = field(default=None, metadata=FLAT)
    conditions: RunConditions = field(default=RunConditions(), metadata=FLAT)
    # What the candidate says of itself.
    proof: Optional[Proof] = None
    compilation: Optional[Compilation] = None
    rewrite: Optional[Rewrite] = None
    # One of torch's, on which compiling relies, and how the program breaks it.
    broken_rule: Optional[str] = None
    # Those of substitutions. The judge works out the others.
    limitations: Optional[list[Limitation]] = None
    # What the run was a part of.
    variants: Optional[Variants] = None
    place: Optional[str] = None  # Which of a script's calls this is about.
    script: Optional[ScriptRun] = None

    @classmethod
    def of_trouble(cls, trouble: str) -> "Evidence":
        """Returns the evidence for a cell that the machine kept from running."""
        return cls(result=Death(None, trouble=trouble))

    def limited_by(self, *limitations: Limitation) -> "Evidence":
        known = dict.fromkeys([*(self.limitations or ()), *limitations])
        return replace(self, limitations=list(known) or None)

    def under(self, conditions: RunConditions) -> "Evidence":
        """Adds these conditions to those that are known already."""
        given = {name: value for name, value in vars(conditions).items() if value is not None}
        return replace(self, conditions=replace(self.conditions, **given))

    @property
    def death(self) -> Optional[Death]:
        return self.result if isinstance(self.result, Death) else None

    @property
    def raised(self) -> Optional[Raised]:
        return self.result if isinstance(self.result, Raised) else None

    @property
    def compared(self) -> Optional[Compared]:
        return self.result if isinstance(self.result, Compared) else None

    @property
    def failure(self) -> Optional[Failure]:
        return self.raised.failure if self.raised else None

    @property
    def comparison(self) -> Optional[Comparison]:
        return self.compared.comparison if self.compared else None

    @property
    def generator(self) -> Optional[GeneratorTest]:
        return self.compared.generator if self.compared else None

    @property
    def eager(self) -> Optional[EagerRun]:
        return self.result.eager if isinstance(self.result, (Raised, Compared)) else None

    @property
    def outputs(self) -> list[Output]:
        return self.comparison.outputs if self.comparison else []

    @property
    def faults(self) -> list[Output]:
        return self.compared.faults if self.compared else []

    @property
    def is_of_script(self) -> bool:
        """Whether it comes from the script as written, and not from a bundle."""
        return self.script is not None and self.script.verdict is None

    @property
    def is_of_variant(self) -> bool:
        """Whether it comes from a generated input, and not from the given one."""
        return self.variants is not None and self.variants.shown is not None

    @property
    def is_of_float64(self) -> bool:
        """Whether its faults show only in a second run in float64."""
        wide = self.compared.wide if self.compared else None
        return wide is not None and wide.outcome == "differs"

    @property
    def compared_calls(self) -> int:
        if self.script and self.script.judged:
            return self.script.judged
        return self.eager.calls if self.eager else 0

    @property
    def layers_in_eager(self) -> int:
        return self.proof.share.eager_layers if self.proof and self.proof.share else 0

    @property
    def partly_eager(self) -> bool:
        return self.proof is not None and not self.proof.whole
