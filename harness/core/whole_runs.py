"""Two whole runs of one script: what is asked of each, and what is seen of them."""

from dataclasses import dataclass, field
from typing import Literal, Optional

from .evidence import Compilation, Ending, Evidence

Phase = Literal["initial state", "data", "forward", "backward", "optimizer"]
# A free run is as its user has it, and a replay has other rounding errors. In step, the follower
# takes each of the leader's results in place of its own, once it has compared the two. A listing
# run only names the operators that the compiler would be given.
RunRole = Literal["free", "replay", "leader", "follower", "listing"]
EventKind = Literal["call", "backward", "update"]
DifferenceKind = Literal["values", "form", "setting", "random numbers", "undecided"]
GIVEN_PHASES = ("initial state", "data")  # What a step starts from.

# Files in a job's folder.
EVENTS_FILE = "events"
IN_STEP_FILE = "in_step.json"
OPERATORS_FILE = "operators"
PROBLEM_FILE = "problem"
# Files in the folder of the exchange, which the driver makes.
LEADER_ENDED = "leader ended"
FOLLOWER_ENDED = "follower ended"


@dataclass(frozen=True)
class RunPart:
    """The part that one run of a script has in the comparison."""

    role: RunRole
    exchange: str = ""  # The folder through which the leader hands on its results.
    # Whether a step ends with an optimizer's. Otherwise each outermost call is one.
    has_optimizer: bool = True
    last_step: Optional[int] = None  # The run is ended after it.
    seed: int = 0  # Of a replay.
    seconds: float = 0.0  # A replay ends after these.


@dataclass(frozen=True)
class RunEvent:
    """The end of an outermost call, of a backward pass or of an optimizer's step."""

    kind: EventKind
    digest: str  # Of the results, the loss or the parameters.
    seconds: float  # Since the event before.
    figure: Optional[float] = None  # The loss, or the RMS of a call's first result.
    roundoff: float = 0.0  # Of the dtype that the figure came in.
    # These are digests. `token` is the one that a call's input has gained since the call before.
    token: Optional[str] = None
    choice: Optional[str] = None  # Where the call's last scores are highest.
    compiled_calls: int = 0  # So far.
    recompiles: int = 0
    compile_seconds: float = 0.0
    is_distributed: bool = False
    devices: list[str] = field(default_factory=list)  # Of its tensors.


@dataclass(frozen=True)
class TensorForm:
    shape: list[int]
    dtype: str
    requires_grad: bool
    device: str


@dataclass(frozen=True)
class CallSketch:
    """A call into torch, without the values of its tensors."""

    kind: Literal["function", "module", "optimizer"]
    callee: str  # An expression.
    arguments: str  # They name the tensors x0, x1 and so on.
    tensors: list[TensorForm]


@dataclass(frozen=True)
class Origin:
    """Where in the program a value was computed."""

    module: Optional[str] = None
    module_type: Optional[str] = None
    operator: Optional[str] = None
    line: Optional[str] = None  # The name of one of the user's files, and a line.
    call: Optional[CallSketch] = field(default=None, compare=False)


@dataclass(frozen=True)
class RunDifference:
    """One that rounding does not explain, or that could not be judged."""

    kind: DifferenceKind
    step: int
    phase: Phase
    origin: Origin
    subject: str  # What differs, such as "the result".
    detail: str  # How it differs, in whole sentences.

    @property
    def is_change(self) -> bool:
        """Whether the two sides compute something else, given the same random numbers."""
        return self.kind in ("values", "form", "setting")


@dataclass(frozen=True)
class ModuleDifference:
    """The difference of one module that came nearest to its bound. Both are relative RMS errors."""

    module: str
    phase: Phase
    difference: float
    bound: float
    is_fault: bool


@dataclass
class InStep:
    """What the follower has found."""

    steps: int = 0
    compared: int = 0  # Tensors.
    rounded: int = 0
    differences: list[RunDifference] = field(default_factory=list)  # The first of each kind.
    modules: list[ModuleDifference] = field(default_factory=list)
    # The parts of modules' names that no code spells out. They may have come from the data.
    keys: list[str] = field(default_factory=list)
    is_complete: bool = False  # Whether it kept in step to the end of both runs.
    problem: Optional[str] = None  # What ended it early, if no difference did.


