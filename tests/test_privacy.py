"""Nothing that is made for sharing holds a private value."""

import ast
import json
import textwrap
import zipfile
from unittest import mock

import pytest
from helpers import HEADER, NEW, cli, plain_python
from repromatrix.core.evidence import Evidence, Raised, Stage
from repromatrix.core.failures import CONCEALS, describe_error
from repromatrix.core.judge import judge
from repromatrix.core.private_text import conceal
from repromatrix.core.serial import to_json
from repromatrix.driver.privacy.concealing import Concealer
from repromatrix.driver.privacy.paths import scrub
from repromatrix.driver.privacy.stripping import Omissions, neutral_texts, strip, unread_state
from repromatrix.driver.privacy.survey import survey

SETTINGS = '''
"""MARKER in a docstring."""
PASSWORD = "MARKER-in-a-module"  # MARKER in a comment


def connect():
    return "MARKER-unused"


def shifted(x, offset):
    return x + offset
'''
PROJECT = """
import argparse, dataclasses, pathlib
import settings


@dataclasses.dataclass
class Config:
    token: str
    secret: str
    account: int
    data: str
    offset: int


class Net(nn.Module):
    "MARKER in a class."

    def __init__(self, config, owner):
        super().__init__()
        self.config, self.owner = config, owner

    def forward(self, batch):
        x = settings.shifted(batch["pixels"], self.config.offset)
        total = torch.einsum("ij->i", x) + compiling()
        return {"total": total, batch["names"][0]: total * 2}

    def upload(self):
        return self.config.token, "MARKER-in-a-method"


parser = argparse.ArgumentParser()
parser.add_argument("--data")
data = parser.parse_args().data
secret = pathlib.Path(".env").read_text()
config = Config(os.environ["MY_TOKEN"], secret, int(os.environ["ACCOUNT"]), data, 1)
print("marker".upper(), "printed", config)
batch = {
    "pixels": torch.randn(4, 3) + 7.25,
    "names": [f"{'marker'.upper()}-patient-{number}.png" for number in range(40)],
    "ids": torch.tensor([31415926, 27182818]),
    "ages": {"marker".upper() + "-alice": 31415926},
}
torch.compile(Net(config, config.account), backend="eager")(batch)
"""
OPTIONS = ["--torch", NEW, "--env", "MY_TOKEN=MARKER-token", "--env", "ACCOUNT=48151623"]
MARKERS = (b"MARKER", b"48151623", b"31415926", (31415926).to_bytes(8, "little"))


def leaks(folder, *outputs):
    """Every file is searched, and every file within a zip or a tensor file."""
    found = {f"output {number}": text.encode() for number, text in enumerate(outputs)}

    def unpack(name, file):
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                for member in archive.namelist():
                    found[f"{name}/{member}"] = member.encode() + archive.read(member)
                    unpack(f"{name}/{member}", archive.open(member))

    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        found[str(path.relative_to(folder))] = path.name.encode() + path.read_bytes()
        unpack(path.name, path)
    places = ((name, data, data.find(marker)) for name, data in found.items() for marker in MARKERS)
    return {name: data[max(0, at - 80) : at + 40] for name, data, at in places if at >= 0}


@pytest.fixture
def folders(tmp_path):
    """The project, and the folder from which it is run and into which all is written."""
    for name in ("MARKER project", "shared"):
        (tmp_path / name).mkdir()
    (tmp_path / "MARKER project/.env").write_text("MARKER-from-dotenv")
    (tmp_path / "MARKER project/settings.py").write_text(SETTINGS)
    return tmp_path / "MARKER project", tmp_path / "shared"


@pytest.mark.workers
def test_no_command_shares_a_private_value_and_the_script_still_fails(folders):
    project, shared = folders
    (project / "train.py").write_text(HEADER + PROJECT)
    options = [project / "train.py", *OPTIONS, "--args=--data /mnt/MARKER/scans"]
    outputs = [
        cli("run", *options, "--json", "--junit", "junit.xml", cwd=shared, status=1).stdout,
        cli("export", *options, "-o", "repro.py", cwd=shared, status=0).stdout,
        cli("pack", *options, cwd=shared, status=0).stdout,
    ]
    assert leaks(shared, *outputs) == {}
    outputs.append(cli("triage", *options, "--no-bisect", cwd=shared, status=1).stdout)
    assert (shared / "results/train/minimal/model.py").exists()
    assert leaks(shared, *outputs) == {}
    assert "Before you post" not in (shared / "results/train/issue.md").read_text()

    done = plain_python("repro.py", cwd=shared)
    assert (done.returncode, "AssertionError" in done.stderr) == (1, True), done.stderr
    assert (
        "diverges"
        in cli(
            "run", "train.zip", "--torch", NEW, "--no-script", "--results", "again", cwd=shared
        ).stdout
    )


