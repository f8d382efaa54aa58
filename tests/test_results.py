import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import (
    CACHE,
    MACHINE,
    NEW,
    ROOT,
    SAMPLE,
    cli,
    cli_json,
    evidence,
    raising,
    record,
    subject,
)
from hypothesis import given
from hypothesis import strategies as st
from repromatrix.core.evidence import Answer
from repromatrix.core.serial import to_json
from repromatrix.core.variants import Change, Trials
from repromatrix.core.verdict import WORST_FIRST
from repromatrix.driver.config.bundle import load_bundle
from repromatrix.driver.files import digest_of
from repromatrix.driver.releases.diff import diff
from repromatrix.driver.releases.expect import record_expected
from repromatrix.driver.results.expectations import exit_status, git_bisect_status
from repromatrix.driver.results.footprint import footprint
from repromatrix.driver.results.store import Store

FROZEN = ROOT / "tests" / "data" / "format1" / "results"
labels = st.text("aZ09 é=*,_-+", min_size=1, max_size=80).map(str.strip).filter(bool)


def stored(folder, *records, about=None):
    store = Store(Path(folder))
    store.save_subject(about or subject())
    for one in records:
        store.save(one)
    return Store(Path(folder))  # One that has to read them.


@given(
    st.dictionaries(
        labels, st.tuples(st.sampled_from(WORST_FIRST), st.floats(0, 1e9)), min_size=1, max_size=6
    )
)
def test_records_come_back_as_they_were_stored(cells):
    records = [
        record(verdict, flags=name, seconds=seconds) for name, (verdict, seconds) in cells.items()
    ]
    with tempfile.TemporaryDirectory() as folder:
        assert stored(folder, *records).records(subject()) == sorted(
            records, key=lambda one: one.order
        )


@given(st.data())
def test_a_damaged_record_is_never_read_as_another(data):
    with tempfile.TemporaryDirectory() as folder:
        original = record("diverges")
        store = stored(folder, original)
        path = store.path(original.id, MACHINE["id"])
        content = bytearray(path.read_bytes())
        place = data.draw(st.integers(0, len(content) - 1))
        content[place:] = data.draw(
            st.sampled_from([b"", b"0" + content[place + 1 :], b"\xff" + content[place + 1 :]])
        )
        path.write_bytes(content)
        assert store.records(subject()) in ([], [original])


def test_a_store_sees_what_another_process_wrote_since(tmp_path):
    store = stored(tmp_path)
    store.save(
        record(
            "rounding",
            flag_set={"b": 1, "a": {"z": 1, "y": 2}},
            evidence=evidence(seconds={"z": 1, "a": 2}),
        )
    )
    assert repr(store.records(subject())) == repr(Store(tmp_path).records(subject()))
    stored(tmp_path, record("diverges"))
    assert [one.verdict for one in store.records(subject())] == ["diverges"]


def test_the_frozen_sample_of_format_1_still_opens(project):
    shutil.copytree(FROZEN, "results")
    assert cli("report", status=0).stderr == ""
    assert (
        "on torch 2.16.0 in every dtype that was run with the flags planted"
        in Path("results/sample/issue.md").read_text()
    )
    assert load_bundle(SAMPLE).meta.expected[0].verdict == "diverges"


def stored_before(folder, verdict, **old_keys):
    """A record with keys of its evidence that only earlier versions wrote."""
    store = stored(folder, record(verdict))
    path = store.path(record().id, MACHINE["id"])
    old = json.loads(path.read_text())
    del old["checksum"], old["limitations"]
    old["evidence"].update(old_keys)
    path.write_text(json.dumps({**old, "checksum": digest_of(old)}))
    (opened,) = Store(folder).records(subject())
    return opened


def test_trials_that_were_stored_apart_open_as_variants(tmp_path):
    opened = stored_before(tmp_path, "diverges", trials={"run": 9, "diverging": 2}, failing_trial=4)
    variants = opened.evidence.variants
    assert (variants.trials, variants.tried, variants.failed) == (Trials(9, diverging=2), 9, 2)
    assert variants.failing[0].recipe == Change(values="fresh", draw=3)
    assert (opened.evidence.is_of_variant, opened.given_verdict) == (True, "rounding")


def test_a_script_that_was_stored_under_other_keys_opens_with_its_limitations(tmp_path):
    script = {"ending": {"status": 0}, "calls": 5, "judged": 2, "unfaithful": "compiled call 1"}
    opened = stored_before(tmp_path, "inconclusive", script=script)
    assert opened.evidence.script.differs_from_copy == "compiled call 1"
    assert [limitation.kind for limitation in opened.limitations] == ["calls"]


