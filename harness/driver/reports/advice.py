"""For a report without a failure: what was checked, how finely, and what to try next."""

from collections.abc import Sequence

from ...core.devices import INTERPRETER, UNSUPPORTED, is_jetson
from ...core.verdict import CLEAN, COMPARED
from ...core.words import count, listing, release_listing, share
from ..results.record import Record, Subject

SEEN = {
    "output": "results",
    "gradient": "gradients",
    "input": "changes to inputs",
    "state": "changes to state",
}


def device_notes(records: Sequence[Record]) -> list[str]:
    """What a verdict on each unusual device is worth."""
    ran = [record for record in records if record.verdict in COMPARED]
    untested = [UNSUPPORTED[record.device][0] for record in ran if record.device in UNSUPPORTED]
    gpus = [record.machine["gpu"] or "" for record in ran if record.device == "cuda"]
    untested += ["Jetson" for gpu in gpus if is_jetson(gpu)]
    if not untested:
        return []
    return [
        f"repromatrix has never been tested on {listing(untested)}, "
        "so treat its verdicts there with care."
    ]


def patch_notes(records: Sequence[Record]) -> list[str]:
    patched = {record.env: record for record in records if "patch" in record.environment}
    return [
        (
            f"{env} is torch {record.torch} with a patch whose SHA-256 is "
            f"{record.environment['patch']}."
        )
        for env, record in list(patched.items())[:10]
    ]


def what_was_checked(records: Sequence[Record]) -> str:
    if not (passed := [record for record in records if record.verdict in CLEAN]):
        return ""
    roles = {output.role for record in passed for output in record.evidence.outputs}
    seen = listing(text for role, text in SEEN.items() if role in roles or role == "output")
    releases = release_listing(record.env for record in passed)
    devices = listing(record.device for record in passed)
    text = (
        f"The {seen} were compared in {count(len(passed), 'combination')}, on torch {releases}, "
        f"on {devices}."
    )
    if measured := [record.resolution for record in passed if record.resolution]:
        return (
            f"{text} Each comparison would have detected a relative error of "
            f"{share(max(measured))} in a whole result."
        )
    exact = all(record.verdict == "identical" for record in passed)
    return (
        f"{text} They are equal bit for bit, so any error in what was compared would have shown."
        if exact
        else text
    )


def what_to_try(subject: Subject, records: Sequence[Record]) -> list[str]:
    """Each is something that this run did not cover."""
    passed = [record for record in records if record.verdict in CLEAN]
    on = subject.meta.reported_on
    device = on.device or "cuda"
    if not passed or any(record.evidence.rewrite for record in passed):
        return []
    has_gradients = any(
        output.role == "gradient" for record in passed for output in record.evidence.outputs
    )
    releases, flag_sets, devices = (
        {getattr(record, axis) for record in passed} for axis in ("env", "flags", "device")
    )
    rounds = any(record.verdict == "rounding" for record in passed)
    ideas = {
        f"Run it on {device}, if that is where you saw it: compiled code differs by device.": device
        not in devices,
        f"Without a GPU, --device {INTERPRETER} checks the logic of its Triton kernels.": (
            on.device == "cuda" and not devices & {"cuda", INTERPRETER}
        ),
        "Try the release that you saw it on (--torch), or all of them (repromatrix bisect).": len(
            releases
        )
        == 1,
        "Try other values, sizes, layouts and dtypes: --vary.": not any(
            record.evidence.variants for record in passed
        ),
        (
            "If you saw it in training, call backward() in the script: no gradient was compared."
        ): not has_gradients,
        (
            "Use the flags that you compile with, such as --flags max-autotune or --flags dynamic."
        ): len(flag_sets) == 1,
        (
            "repromatrix explain shows where the difference starts, "
            "and any setting that removes it."
        ): rounds,
    }
    return [idea for idea, applies in ideas.items() if applies]
