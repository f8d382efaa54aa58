import dataclasses
import errno
import html.parser
import itertools
import re
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import cmarkgfm
import pytest
from cmarkgfm.cmark import Options
from helpers import MACHINE, cli, evidence, record, subject
from hypothesis import example, given
from hypothesis import strategies as st
from repromatrix.core.evidence import (
    Compilation,
    Death,
    Differences,
    Ending,
    Evidence,
    Failure,
    Losses,
    Output,
    Raised,
    ScriptRun,
)
from repromatrix.core.judge import judge
from repromatrix.driver.diagnosis.kernels import KERNEL_LIMIT, shortened
from repromatrix.driver.privacy import paths
from repromatrix.driver.reports import markdown
from repromatrix.driver.reports.ci import add_step_summary
from repromatrix.driver.reports.conclusion import conclude
from repromatrix.driver.reports.grid import build_grid
from repromatrix.driver.reports.issue import render_issue
from repromatrix.driver.reports.junit import render_junit
from repromatrix.driver.reports.opening import opening_of
from repromatrix.driver.reports.summary import render_summary
from repromatrix.driver.reports.terminal import render_terminal
from repromatrix.driver.reports.write import write_reports
from repromatrix.driver.results.store import Store

NASTY = (
    "a|b `c` ``` <script>x</script> **d** _e_ [f](g) ![h](i) @octocat "
    "#26 GH-7 o/r#1 https://github.com/o/r/issues/2 $m$ \\"
)
markup = st.text(st.sampled_from(list("|`*_[]()<>&#@!\\~$-+=.:/ \n\t1aG\"'")), max_size=30)


class Page(html.parser.HTMLParser):
    """What GitHub's own parser makes of markdown, with raw HTML let through so that we would see
    it.
    """

    def __init__(self, text):
        super().__init__()
        self.tags, self.open, self.prose, self.text, self.links, self.rows = (
            set(),
            [],
            "",
            "",
            [],
            [],
        )
        self.feed(cmarkgfm.github_flavored_markdown_to_html(text, Options.CMARK_OPT_UNSAFE))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.open.append(tag)
        self.links += [value for name, value in attributes if name == "href"]
        self.rows += [[]] if tag == "tr" else []
        if tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self.open.remove(tag)

    def handle_data(self, data):
        self.text += data.replace(markdown.JOINER, "")
        self.prose += "" if "code" in self.open else data
        if {"td", "th"} & set(self.open):
            self.rows[-1][-1] += data.replace(markdown.JOINER, "")


@given(markup)
@example(NASTY)
@example("1. one")
def test_text_stays_text(text):
    page = Page(markdown.text(text))
    assert page.tags <= {"p"}
    assert page.text.strip() == " ".join(text.split())
    assert not re.search(r"@\w|#\d|GH-\d", page.prose)


@given(markup, markup)
def test_no_text_breaks_a_table_or_a_fence(plain, quoted):
    page = Page(markdown.table(["a", "b", "c"], [[plain, markdown.code(f"x{quoted}x"), "end"]]))
    assert page.rows[1] == [" ".join(plain.split()), " ".join(f"x{quoted}x".split()), "end"]
    assert Page(f"{markdown.fence(quoted)}\n\nafter").prose.strip() == "after"


def test_names_and_errors_full_of_markup_stay_text(tmp_path):
    name = NASTY.replace("/", "")[:70].replace("\\", "")
    source = "https://github.com/pytorch/pytorch/issues/1"
    about = subject(
        name,
        f"'''{NASTY}\n````\n'''",
        title=NASTY,
        source=source,
        notes=NASTY,
        reported_on={"hardware": NASTY},
    )
    failure = Evidence(result=Raised(Failure("E", traceback=f"{NASTY}\n```\n</details><b>")))
    records = [
        record(
            "crashes",
            repro=name,
            flags=name,
            env=name,
            reason=NASTY,
            evidence=failure,
            settings={"x": NASTY},
        )
    ]
    page = Page(render_issue(about, records, Store(tmp_path), tmp_path))
    assert page.tags <= {
        "p",
        "strong",
        "em",
        "h3",
        "h4",
        "blockquote",
        "a",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "ul",
        "li",
        "code",
        "pre",
        "details",
        "summary",
    }
    assert page.links == ["https://redirect.github.com/pytorch/pytorch/issues/1"]
    assert not re.search(r"@\w|#\d|GH-\d", page.prose)
    assert page.rows[1][:3] == ["cpu", "float32", name.strip()]
    assert NASTY in page.text