def keys_of(value, path=()):
    parts = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else None
    )
    return (
        {(path, value)}
        if parts is None
        else {found for key, part in parts for found in keys_of(part, (*path, key))}
    )


def test_format_1s_evidence_is_read_whole_and_written_under_the_same_keys():
    store = Store(FROZEN)
    for one in store.records(store.subject("sample")):
        original = json.loads(store.path(one.id, one.machine["id"]).read_text())
        assert keys_of(original["evidence"]) <= keys_of(to_json(one.evidence))


def test_a_newer_format_gets_a_clear_message_and_is_left_alone(project):
    path = stored("results", record()).path(record().id, MACHINE["id"])
    path.write_text(json.dumps({"format": 2}))
    assert (
        "written in format 2, and this repromatrix reads up to 1" in cli("report", status=2).stderr
    )
    assert json.loads(path.read_text()) == {"format": 2}


def test_results_of_two_machines_merge_and_nothing_is_executed(project):
    about = subject(code="open('executed', 'w')", reported_on={"device": "cuda"})
    stored("laptop", record("rounding"), record("skipped", device="cuda"), about=about)
    stored(
        "server",
        record("diverges", device="cuda", machine={**MACHINE, "id": "bbbbbbbb", "gpu": "Some GPU"}),
        about=about,
    )
    cli("merge", "laptop", "server", status=1)
    issue = Path("results/bug/issue.md").read_text()
    assert "diverges from eager on torch 2.16.0 on cuda." in issue
    assert "M2: Some CPU, Some GPU" in issue
    assert not Path("executed").exists()


def test_merge_refuses_results_of_different_bundles(project):
    stored("one", record())
    stored(
        "two",
        record(bundle="other"),
        about=type(subject())(**{**vars(subject()), "digest": "other"}),
    )
    assert (
        "the bundle bug is not the same in one and two"
        in cli("merge", "one", "two", status=2).stderr
    )
    assert not Path("results").exists()


def test_a_stored_name_cannot_leave_the_results_folder(project):
    store = stored("theirs", record())
    store.path(record().id, MACHINE["id"]).unlink()
    store.path = lambda *given: project / "theirs/bug/cells/x.json"
    store.save(record(repro="../../escaped"))
    assert "damaged" in cli("merge", "theirs", status=2).stderr
    assert not list(project.parent.rglob("escaped"))


@pytest.mark.parametrize(
    ("verdicts", "status", "for_git"),
    [
        (["rounding", "skipped"], 0, 0),
        (["diverges", "error"], 1, 1),
        (["identical", "uncompiled"], 3, 125),
        (["identical", "timeout"], 3, 125),
        (["rounding", "inconclusive"], 3, 125),
        (["skipped"], 3, 125),
    ],
)
def test_exit_status(verdicts, status, for_git):
    records = [record(verdict) for verdict in verdicts]
    assert exit_status((one, []) for one in records) == status
    assert git_bisect_status(records) == for_git


def test_a_declared_bug_is_expected_but_another_failure_is_not():
    expected = subject(expected={"torch": ">=2.7", "verdict": "diverges"}).meta.expected
    assert [exit_status([(record(verdict), expected)]) for verdict in ("diverges", "crashes")] == [
        0,
        1,
    ]


def test_a_usage_error_stops_git_bisect(project):
    cli("run", "--git-bisect", "--dtype", "nonsense", status=128)


def test_expected_verdicts_are_recorded_and_the_rest_of_the_file_is_kept(project):
    path = Path("repros/sample/repro.yaml")
    path.write_text(
        "# mine\nexpected:\n  - {torch: '<2.6', verdict: crashes}\n  - {torch: '2.16', verdict: "
        "crashes}\ntitle: kept\n"
    )
    history = [
        ("identical", "2.9.1"),
        ("diverges", "2.10.0"),
        ("diverges", "2.12.1"),
        ("rounding", "2.16.0"),
    ]
    records = [record(*cell, dtype="bfloat16") for cell in history] + [
        record("identical", torch) for _, torch in history
    ]
    record_expected(load_bundle(path.parent), records)
    assert path.read_text() == (
        "# mine\nexpected:\n  - {torch: '<2.6', verdict: crashes}\n"
        '  - {torch: ">=2.10.0,<2.16.0", dtypes: bfloat16, verdict: diverges}\ntitle: kept\n'
    )
    assert record_expected(load_bundle(path.parent), records) == ([], [])


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# only a note\n",
        "Expected: {torch: 2.10, verdict: diverges}  # why\ntitle: 'a: b'\n",
        "title: x\nexpected:\n- torch: '2.16'  # gone\n  verdict: crashes\n# about the seed\n"
        "seed: 3\n",
        "{title: x, expected: [], settings: {freezing: on}}",
        "settings:\n\tfreezing: yes\nexpected:\n",
    ],
)
def test_expect_edits_any_layout_and_loses_no_comment(project, text):
    path = Path("repros/sample/repro.yaml")
    path.write_text(text)
    before = load_bundle(path.parent)
    record_expected(before, [record("diverges", flags="no"), record("identical")])
    after = load_bundle(path.parent).meta
    assert (after.expected[-1].torch, after.expected[-1].flags) == ([">=2.16.0"], ["no"])
    assert after.model_dump(exclude={"expected"}) == before.meta.model_dump(exclude={"expected"})
    assert all(line.partition("#")[2] in path.read_text() for line in text.splitlines())