ENDINGS = {
    "only_as_written": (
        "KEY = 'MARKER-literal'  # MARKER\nname = 'marker'.upper()\nprint(name)\n"
        "fast(lambda x: (torch.set_grad_enabled(not compiling()), x + 1)[1])(x)\n"
        "raise ValueError(f'{name}-{KEY[2:]}')",
        "diverges",
    ),
    "passes": (
        "net = nn.Tanh()\nnet.note = secret\nfast(net)(x)\nprint(secret)\n{}['marker'.upper()]",
        "identical",
    ),
    "crashes": (
        "def f(x, note):\n    if compiling():\n        torch._dynamo.graph_break()\n"
        "        float(note)\n"
        "    return x + 1\nfast(f)(x, secret)",
        "crashes",
    ),
    "dies": (
        "def f(x):\n    print(secret, flush=True)\n    return x + 1\n"
        "torch.compile(f, backend=lambda graph, inputs: lambda *args: os.abort())(x)",
        "crashes",
    ),
    "prints_our_words": (
        "print('compiled', 'element')\nfast(lambda x: x + compiling())(x)",
        "diverges",
    ),
    "wrong_text": (
        "fast(lambda x, note: (x + 1, note.upper() if compiling() else note))(x, secret)",
        "diverges",
    ),
    "never_runs": ("open('/mnt/' + secret.upper() + '/data.bin')\nfast(torch.sin)(x)", None),
}


@pytest.mark.workers
def test_messages_logs_and_scripts_without_a_bundle_share_none_either(folders):
    project, shared = folders
    start = (
        "fast = lambda f: torch.compile(f, backend='eager')\nx, secret = torch.ones(4), "
        "open('.env').read()\n"
    )
    for name, (code, _) in ENDINGS.items():
        (project / f"{name}.py").write_text(HEADER + start + code)
    scripts = [project / f"{name}.py" for name in ENDINGS]
    done = cli("run", *scripts, *OPTIONS, "--json", "--junit", "junit.xml", cwd=shared, status=1)
    verdicts = {cell["repro"]: cell["verdict"] for cell in json.loads(done.stdout)["cells"]}
    assert verdicts == {name: verdict for name, (_, verdict) in ENDINGS.items() if verdict}
    assert leaks(shared, done.stdout) == {}
    assert "elements" in (page := (shared / "results/prints_our_words/issue.md").read_text())
    assert "private" not in page
    assert (
        "torch.set_grad_enabled(not compiling())"
        in (shared / "results/only_as_written/issue.md").read_text()
    )
    # The user is told, on their own terminal.
    assert "'/mnt/MARKER-FROM-DOTENV/data.bin'" in done.stderr


@pytest.mark.workers
def test_what_the_failure_needs_is_named_and_a_variable_is_never_written(tmp_path):
    scripts = {
        "values": (
            "f = lambda x: x + compiling() * (x == 0.123456).any()\nx = torch.tensor([0.123456, "
            "2.5, 7.1])"
        ),
        "string": "class F:\n    def __call__(self, x):\n        return x + compiling() * (len(self.kind) == 9)\n"
        "f, x = F(), torch.ones(2)\nf.kind = 'grapefrui'",
        "variable": "kind = os.environ['MY_TOKEN']\nf = lambda x: x + compiling() * (len(kind) == 12)\n"
        "x = torch.ones(2)",
    }
    for name, code in scripts.items():
        (tmp_path / f"{name}.py").write_text(
            f"{HEADER}{code}\ntorch.compile(f, backend='eager')(x)"
        )
    done = cli("run", *(f"{name}.py" for name in scripts), *OPTIONS, cwd=tmp_path, status=1)
    page = {name: (tmp_path / f"results/{name}/issue.md").read_text() for name in scripts}
    assert (
        "**Before you post this:** The script holds real values of your tensors" in page["values"]
    )
    assert "values: The script holds real values of your tensors" in done.stderr
    assert "The script holds 1 string ('grapefrui')" in page["string"]
    assert "needs the value of the variable MY_TOKEN, which is never written" in done.stderr
    assert leaks(tmp_path / "results") == {}


@pytest.mark.parametrize(
    ("text", "private", "concealed"),
    [
        ("no key 'sk-live-1234'", "sk-live-1234", "no key '<private>'"),
        (
            "it is 'a long secret that the message has cu",
            "a long secret that the message has cut short",
            "it is '<private>",
        ),
        ("got 'two\\nlines'", "two\nlines", "got '<private>'"),
        ("the call, recalled", "call", "the <private>, recalled"),
        ("bfloat16 on cuda:0, 1024 of them", "bfloat16", "bfloat16 on cuda:0, 1024 of them"),
        ("1024 of them", "1024", "1024 of them"),
    ],
)
def test_concealing(text, private, concealed):
    assert conceal(text, [private]) == concealed


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ('File "/srv/acme corp/train.py", line 3', 'File ".../train.py", line 3'),
        ("cannot read /mnt/patients/alice.png now", "cannot read <path> now"),
        ("g++ -I/opt/acme/include /usr/include/math.h", "g++ -I<path> /usr/include/math.h"),
        (
            "https://example.org/a/b, bug/2.16.0/cpu, (a + b)/c/d",
            "https://example.org/a/b, bug/2.16.0/cpu, (a + b)/c/d",
        ),
    ],
)
def test_paths_lose_their_folders(text, scrubbed):
    assert scrub(text) == scrubbed