def test_5000_cells_fit_in_an_issue_which_says_what_it_left_out(tmp_path):
    axes = itertools.product(range(25), ("float32", "float16"), range(100))
    records = [
        record("rounding", f"2.{4 + minor}.0", dtype=dtype, flags=f"set-{n}-{'x' * 60}")
        for minor, dtype, n in axes
    ]
    records[1234] = dataclasses.replace(records[1234], verdict="diverges", reason="y" * 100_000)
    text = render_issue(subject(code="# long\n" * 30_000), records, Store(tmp_path), tmp_path)
    page = Page(text)
    assert len(records) == 5000
    assert len(text) <= 65_536
    assert ["cpu", records[1234].dtype, records[1234].flags] in [
        row[:3] for row in page.rows if "diverges" in row
    ]
    assert re.search(r"Left out to fit GitHub's limit: \d+ rows.*model\.py", page.text)


@pytest.mark.parametrize(
    ("cells", "device", "sentence"),
    [
        (
            [
                ("diverges", "2.12.1", "float32"),
                ("diverges", "2.12.1", "bfloat16"),
                ("identical", "2.14.1", "float32"),
                ("identical", "2.14.1", "bfloat16"),
            ],
            None,
            "The compiled program diverges from eager on torch 2.12.1 in every dtype that was run. "
            "It passes on 2.14.1.",
        ),
        (
            [
                ("identical", "2.12.1", "float32"),
                ("crashes", "2.12.1", "bfloat16"),
                ("identical", "2.14.1", "float32"),
                ("error", "2.14.1", "bfloat16"),
            ],
            None,
            "The compiled program crashes on torch 2.12.1 in bfloat16. "
            "1 combination gave no answer (error).",
        ),
        (
            [("rounding", "2.12.1", "float32")],
            "cpu",
            "Compiled and eager agree within rounding for these shapes and dtypes, "
            "and are about equally close to "
            "float64.",
        ),
        (
            [("identical", "2.12.1", "float32")],
            "cuda",
            "It was reported on cuda, which did not run here. These results are from cpu, "
            "and cannot rule out a bug "
            "on cuda. Compiled and eager agree bit for bit for these shapes and dtypes.",
        ),
        ([("inconclusive", "2.12.1", "float32")], None, "The result is inconclusive. Because."),
        (
            [("identical", "2.12.1", "float32"), ("inconclusive", "2.12.1", "bfloat16")],
            None,
            "Compiled and eager agree bit for bit for these shapes and dtypes. "
            "1 combination gave no answer "
            "(inconclusive).",
        ),
        (
            [("timeout", "2.12.1", "float32")],
            None,
            "Nothing was compared (the verdict is timeout). Because.",
        ),
    ],
)
def test_the_conclusion_claims_only_what_ran(cells, device, sentence):
    records = [record(verdict, torch, dtype=dtype) for verdict, torch, dtype in cells]
    assert conclude(subject(reported_on={"device": device}), records) == sentence


@pytest.mark.parametrize(("older", "newer"), [("diverges", "identical"), ("identical", "crashes")])
def test_a_long_list_of_releases_names_its_oldest_and_its_newest(older, newer):
    records = [record(older if minor < 10 else newer, f"2.{minor}.0") for minor in range(5, 16)]
    sentence = conclude(subject(), records)
    assert "2.5.0, 2.9.0 and 3 releases between them" in sentence
    assert "2.10.0, 2.15.0 and 4 releases between them" in sentence


def test_the_grid_marks_flags_without_effect_and_keeps_machines_apart():
    def cell(flags, digest, **more):
        return record(flags=flags, evidence=Evidence(compilation=Compilation(digest)), **more)

    other = {**MACHINE, "id": "ffffffff"}
    records = [
        cell("default", "a"),
        cell("idle", "a"),
        cell("real", "b"),
        cell("idle", "a", machine=other),
    ]
    rows = Page(build_grid(records, 9, 9).table).rows[1:]
    assert sorted((row[0], row[2], row[3]) for row in rows) == [
        ("cpu (M1)", "default", "identical"),
        ("cpu (M1)", "idle", "identical †"),
        ("cpu (M1)", "real", "identical"),
        ("cpu (M2)", "idle", "identical"),
    ]


