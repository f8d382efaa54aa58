"""Writing every page for a results folder."""

from pathlib import Path

from ..errors import InputError
from ..results.outdated import remove_outdated
from ..results.store import Store
from .issue import render_issue
from .page import render_page
from .summary import Results, render_summary


def load_results(store: Store) -> Results:
    results = [
        (subject, records) for subject in store.subjects() if (records := store.records(subject))
    ]
    if not results:
        raise InputError(
            f"{store.folder}: there are no results here. `repromatrix run` makes some."
        )
    return results


def write_reports(store: Store, project: Path) -> Results:
    results = load_results(store)
    pages = {}
    for subject, records in results:
        remove_outdated(store, subject, records)
        issue = render_issue(subject, records, store, project)
        pages[subject.name] = store.own.write(store.of(subject.name) / "issue.md", issue).name
    store.own.write(store.folder / "summary.md", render_summary(results, project, pages))
    store.own.write(store.folder / "index.html", render_page(results, project))
    return results
