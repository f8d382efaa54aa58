"""Issues and zips, as far as they can be read without running anything."""

import ast
import json
import stat
import zipfile
from pathlib import Path

import pytest
from helpers import SAMPLE, cli, serve
from repromatrix.driver.errors import InputError
from repromatrix.driver.files import read_text
from repromatrix.driver.sources import archives
from repromatrix.driver.sources.issues import find_script
from repromatrix.driver.sources.requirements import read_requirements
from repromatrix.driver.sources.scripts import declared_requirements, read_script

SCRIPT = "import torch\n\ndef f(x):\n    return x + 1\n\ntorch.compile(f)(torch.ones(3))\n"
ISSUE = (
    f"### Bug\n\n```sh\npip install torch\n```\n\n```python\n{SCRIPT}```\n"
    "\n```\nTraceback: torch.compile failed (\n```\n"
)


@pytest.mark.parametrize(
    "data",
    [
        ISSUE.encode(),
        ISSUE.replace("\n", "\r\n").encode("utf-16"),
        ISSUE.replace("```", "~~~~").encode("utf-8-sig"),
        f"<details>\n<summary>code</summary>\n```py\n{SCRIPT}```\n</details>".encode(),
        f"It fails for me.\n\n{SCRIPT}\nOutput\nmax_diff: 1.5\nAny idea why?".encode(),
        (
            "```\n" + "".join(f">>> {line}\n" for line in SCRIPT.splitlines()) + "tensor([2.])\n```"
        ).encode(),
    ],
)
def test_the_script_is_found_among_an_issues_blocks(tmp_path, data):
    (tmp_path / "issue.md").write_bytes(data)
    assert find_script(read_text(tmp_path / "issue.md", 9999), "issue.md") == (SCRIPT, 1)


def test_a_block_gets_the_earlier_ones_it_needs_and_the_usual_imports():
    script, _ = find_script(
        "```\nunused = 1\n```\n```\nnet = nn.ReLU()\n```\n```\ntorch.compile(net)(torch.ones(1))\n"
        "```",
        "x",
    )
    assert script == (
        "import torch\nfrom torch import nn\nnet = nn.ReLU()\n\ntorch.compile(net)(torch.ones(1))\n"
    )


def test_an_issue_without_a_script_says_so():
    with pytest.raises(InputError, match="no code block"):
        find_script("torch.compile is slow\n```\nimport torch\n```", "x")


def test_code_from_a_url_is_shown_and_not_run_without_a_yes(project):
    body = json.dumps(
        {"title": "t", "body": ISSUE.replace("def f", "open('ran', 'w')\ndef f")}
    ).encode()
    with serve({"/repos/o/r/issues/7": body}) as (address, requests):
        variables = {"GITHUB_API_URL": address, "GITHUB_TOKEN": "secret"}
        done = cli("add", "https://github.com/o/r/issues/7", env=variables, status=2)
        assert (
            "no such issue"
            in cli("add", "https://github.com/o/r/issues/8", env=variables, status=2).stderr
        )
        assert "not a GitHub issue" in cli("add", f"{address}/o/r", env=variables, status=2).stderr
    assert "open('ran', 'w')" in done.stderr
    assert "only with your consent" in done.stderr
    assert requests[0][1]["Authorization"] == "Bearer secret"
    assert not list(project.rglob("ran"))


def link():
    member = zipfile.ZipInfo("link")
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    return member


@pytest.mark.parametrize(
    "member",
    ["../escaped", "a/../../escaped", "..\\escaped", "C:/escaped", "/escaped", link()],
    ids=str,
)
def test_a_zip_cannot_write_outside_its_folder(project, member):
    with zipfile.ZipFile("bad.zip", "w") as archive:
        archive.writestr(member, "x")
    with pytest.raises(InputError, match="leads outside"):
        archives.unpack(Path("bad.zip"))
    assert not list(project.rglob("escaped"))