def test_a_flip_whose_values_were_not_compared_has_a_place_in_the_grid():
    excused = Output(0, "out", "output", True, False, None, "its shape depends on rounding", "gt")
    assert (
        Page(build_grid([record("rounding", evidence=evidence(excused))], 9, 9).table).rows[1][3]
        == "rounding"
    )


def test_a_users_note_has_no_say_in_the_conclusion():
    noted = subject(notes=["Only the first 3 calls were recorded."])
    assert conclude(noted, [record()]) == conclude(subject(), [record()])


def test_the_headline_never_contradicts_the_line_below_it():
    figures = Differences(
        9, 9, 1.0, 1.0, 1.0, 1.0, 1.0, (0, 0), (0, 0), eager_error=1.0, compiled_error=1.4
    )
    further = Output(0, "out", "output", True, False, None, None, None, differences=figures)
    assert "as close" not in conclude(subject(), [record("rounding", evidence=evidence(further))])


@pytest.mark.parametrize("verdict", ["rounding", "inconclusive", "diverges"])
def test_only_a_failure_gets_a_title_and_a_bug_form(tmp_path, verdict):
    text = render_issue(subject(), [record(verdict, resolution=0.002)], Store(tmp_path), tmp_path)
    form = [
        words in text
        for words in ("Suggested title", "Describe the bug", "Error logs", "your own words")
    ]
    assert form == [verdict == "diverges"] * 4
    assert ("would have detected a relative error of 0.2%" in text and "--vary" in text) == (
        verdict == "rounding"
    )


def test_a_long_training_run_gets_a_short_table_with_the_first_step_outside_the_band(tmp_path):
    losses = Losses("out", True, [1.0] * 200, [1.0] * 77 + [1.5] * 122 + [None], [0.1] * 200)
    page = Page(
        render_issue(
            subject(),
            [record("diverges", evidence=evidence(losses=losses))],
            Store(tmp_path),
            tmp_path,
        )
    )
    assert "first differs by more than rounding at step 77" in page.text
    assert ["77", "1", "1.5", "0.5", "±0.1"] in page.rows
    assert page.rows[-1][:3] == ["199", "1", "not finite"]
    assert len(page.rows) < 20


def test_a_users_template_overrides_ours_file_by_file(project):
    store = Store(project / "results")
    store.save_subject(subject())
    store.save(record())
    Path("templates").mkdir()
    Path("templates/issue.md.j2").write_text("Mine: {{ conclusion }}")
    write_reports(store, project)
    assert (
        Path("results/bug/issue.md")
        .read_text()
        .startswith("Mine: Compiled and eager agree bit for bit")
    )
    assert "| repro |" in Path("results/summary.md").read_text()
    Path("templates/issue.md.j2").write_text("\n{% if %}")
    assert "issue.md.j2:2" in cli("report", status=2).stderr


def test_home_user_and_host_stay_out(monkeypatch):
    monkeypatch.setenv("HOME", "/srv/people/quokka")
    monkeypatch.setenv("LOGNAME", "quokka")
    monkeypatch.setattr("socket.gethostname", lambda: "burrow.example.org")
    paths.rules.cache_clear()
    text = paths.scrub(
        "/srv/people/quokka/a.py /tmp/torchinductor_quokka/b /home/other/c "
        "quokka@burrow.example.org"
    )
    paths.rules.cache_clear()
    assert text == ".../a.py <path> <path> <user>@<host>"


def test_junit_fails_only_what_is_unexpected():
    about = subject(expected={"torch": "2.9", "verdict": "diverges"})
    records = [
        record("diverges", "2.9.1"),
        record("diverges", reason="<\x00>"),
        record("error"),
        record("rounding"),
    ]
    suite = ElementTree.fromstring(render_junit([(about, records)]))[0]
    assert [case[0].tag for case in suite] == ["skipped", "failure", "error", "system-out"]
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == [
        "4",
        "1",
        "1",
        "1",
    ]


