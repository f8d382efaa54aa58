"""A torch whose private API has changed is played by a copy of the package that misreads it."""

import pytest
from helpers import NEW, OLD, cells, cli_json, copy_package, write_bundle

pytestmark = pytest.mark.workers
MISREADINGS = {
    "__init__.py": [
        ("return self.dispatch(real, args, kwargs or {})", "return func(*args, **kwargs or {})"),
        ("_dynamo_dynamic_indices", "_renamed"),
    ],
    "shortcuts.py": [('hasattr(cache, "_get_tmp_dir")', 'hasattr(cache, "_renamed")')],
}


def test_supported_releases_are_sound_and_a_missing_gpu_is_said(tmp_path):
    checks = cli_json(
        "doctor", "--torch", OLD, "--torch", NEW, "--device", "cpu", cwd=tmp_path, status=0
    )["checks"]
    assert [(check["name"], check["ok"]) for check in checks] == [
        (name, True) for name in ("counters", "replays", "marks", "caches")
    ] * 2
    (check,) = cli_json(
        "doctor", "--torch", NEW, "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""}, status=3
    )["checks"]
    assert (check["ok"], check["detail"].partition(",")[0]) == (
        False,
        "This machine has no CUDA GPU",
    )


def test_what_fails_there_turns_the_passes_that_rest_on_it_inconclusive(tmp_path):
    copy_package(tmp_path)
    for name, edits in MISREADINGS.items():
        path = tmp_path / "repromatrix/engine/torch_private" / name
        for old, new in edits:
            assert old in path.read_text()
            path.write_text(path.read_text().replace(old, new))
    checks = cli_json(
        "doctor", "--torch", NEW, "--device", "cpu", cwd=tmp_path, process=True, status=3
    )["checks"]
    assert [check["name"] for check in checks if not check["ok"]] == ["replays", "marks", "caches"]
    write_bundle(tmp_path / "repros/traced", "f = torch.sin", "settings: {backend: eager}")
    write_bundle(tmp_path / "repros/built", "f = lambda x: x + 1")
    found = cells("--torch", NEW, "--device", "cpu", cwd=tmp_path, process=True, status=3)
    assert (found["traced"]["verdict"], found["built"]["verdict"]) == ("identical", "inconclusive")
    assert "fails the caches check of `repromatrix doctor`" in found["built"]["reason"]