def test_diff_sorts_changes_and_notices_eager(project):
    def answering(value, torch, **more):
        ran = evidence()
        eager = replace(ran.eager, eager_answer=Answer(str(value), "f", 1.0, [value] * 8))
        return record(
            torch=torch,
            evidence=evidence(
                eager=eager, comparison=replace(ran.comparison, eager_error_norm=1e-7)
            ),
            **more,
        )

    changes = [
        diff([answering(1.0, "2.12.1")], [answering(value, "2.16.0")])[0]
        for value in (1.0, 1.0000001, 1.01)
    ]
    assert [change.eager for change in changes] == ["same", "rounding", "changed"]
    stored(
        "old",
        record("identical", "2.12.1"),
        record("crashes", "2.12.1", flags="a"),
        record("identical", "2.12.1", flags="b"),
    )
    stored("new", record("diverges"), record("rounding", flags="a"), record("error", flags="b"))
    assert [c["change"] for c in cli_json("diff", "old", "new", status=1)["changes"]] == [
        "regressed",
        "fixed",
        "not comparable",
    ]


def test_text_that_someone_else_wrote_is_never_replaced(project):
    shutil.copytree(FROZEN, "results")
    theirs = {Path("results", name): f"my own {name}" for name in ("summary.md", "index.html")}
    for path, text in theirs.items():
        path.write_text(text)
    cli("report", status=0)
    issue = Path("results/sample/issue.md")
    theirs[issue] = issue.read_text().replace("your own words", "It cost me a week")
    issue.write_text(theirs[issue])
    for _ in range(2):
        done = cli("report", status=0)
    assert {path: path.read_text() for path in theirs} == theirs
    assert done.stdout == "results/summary.new.md\n"
    assert "The new one is results/sample/issue.new.md" in done.stderr
    assert "(sample/issue.new.md)" in Path("results/summary.new.md").read_text()
    assert not list(Path("results").rglob("*.new2.*"))


def test_our_own_reports_are_replaced_even_after_the_folder_was_moved(project):
    stored("results", record("rounding"))
    cli("report", status=0)
    stored(Path("results").rename("moved"), record("diverges"))
    assert cli("report", "--results", "moved", status=0).stderr == ""
    assert Path("moved/bug/issue.md").read_text().startswith("Suggested title")


@pytest.mark.parametrize("option", [["export", "-o"], ["pack", "-o"], ["run", "--junit"]])
def test_a_file_that_is_named_for_output_is_refused_if_it_is_the_users(project, option):
    Path("train.py").write_text("mine")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REPROMATRIX_CACHE", str(CACHE))
        done = cli(option[0], "sample", "--torch", NEW, option[1], "train.py", status=2)
    assert ("Remove it, or choose another name" in done.stderr, Path("train.py").read_text()) == (
        True,
        "mine",
    )


def test_pruning_leaves_the_users_own_files_in_the_cache_folder(project):
    theirs = [
        project / "cache" / name
        for name in ("envs/mine/bin", "weights/best.pt", "compile/notes.txt")
    ]
    for path in theirs:
        path.parent.mkdir(parents=True)
        path.write_text("mine")
    cli("envs", "prune", status=0)
    assert all(map(Path.exists, theirs))


def test_only_what_we_made_is_hidden_from_a_script(project):
    store = stored("results", record())
    cli("report", status=0)
    assert footprint(store.own) == [Path("results")]
    Path("results/bug/best.pt").write_text("mine")
    assert {path.name for path in footprint(store.own)} == {
        ".repromatrix",
        "summary.md",
        "index.html",
    }
    Path("theirs").mkdir()
    assert {path.name for path in footprint(stored("theirs", record()).own)} == {
        ".repromatrix",
        "bug",
    }


def test_diff_tells_two_assertions_apart_and_overlooks_a_renamed_caller():
    def change(before, after):
        return diff([raising(*before, torch="2.12.1")], [raising(*after)])[0].change

    assert change(["compile", "lower"], ["compile", "fuse"]) == "changed"
    assert change(["compile", "lower"], ["compile_graph", "lower"]) == "unchanged"