def test_the_step_summary_never_passes_what_github_keeps(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "step"))
    for _ in range(3):
        add_step_summary("a line\n" * 100_000)
    assert (tmp_path / "step").stat().st_size <= 1 << 20
    assert "Cut short" in (tmp_path / "step").read_text()


def test_the_terminal_ends_with_a_grid_then_findings_then_what_was_skipped():
    known = subject("known", expected=[{"verdict": "diverges"}])
    cuda = {"device": "cuda", "reason": "there is no GPU"}
    results = [
        (known, [record("diverges", "2.9.1", repro="known"), record("diverges", repro="known")]),
        (
            subject("new"),
            [record("skipped", "2.9.1", repro="new", **cuda), record("crashes", repro="new")],
        ),
        (
            subject("open"),
            [record("timeout", repro="open"), record("skipped", repro="open", **cuda)],
        ),
    ]
    assert render_terminal(results, verbose=False) == [
        "       2.9.1     2.16.0",
        "known  diverges  diverges",
        "new    skipped   crashes",
        "open             timeout",
        "",
        "Unexpected:",
        "  new/2.16.0/cpu/float32/default crashes: because",
        "No answer:",
        "  open/2.16.0/cpu/float32/default timeout: because",
        "As repro.yaml declares:",
        "  known/2.16.0/cpu/float32/default (and 1 more cell) diverges",
        "Skipped:",
        "  2 cells: there is no GPU",
    ]
    assert render_terminal(results, verbose=True)[0].startswith(
        "known: The compiled program diverges"
    )


def test_a_long_kernel_keeps_every_store_and_what_leads_to_it():
    loop = "for(int i=0; i<8; i++)\n" + "".join(
        f"        auto tmp{n} = tmp{n - 1} + {{0}};\n" for n in range(400)
    )
    loops = [
        f"{loop.format(number)}        tmp399.store(out_ptr{number});\n" for number in range(3)
    ]
    shown = shortened('extern "C" void kernel()\n' + "".join(loops))
    assert len(shown) <= KERNEL_LIMIT
    assert [
        f"tmp398 + {number};\n  tmp399.store(out_ptr{number});" in shown for number in range(3)
    ] == [True] * 3


def test_the_summary_says_once_what_holds_for_many_repros(tmp_path):
    results = [
        (subject(name, reported_on={"device": "cuda"}), [record(repro=name)]) for name in "abc"
    ]
    assert render_summary(results, tmp_path).count("did not run here") == 1


def test_a_script_is_said_to_fail_without_the_compiler_only_if_it_was_seen_to():
    failed = ScriptRun(Ending(1, Failure("ValueError", "no")), compiled=1)
    assert "without torch.compile" not in judge(Evidence(script=failed)).reason
    seen = dataclasses.replace(failed, without_compiler=failed.ending)
    assert (
        "Even without torch.compile, the script fails with ValueError"
        in judge(Evidence(script=seen)).reason
    )


def test_a_full_disk_is_named_by_its_folder(project):
    store = Store(project / "results")
    store.save_subject(subject())
    store.save(record())

    def full(path, *arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch("os.replace", full):
        message = cli("report", status=3).stderr
    assert f"cannot write to {project / 'results/bug'}, because its disk is full" in message


def test_a_long_list_of_mistakes_is_cut_short_with_a_count(project):
    Path("matrix.yaml").write_text("".join(f"key{number}: 1\n" for number in range(500)))
    lines = cli("run", "--list", status=2).stderr.splitlines()
    assert (len(lines), "and 480 more" in lines[-1]) == (21, True)


@pytest.mark.parametrize(
    ("operators", "named"),
    [
        (["amin", "amin"], "`amin`"),
        (["abs", "sum", "amin"], "`abs` with `sum` and `amin`"),
        (
            ["transpose", "matmul", "div", "add", "softmax"],
            "`matmul` with `softmax`, `transpose` and 2 more operators",
        ),
        ([], "`bug`"),
    ],
)
def test_the_title_names_the_backend_the_device_the_operators_the_dtype_and_the_symptom(
    operators, named
):
    crash = record("crashes", evidence=Evidence(result=Death(-8)))
    title = opening_of(crash, [crash], {"operators": operators}, None, None).title
    assert title == f"[inductor][cpu] {named} on float32 crashes with SIGFPE"