def test_concealing_a_message_never_changes_whose_fault_it_is(monkeypatch):
    monkeypatch.setenv(CONCEALS, "1")
    failure = describe_error(RuntimeError("out of memory in secret-job"), ["memory", "secret-job"])
    found = judge(Evidence(Stage.COMPILED, Raised(failure)))
    assert (found.verdict, "secret" in found.reason) == ("error", False)


def test_a_traceback_loses_the_programs_strings_and_none_of_its_own_words(monkeypatch):
    monkeypatch.setenv(CONCEALS, "1")
    text = "in args of 'alice': no kwargs for bob-4711"
    try:
        json.loads("{}", object_hook=mock.Mock(side_effect=RuntimeError(text)))
    except RuntimeError as error:
        library_frames = error.with_traceback(error.__traceback__.tb_next)
        failure = describe_error(library_frames, {"args": "bob-4711", "alice": "decode"})
    concealer = Concealer(survey({}, is_bundle=False), frozenset(), frozenset(), "")
    public = concealer.data(to_json(failure))
    assert public["message"] == "in args of <private>: no kwargs for <private>"
    assert public["traceback"].count("<private>") == 2
    assert ".decode(s)" in public["traceback"]


def test_a_stripped_script_keeps_its_logic_and_its_line_numbers():
    code = textwrap.dedent('''\
        """Secret notes,
        on two lines."""
        def load(name="secret.csv"):  # secret
            "secret"
        query = """secret
            query"""; mode = "mean"
        print(f"é secret {batch['pixels']:.3f}", b"secret bytes")
        last = 1
        ''')
    found = survey({"script": code}, is_bundle=False)
    stripped = strip(code, "script", found, Omissions(neutral_texts(list(found.texts))))
    assert "secret" not in stripped.lower()
    assert all(kept in stripped for kept in ('mode = "mean"', "batch['pixels']:.3f"))
    assert ast.parse(stripped).body[-1].lineno == 8


def test_state_that_no_code_reads_is_dropped_and_a_librarys_is_not():
    code = textwrap.dedent("""\
        class Config: ...
        def f(x):
            return x * config.scale
        def build():
            config = object.__new__(Config)
            vars(config).update(scale=2, account=1234)
            theirs = object.__new__(transformers.GPT2Config)
            vars(theirs).update(heads=4)
            net = nn.Linear(2, 2, bias=False)
            net.owner = 77
            return f
        """)
    found = survey({"model.py": code}, is_bundle=True)
    assert unread_state(code, found) == ["owner", "account"]
    stripped = strip(code, "model", found, Omissions(state=frozenset({"owner", "account"})))
    assert stripped == code.replace(", account=1234", "").replace("    net.owner = 77\n", "")


VARIED = """
import settings


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.key = os.environ["MY_TOKEN"]
        self.root = "/srv/MARKER-path/records"
        self.route = "MARKER-from -> MARKER-to"
        self.account = 31415926
        self.register_buffer("ids", torch.tensor([31415926, 48151623]))

    def forward(self, x, name):  # MARKER in a comment
        total = settings.shifted(x, 1) + self.ids.new_zeros(())
        return total + compiling() * (x == 0).all() if self.route and self.account else None


torch.compile(Net(), backend="eager")(torch.tensor([31415926, 5, 7]), "MARKER-name")
"""
KERNEL = '''
"""MARKER in a docstring."""
import settings  # Ask MARKER.

KEY = "MARKER-literal"


class Model(nn.Module):
    def forward(self, x):
        return x.abs()


class ModelNew(nn.Module):
    def forward(self, x):
        return settings.shifted(x, 0)  # MARKER in a comment


get_inputs = lambda: [torch.rand(8, 16)]
get_init_inputs = lambda: []
'''


@pytest.mark.workers
@pytest.mark.parametrize(
    ("code", "more"),
    [(VARIED, ["--args=-pMARKER-password"]), (KERNEL, [])],
    ids=["script", "kernel"],
)
def test_variants_and_kernel_files_share_none(folders, code, more):
    project, shared = folders
    (project / "job.py").write_text(HEADER + code)
    options = [project / "job.py", *OPTIONS, *more, "--vary"]
    done = cli("run", *options, "--json", "--junit", "junit.xml", cwd=shared, status=1)
    variant = next((shared / "results/job/variants").iterdir())
    assert leaks(shared, done.stdout) == {}
    cli(
        "run",
        variant,
        "--torch",
        NEW,
        "--no-script",
        "--no-vary",
        "--results",
        "again",
        cwd=shared,
        status=1,
    )


@pytest.mark.workers
def test_the_terminal_shows_the_users_own_keys_and_the_report_does_not(folders):
    project, shared = folders
    code = (
        "torch.compile(lambda x, key: {key: x + compiling()}, backend='eager')(torch.ones(2), "
        "open('.env').read())"
    )
    (project / "job.py").write_text(HEADER + code)
    assert (
        "MARKER-from-dotenv"
        in cli("run", project / "job.py", *OPTIONS, cwd=shared, status=1).stdout
    )
    assert leaks(shared) == {}
