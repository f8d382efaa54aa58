"""What a script did as it was written, in words. Nothing here decides anything."""

import re
from collections.abc import Sequence
from typing import Optional

from . import words
from .evidence import Ending, Limitation, ScriptRun
from .verdict import CLEAN, FAILING, Verdict

TOO_TIGHT = (
    "The script's own check fails, but its tolerance is too tight: "
    "it passes when it is given eager's numbers in place "
    "of the ones that were compared."
)
EXPECTS_EAGERS_NUMBERS = (
    "The script's own check fails because it expects eager's random numbers, "
    "which inductor does not give. It passes "
    "with fallback_random=True, and with other random numbers it also fails without torch.compile."
)
ENDS_THERE = "The script ends there, so any later calls were not made."
WRITE_REFUSED = (
    "repromatrix keeps a script from changing your files, and that may have refused a write. "
    "If the script may write "
    "there, pass --allow-write with that path."
)
# Modules whose package is known to have another name, or the same. Any other name would be a guess.
PACKAGES = {
    "yaml": "pyyaml",
    "PIL": "pillow",
    "cv2": "opencv-python-headless",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "bs4": "beautifulsoup4",
    "dateutil": "python-dateutil",
    "IPython": "ipython",
    **{
        name: name
        for name in ("scipy", "pandas", "matplotlib", "tqdm", "einops", "pytest", "expecttest")
    },
    **{
        name: name
        for name in (
            "torchvision",
            "torchaudio",
            "transformers",
            "diffusers",
            "timm",
            "safetensors",
        )
    },
}


def ended(ending: Ending) -> str:
    failure = ending.failure
    line = "".join(f" on line {line}" for line in ending.lines[-1:])
    if not ending.status:
        return "ends normally"
    if failure and failure.type != "SystemExit":
        return f"fails{line} with {words.exception(failure) if failure.message else failure.type}"
    killer = words.signal_name(ending.status)
    return f"is killed by {killer}{line}" if killer else f"exits with status {ending.status}{line}"


def advice(script: ScriptRun) -> Optional[str]:
    """Returns advice for a script that fails of itself."""
    failure = script.ending.failure
    message = failure.message if failure else ""
    complaint = re.search(r"(?ms)^usage: .*^([^\n]*: error: [^\n]*)", script.output)
    if script.write_refused:
        return WRITE_REFUSED
    if missing := re.match(r"No module named '(\w+)'", message):
        if package := PACKAGES.get(missing[1]):
            return f"Pass --with {package}."
        return (
            f"Put {missing[1]} beside the script, or pass --with and the name of the "
            "package that provides it."
        )
    if failure and failure.type == "FileNotFoundError" and not script.withheld:
        return "It runs in its own folder, so put the file there."
    if script.ending.status == 2 and complaint:
        return f'Give it its arguments with --args="..." ({complaint[1][:200]}).'
    if "cuda" in message.lower() or "NVIDIA" in message:
        return "Run it on a machine with a GPU, or remove that use of CUDA."
    return None


def no_calls(script: ScriptRun) -> str:
    """It claims a failure without the compiler only where such a run was made."""
    plain = script.without_compiler
    if script.ending.status and plain and plain.status:
        return words.sentences(
            f"Even without torch.compile, the script {ended(plain)}", advice(script)
        )
    if script.ending.status:
        moment = (
            "any compiled call could be compared" if script.compiled else "it compiles anything"
        )
        return words.sentences(
            f"Before {moment}, the script {ended(script.ending)}", advice(script)
        )
    if script.calls:
        return "Dynamo compiled no graph in the script's calls, so nothing was compared."
    if script.compiled:
        return "The script compiles something but never calls it. Add a call with example inputs."
    return "The script never calls torch.compile, nor any other way into the compiler."


def only_watched(script: ScriptRun) -> str:
    return words.sentences(
        f"While repromatrix observes it, the script {ended(script.ending)}",
        "It does not fail by itself, but no call could be compared.",
    )


def write_refused(script: ScriptRun) -> str:
    return words.sentences(f"The script {ended(script.ending)}", WRITE_REFUSED)


def gap_in_bundle(limitations: Sequence[Limitation], beyond_bundles: bool) -> Optional[str]:
    """Why a script's bundles do not stand for all that it does."""
    if beyond_bundles:
        return (
            "a bundle holds no forward-mode or higher-order derivatives, "
            "nor a transform around the call"
        )
    kinds = {limitation.kind for limitation in limitations}
    if "recording" in kinds:
        return "its bundle does not hold all that it depends on"
    return "its bundle has only some of its calls" if "calls" in kinds else None


def until_then(script: ScriptRun) -> Optional[str]:
    return (
        f"Until then, {words.count(script.judged, 'compiled call')} had been compared."
        if script.judged
        else None
    )


def origin(place: Optional[str]) -> str:
    return f"This is from {place or 'a run'} of the script as written."


def worst_of(script: ScriptRun) -> Optional[str]:
    return (
        f"It is the worst of the {script.judged:,} calls that were compared."
        if script.judged > 1
        else None
    )


def differs_from_copy(script: ScriptRun) -> str:
    return (
        f"In the script as written, {script.differs_from_copy} differs from a copy of "
        "itself even without "
        "torch.compile, so it has state that cannot be copied. To decide it, "
        "pass that state in as arguments."
    )


def unexplained(script: ScriptRun, measured: str) -> str:
    assert script.without_compiler
    endings = (
        f"As written, the script {ended(script.unwatched or script.ending)}",
        f"Without torch.compile it {ended(script.without_compiler)}",
    )
    if script.fallback_random and not script.ending.is_like(script.unwatched):
        return words.sentences(
            *endings,
            "It does not fail in that way with fallback_random=True, "
            "nor with other random numbers alone.",
            "So inductor's own random numbers may be at fault. To decide it, "
            "pass the random values in as inputs.",
        )
    return words.sentences(
        *endings,
        "What the script checks is not among what was compared.",
        script.unjudged[0] if script.unjudged else measured,
        "To decide it, return the values that it checks from the compiled function.",
    )


def withheld(script: ScriptRun) -> Optional[str]:
    options = " ".join(f"--env {name}" for name in script.withheld)
    asked = (
        f"The script asked for {', '.join(script.withheld)}, which it was not given. "
        f"Pass {options}."
    )
    return asked if options else None


def beside_bundle(script: ScriptRun, verdict: Verdict, remark_on_check: str) -> list[Optional[str]]:
    """Where the verdict is the bundle's, what the script's own run adds to it."""
    notes = [remark_on_check, withheld(script)] if verdict in CLEAN else [withheld(script)]
    if verdict in FAILING and script.verdict in CLEAN:
        notes.append(
            "This shows in the calls that were recorded from the script, "
            "but not in the script as written."
        )
    if verdict in CLEAN and script.verdict in ("error", "timeout", "broken"):
        notes += [f"The script as written gave no answer ({script.verdict}).", script.reason]
    return notes