@dataclass(frozen=True)
class Curve:
    """A run's losses. One that has none has the sizes of its calls' results in their place."""

    figures: list[Optional[float]]  # None where it is not finite.
    is_loss: bool
    roundoff: float

    @classmethod
    def of(cls, events: list[RunEvent]) -> "Curve":
        is_loss = any(event.kind == "backward" and event.roundoff for event in events)
        own = [event for event in events if event.kind == ("backward" if is_loss else "call")]
        roundoff = max((event.roundoff for event in own), default=0.0)
        return cls([event.figure for event in own if event.roundoff], is_loss, roundoff)


@dataclass(frozen=True)
class FreeRun:
    name: str  # Of the side.
    events: list[RunEvent]
    ending: Ending
    problem: Optional[str] = None  # Why it could not be run, if the script is not at fault.
    ran_out_of_time: bool = False
    compiles: bool = False
    compilation: Optional[Compilation] = None
    peak_memory: int = 0
    device_changed: bool = False

    @property
    def digests(self) -> list[tuple[str, str]]:
        return [(event.kind, event.digest) for event in self.events]

    @property
    def curve(self) -> Curve:
        return Curve.of(self.events)

    @property
    def losses(self) -> list[Optional[float]]:
        return self.curve.figures if self.curve.is_loss else []

    @property
    def has_failed(self) -> bool:
        return bool(self.ending.status) and not self.ran_out_of_time

    @property
    def has_optimizer(self) -> bool:
        return any(event.kind == "update" for event in self.events)

    @property
    def is_distributed(self) -> bool:
        return any(event.is_distributed for event in self.events)

    @property
    def devices(self) -> set[str]:
        return {device for event in self.events for device in event.devices}

    def leaves_out(self, device: str) -> bool:
        """Says whether its steps have tensors, and none of them on that device."""
        return bool(self.devices) and device not in self.devices

    @property
    def step_ends(self) -> list[int]:
        """Returns the numbers of the events with which a step ends."""
        kind = "update" if self.has_optimizer else "call"
        return [number for number, event in enumerate(self.events) if event.kind == kind]

    def step_of(self, event: int) -> int:
        return sum(end < event for end in self.step_ends)

    def step_of_compiled_call(self, call: int) -> int:
        """`call` counts from 1."""
        return self.step_of(sum(event.compiled_calls < call for event in self.events))

    def first_other_event(self, other: "FreeRun") -> Optional[int]:
        """Returns the number of the first event that both have, and that differs."""
        pairs = enumerate(zip(self.digests, other.digests))
        return next((number for number, (own, theirs) in pairs if own != theirs), None)


@dataclass(frozen=True)
class Remedy:
    """Lines that were put before the compiled runs, and both runs as they then went."""

    lines: list[str]
    before: FreeRun
    after: FreeRun


@dataclass(frozen=True)
class OperatorWorkaround:
    """With these lines one operator is left to eager, and the compiled calls pass."""

    operator: str
    lines: list[str]


@dataclass(frozen=True)
class RunsEvidence:
    before: FreeRun
    after: FreeRun
    # For each point of the curve, how far rounding alone has moved it up to there.
    band: list[float] = field(default_factory=list)
    in_step: Optional[InStep] = None  # None where both sides are the same in eager.
    # Whether the first side agrees with itself when it is run again. None: that was not tried.
    repeats: Optional[bool] = None
    # For each side that compiles, its compiled calls against eager.
    compiled_before: Optional[Evidence] = None
    compiled_after: Optional[Evidence] = None
    with_eagers_generator: Optional[Remedy] = None
    with_eagers_casts: Optional[Remedy] = None
    workaround: Optional[OperatorWorkaround] = None

    @property
    def compiled(self) -> list[tuple[FreeRun, Evidence]]:
        sides = ((self.before, self.compiled_before), (self.after, self.compiled_after))
        return [(run, evidence) for run, evidence in sides if evidence]

    @property
    def are_equal(self) -> bool:
        """Digests say nothing of a compiled run in which no tensor was found."""
        runs = self.before, self.after
        is_unseen = any(run.compiles and not run.devices for run in runs)
        return self.before.digests == self.after.digests and not is_unseen

    @property
    def compiled_calls_draw(self) -> bool:
        """Whether they draw random numbers, from the compiler's own generator."""
        return any(one.script and one.script.fallback_random for _, one in self.compiled)
