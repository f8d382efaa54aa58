"""What a script did as it was written, in words. Nothing here decides anything."""

import re
from collections.abc import Sequence
from typing import Optional

from . import words
from .evidence import Ending, ScriptRun
from .verdict import CLEAN, FAILING, Verdict

TOO_TIGHT = (
    "; the script's own check fails, but passes given eager's numbers in place of the very ones that were judged, "
    "so its tolerance is too tight"
)
EXPECTS_EAGERS_NUMBERS = (
    "; the script's own check fails because it expects eager's random numbers, which inductor does not give: it passes "
    "with fallback_random=True, and fails without the compiler too once the numbers are other ones"
)
ENDS_THERE = "; the script ends there, so any later calls were not made"
WRITE_REFUSED = (
    "Its writes are kept from your real files, and here that may have refused one. If it may write there, pass "
    "--allow-write with that path"
)
# How two notes of a recorded bundle begin.
CALLS_LEFT_OUT = "Only the first"
BUNDLE_DIFFERS = "In eager this bundle differs from its script"
# Modules whose package is known to have another name, or the same. Any other name would be a guess.
PACKAGES = {
    **{"yaml": "pyyaml", "PIL": "pillow", "cv2": "opencv-python-headless", "sklearn": "scikit-learn"},
    **{"skimage": "scikit-image", "bs4": "beautifulsoup4", "dateutil": "python-dateutil", "IPython": "ipython"},
    **{name: name for name in ("scipy", "pandas", "matplotlib", "tqdm", "einops", "pytest", "expecttest")},
    **{name: name for name in ("torchvision", "torchaudio", "transformers", "diffusers", "timm", "safetensors")},
}


def ended(ending: Ending) -> str:
    failure = ending.failure
    line = "".join(f" on line {line}" for line in ending.lines[-1:])
    if not ending.status:
        return "ends normally"
    if failure and failure.type != "SystemExit":
        return f"fails{line} with {words.exception(failure) if failure.message else failure.type}"
    return words.exit_of(ending.status).replace("exited", "exits").replace("was", "is") + line


def advice(script: ScriptRun) -> str:
    """For a script that fails without the compiler."""
    failure = script.ending.failure
    kind, message = (failure.type, failure.message) if failure else ("", "")
    if script.write_refused:
        return WRITE_REFUSED
    if script.withheld:
        return "It may need a variable that it did not get"
    if missing := re.match(r"No module named '(\w+)'", message):
        if package := PACKAGES.get(missing[1]):
            return f"Pass --with {package}"
        return f"Put {missing[1]} beside the script, or pass --with and the name of the package that provides it"
    if kind == "FileNotFoundError":
        return "It runs in its own folder, so put the file there"
    if script.ending.status == 2 and (
        complaint := re.search(r"(?ms)^usage: .*^([^\n]*: error: [^\n]*)", script.output)
    ):
        return f'Give it its arguments with --args="..." ({complaint[1][:200]})'
    if "cuda" in message.lower() or "NVIDIA" in message:
        return "Run it on a machine with a GPU, or remove that use of CUDA"
    return "Mend the script so that it runs in eager"


def no_calls(script: ScriptRun) -> str:
    if script.ending.status:
        return f"it {ended(script.ending)}, and fails without the compiler too. {advice(script)}"
    if script.compiled:
        return "it compiles something but never calls it. Add a call with example inputs"
    return "it never calls torch.compile, nor any other way into the compiler"


def only_watched(script: ScriptRun) -> str:
    return f"as written, the script {ended(script.ending)}, but only while it is watched, so no call could be judged"


def write_refused(script: ScriptRun) -> str:
    return f"the script {ended(script.ending)}. {WRITE_REFUSED}"


def gap_in_bundle(notes: Sequence[str], beyond_bundles: bool) -> Optional[str]:
    """Why a script's bundles do not stand for all that it does."""
    if beyond_bundles:
        return "a bundle holds no forward-mode or higher-order derivatives, nor a transform around the call"
    if any(note.startswith(BUNDLE_DIFFERS) for note in notes):
        return "its bundle gives other results in eager"
    return "its bundle has only some of its calls" if any(note.startswith(CALLS_LEFT_OUT) for note in notes) else None


def until_then(script: ScriptRun) -> str:
    return f"; until then, {words.count(script.judged, 'compiled call')} had been judged" if script.judged else ""


def not_seen(script: ScriptRun) -> list[str]:
    """What a run without a finding says nothing about."""
    found = []
    if script.judged < script.calls:
        found.append(f"only {script.judged:,} of the script's {script.calls:,} compiled calls were judged")
    if script.ending.status and script.ending.is_like(script.without_compiler):
        found.append("the script fails without the compiler too, and any calls after that point were not made")
    if script.tests_left_out:
        found.append(f"{words.count(script.tests_left_out, 'test')} with fixtures could not be run")
    return found


def limits(script: ScriptRun) -> str:
    notes = not_seen(script)
    if script.fallback_random and script.verdict is None and not script.tested_generator:
        notes.append("it was compared with eager's random numbers, and inductor's own were not tested")
    return "".join(f"; {note}" for note in notes)


def worst_of(script: ScriptRun) -> str:
    return f"{words.count(script.judged, 'call')} judged; " if script.judged > 1 else ""


def differs_from_copy(script: ScriptRun) -> str:
    return (
        f"as written, {script.differs_from_copy} differs from our copy of it even with the compiler off, so it has "
        "state that cannot be copied. To decide it, pass that state in as arguments"
    )


def unexplained(script: ScriptRun, measured: str) -> str:
    assert script.without_compiler
    text = f"as written, the script {ended(script.unwatched or script.ending)}; with the compiler off it "
    text += ended(script.without_compiler)
    if script.fallback_random and not script.ending.is_like(script.unwatched):
        return (
            f"{text}. It does not fail with fallback_random=True, and other random numbers alone do not make "
            "it fail in that way, so inductor's own may be at fault. To decide it, pass the random values in as inputs"
        )
    return (
        f"{text}. What it checks is not among what was judged ({script.unjudged[0] if script.unjudged else measured})."
        " To decide it, return the values that it checks from the compiled function"
    )


def withheld(script: ScriptRun) -> list[str]:
    options = " ".join(f"--env {name}" for name in script.withheld)
    return (
        [f"the script asked for {', '.join(script.withheld)}, which it was not given; pass {options}"]
        if options
        else []
    )


def caveats(script: ScriptRun) -> str:
    notes = withheld(script)
    if script.device_changed:
        notes.append("it was written for CUDA, and the device was changed to cpu")
    return "".join(f"; {note}" for note in notes)


def beside_bundle(script: ScriptRun, verdict: Verdict, remark_on_check: str) -> str:
    """Where the verdict is the bundle's, what the script's own run adds to it."""
    notes = withheld(script)
    if verdict in FAILING and script.verdict in CLEAN:
        notes.append("the script as written does not show this")
    if verdict in CLEAN and script.verdict in ("error", "timeout", "broken"):
        notes.append(f"the script as written gave no answer ({script.verdict}: {script.reason})")
    remarks = remark_on_check + limits(script) if verdict in CLEAN else ""
    return remarks + "".join(f"; {note}" for note in notes)
