"""GitHub and Slurm, each by a stand-in. tests/test_environments.py has the package indexes."""

import json
import os
import types

import pytest
from helpers import serve
from repromatrix.driver.environments.releases import Release
from repromatrix.driver.hosts import slurm
from repromatrix.driver.releases.bisect import compare_link
from repromatrix.driver.sources.github import fetch_issue


def page(**fields):
    return json.dumps(fields).encode()


@pytest.fixture
def github(monkeypatch):
    pages = {}
    with serve(pages) as (address, requests):
        monkeypatch.setenv("GITHUB_API_URL", address)
        monkeypatch.setenv("GITHUB_TOKEN", "secret")
        yield pages, requests


@pytest.mark.parametrize(
    ("link", "path"),
    [
        ("7#discussion_r12", "pulls/comments/12"),
        ("7/files#r12", "pulls/comments/12"),
        ("7#pullrequestreview-12", "pulls/7/reviews/12"),
        ("7#issuecomment-12", "issues/comments/12"),
        ("7#issue-12", "issues/7"),
    ],
)
def test_a_link_fetches_the_comment_that_it_names(github, link, path):
    github[0].update(
        {
            "/repos/o/r/issues/7": page(body="the pull request"),
            f"/repos/o/r/{path}": page(body="wanted"),
        }
    )
    assert fetch_issue(f"https://github.com/o/r/pull/{link}").body == "wanted"


def test_the_token_follows_a_moved_issue_within_the_api_and_no_further(github):
    pages, requests = github
    with serve({"/7": page(body="elsewhere")}) as (other, others_requests):
        pages.update(
            {
                "/repos/o/r/issues/7": "/repositories/1/issues/9",
                "/repositories/1/issues/9": f"{other}/7",
            }
        )
        assert fetch_issue("https://github.com/o/r/issues/7").body == "elsewhere"
    assert [headers["Authorization"] for _, headers in requests + others_requests] == [
        "Bearer secret"
    ] * 2 + [None]


def test_nightlies_are_compared_by_their_commits_on_main_or_not_at_all(github):
    for nightly, main in (("n1", "a" * 40), ("n2", "b" * 40)):
        github[0][f"/repos/pytorch/pytorch/git/commits/{nightly}"] = page(
            message=f"2026-12-01 nightly release ({main})"
        )
    stable, *nightlies = map(Release.of, ("2.16.0", "2.17.0.dev20261201", "2.17.0.dev20261202"))
    assert compare_link(nightlies, ["n1", "n2"]).endswith(f"/compare/{'a' * 40}...{'b' * 40}")
    assert compare_link([stable, nightlies[0]], ["tag", "n1"]).endswith(
        f"/compare/tag...{'a' * 40}"
    )
    assert compare_link(nightlies, ["n1", "unknown"]) is None


def test_a_job_in_a_hidden_partition_has_not_ended(tmp_path, monkeypatch):
    (tmp_path / "squeue").write_text(
        '#!/bin/sh\necho 1_0\ncase " $* " in *" --all "*) echo 2_0;; esac\n'
    )
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert slurm.queued([types.SimpleNamespace(job_id=name) for name in ("1_0", "2_0", "3_0")]) == {
        "1_0",
        "2_0",
    }