def test_a_zip_cannot_unpack_past_the_limit(project, monkeypatch):
    monkeypatch.setattr(archives, "SIZE_LIMIT", 1 << 20)
    with zipfile.ZipFile("big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(2 << 20))
    with pytest.raises(InputError, match="past the limit"):
        archives.unpack(Path("big.zip"))


def test_a_zipped_bundle_is_added_whole_and_nothing_is_overwritten(project):
    with zipfile.ZipFile("their bug.zip", "w") as archive:
        for file in SAMPLE.glob("*.*"):
            archive.write(file, file.name)
    cli("add", "their bug.zip", "--torch", "2.16.0", status=0)
    assert all(
        Path("repros/their bug", file.name).read_bytes() == file.read_bytes()
        for file in SAMPLE.glob("*.*")
    )
    assert "exists already" in cli("add", "their bug.zip", "--torch", "2.16.0", status=2).stderr
    Path("broken.zip").write_text("no zip")
    assert "not a zip" in cli("run", "broken.zip", "--torch", "2.16.0", status=2).stderr


PLAIN = "import torch\ndef f(x):\n    return x % 2\nf(1)\n"
PASTED = {
    "prompt": (
        ">>> import torch\n>>> def f(x):\n...     return x % 2\n...\n>>> f(1)\ntensor([1,\n"
        "        ...])\n"
    ),
    "indented prompt": (
        "Python 3.11\n  >>> import torch\n  >>> def f(x):\n  ...     return x % 2\n  >>> f(1)\n1\n"
        ">>>\n"
    ),
    "ipython": "In [1]: import torch\n\nIn [2]: def f(x):\n   ...:     return x % 2\n   ...:"
    "\n\nIn [3]: %time f(1)\nOut[3]: 1",
    "magics": "!pip install torch\nimport torch\n%matplotlib inline\ndef f(x):\n    !ls\n"
    "    return (x\n% 2)\n%timeit -n 3 f(1)",
}


def statements(code):
    return [
        line
        for line in ast.unparse(ast.parse(code)).splitlines()
        if line.strip() not in ("", "pass")
    ]


@pytest.mark.parametrize("name", PASTED)
def test_what_was_pasted_reads_as_the_plain_script(tmp_path, name):
    (tmp_path / "bug.py").write_text(PASTED[name])
    assert statements(read_script(tmp_path / "bug.py")) == statements(PLAIN)


def test_a_prompt_goes_on_after_a_statement_that_raised(tmp_path):
    (tmp_path / "bug.py").write_text(
        ">>> 1 / 0\nTraceback (most recent call last):\nZeroDivisionError\n>>> done = True\n"
    )
    exec(read_script(tmp_path / "bug.py"), namespace := {})
    assert namespace["done"]


def test_a_notebook_is_its_code_cells(tmp_path):
    sources = ["%%time\nimport torch", "%%bash\nrm -r *", "def f(x):\n    return x % 2", "f?\nf(1)"]
    cells = [
        {"cell_type": "code", "source": source, "metadata": {}, "outputs": []} for source in sources
    ]
    cells.append({"cell_type": "markdown", "source": "Some words.", "metadata": {}})
    (tmp_path / "a.ipynb").write_text(
        json.dumps({"nbformat": 4, "nbformat_minor": 2, "metadata": {}, "cells": cells})
    )
    assert statements(read_script(tmp_path / "a.ipynb")) == statements(PLAIN)


@pytest.mark.parametrize(
    "sources",
    [
        ["!pip install torch \\\n    numpy", "done = 1"],
        ["pip install torch", "ls", "done = 1"],
        ["time = 2", "time -1", "done = time - 1"],
        ["    if True:\n        done = 1"],
        ["t = %timeit -o -n1 -r 1 abs(1)\ndone = int(t.best > 0)"],
        ["done = %time abs(-1)"],
        ["files = !ls\ndone = 1 + len(files)"],
        ["if True:\n    %time for done in range(2): pass"],
        ["%%capture shown\n!ls\ndone = 1", "shown.show()"],
        ["%%timeit -n 1 start = 1\ndone = start"],
        ["%%writefile made.txt\n1", "with open('made.txt') as file:\n    done = int(file.read())"],
        [
            "text = '''\n!not a command\n%nor a magic\n'''\ndone = int(text.count('!not') and (3\n"
            "% 2))"
        ],
    ],
)
def test_a_notebook_runs_as_it_did_in_ipython(tmp_path, monkeypatch, sources):
    monkeypatch.chdir(tmp_path)
    cells = [
        {"cell_type": "code", "source": source, "metadata": {}, "outputs": []} for source in sources
    ]
    (tmp_path / "a.ipynb").write_text(
        json.dumps({"nbformat": 4, "nbformat_minor": 2, "metadata": {}, "cells": cells})
    )
    exec(read_script(tmp_path / "a.ipynb"), namespace := {})
    assert namespace["done"] == 1


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "{}",
        "print(1)",
        '{"nbformat": 4}',
        '{"nbformat": 4, "cells": [1]}',
        '{"nbformat": 9}',
    ],
)
def test_what_is_no_notebook_is_refused(tmp_path, text):
    (tmp_path / "a.ipynb").write_text(text)
    with pytest.raises(InputError, match="not a Jupyter notebook"):
        read_script(tmp_path / "a.ipynb")


def test_a_script_declares_its_packages():
    block = "# /// script\n# dependencies = [\n#   {}\n# ]\n# ///\n"
    listed = '"torch==2.1", "einops>=0.8", "pywin32; os_name == \'nt\'", "tqdm; os_name != \'nt\'"'
    assert declared_requirements(block.format(listed), "a.py") == ["einops>=0.8", "tqdm"]
    for wrong in ('"a @ https://example.org/a.whl"', '"unclosed', '"not a name"'):
        with pytest.raises(InputError, match="in its `# /// script` block"):
            declared_requirements(block.format(wrong), "a.py")


def test_a_requirements_file_gives_its_packages_and_leaves_torch_to_the_matrix(tmp_path):
    (tmp_path / "base.txt").write_text("einops>=0.8  # For attention.\n-r requirements.txt\n")
    lines = [
        "-r base.txt",
        "--extra-index-url https://example.org/simple",
        "torch==2.1.0+cu121",
        "torchvision==0.16",
    ]
    lines += [
        "nvidia-cublas-cu12==12.1",
        "-e .",
        "tqdm==4.66 \\\n    --hash=sha256:00",
        "pywin32; os_name == 'nt'",
    ]
    (tmp_path / "requirements.txt").write_bytes("\r\n".join(lines).encode("utf-16"))
    said = []
    assert read_requirements(tmp_path / "requirements.txt", said.append) == [
        "einops>=0.8",
        "torchvision",
        "tqdm==4.66",
    ]
    assert len(said) == 2
    (tmp_path / "base.txt").write_text("einops\ngit+https://example.org/a.git")
    with pytest.raises(InputError, match=r"base\.txt:2: "):
        read_requirements(tmp_path / "base.txt", said.append)
