import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import SAMPLE, cli
from hypothesis import given
from hypothesis import strategies as st
from repromatrix.driver.cells import plan
from repromatrix.driver.config.bundle import load_bundle
from repromatrix.driver.config.schema import Exclusion
from repromatrix.driver.environments.releases import Release

BUNDLES = [load_bundle(SAMPLE, name=name) for name in ("a", "b[1]", "é c")]
MATRIX = (
    "torch: [2.12.1, 2.16.0]\ndevices: [cpu, cuda]\ndtypes: [fp32, bf16]\nflags: [default, "
    "max-autotune]\n"
)


def some(*values):
    return st.lists(st.sampled_from(values), min_size=1, max_size=4)


grids = st.builds(
    lambda count, releases, devices, dtypes, flags: [
        plan.BundleAxes(
            bundle, [Release.of(r) for r in releases], devices, dtypes, {name: {} for name in flags}
        )
        for bundle in BUNDLES[:count]
    ],
    st.integers(1, 3),
    some("2.9.1", "2.10.0", "2.16.0"),
    some("cpu", "cuda"),
    some("native", "float16"),
    some("default", "x*"),
)


def listed(*arguments):
    return cli("run", "--list", *arguments, status=0).stdout.splitlines()


@given(grids)
def test_expansion_has_each_combination_once_and_each_id_selects_its_cell(grids):
    ids = [cell.id for cell in plan.expand(grids)]
    first = grids[0]
    assert len(ids) == len(set(ids))
    assert len(ids) == len(grids) * len({*first.releases}) * len({*first.devices}) * len(
        {*first.dtypes}
    ) * len(first.flag_sets)
    assert all(plan.selects(cell_id, cell_id) for cell_id in ids)


@given(grids)
def test_exclusion_removes_exactly_what_it_names(grids):
    rule = Exclusion.model_validate({"devices": "cpu", "torch": "<2.10"})
    kept = plan.expand([plan.BundleAxes(**{**vars(grid), "exclude": [rule]}) for grid in grids])
    assert [c.id for c in kept] == [
        c.id for c in plan.expand(grids) if (c.device, c.torch) != ("cpu", "2.9.1")
    ]


@given(grids, st.integers(1, 12))
def test_shards_are_disjoint_and_cover_the_matrix(grids, count):
    cells = plan.expand(grids)
    shards = [
        cell.id for number in range(1, count + 1) for cell in plan.shard(cells, number, count)
    ]
    assert sorted(shards) == sorted(cell.id for cell in cells)


def test_the_command_line_replaces_a_bundles_axes_which_replace_the_files(project):
    Path("matrix.yaml").write_text(MATRIX + "exclude: {devices: cuda}")
    shutil.copytree("repros/sample", "repros/own é")
    Path("repros/own é/repro.yaml").write_text(
        "matrix: {dtypes: half, flags: {mine: {freezing: true}}, torch: 2.9.1}"
    )
    assert len(listed("sample")) == 8
    assert listed("own é") == ["own é/2.9.1/cpu/float16/mine"]
    assert listed("own é", "--dtype", "fp64", "--torch", "2.10.0+cu126") == [
        "own é/2.10.0/cpu/float64/mine"
    ]


def test_cells_are_selected_by_id_or_glob(project):
    Path("matrix.yaml").write_text(MATRIX)
    assert listed("sample/2.16.0/cpu/bfloat16/default") == ["sample/2.16.0/cpu/bfloat16/default"]
    assert listed("sample/2.9.1/cpu/float16/dynamic") == ["sample/2.9.1/cpu/float16/dynamic"]
    assert len(listed("s*/*/cuda")) == len(listed("-k", "*/max-*")) == 8
    assert "selects no cell" in cli("run", "-k", "*/tpu/*", status=2).stderr
    assert 'Did you mean "sample"?' in cli("run", "sampel", status=2).stderr


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (MATRIX + "exclude: {flags: max-autotun}", 'Did you mean "max-autotune"?'),
        (MATRIX + "exclude: {devices: [cpu, cuda]}", "leaves no cell"),
        (
            "torch: [{name: x, version: 2.9.1}, {name: x, version: 2.16.0}]",
            'two environments are called "x"',
        ),
        ("torch: {python: ./nowhere}", "there is no interpreter"),
        (
            f"torch: [{', '.join(f'{{name: e{n}, version: 2.9.1}}' for n in range(400))}]\n"
            f"flags: {{{', '.join(f'f{n}: {{}}' for n in range(400))}}}",
            "160,000 cells, and the limit is 100,000",
        ),
    ],
    ids=range(5),
)
def test_a_matrix_that_cannot_be_meant_is_refused(project, matrix, message):
    Path("matrix.yaml").write_text(matrix)
    assert message in cli("run", status=2).stderr


def test_two_repros_of_one_name_are_an_error(project):
    Path("sample.py").write_text("import torch")
    assert (
        'two repros are called "sample"'
        in cli("run", "sample.py", "repros/sample", "--torch", "2.16.0", status=2).stderr
    )


def test_a_missing_gpu_is_skipped_and_never_a_pass(project):
    done = cli(
        "run", "--torch", "2.16.0", "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""}, status=3
    )
    assert "Nothing was compared" in done.stdout
    assert "no CUDA GPU" in Path("results/sample/issue.md").read_text()


def test_a_missing_compiler_is_an_error_before_any_install(project):
    assert (
        "no C++ compiler"
        in cli("run", "--torch", "2.16.0", env={"CXX": "/nowhere/g++"}, status=3).stdout
    )
    assert not list(project.glob("cache/envs/*/"))


def test_the_driver_has_no_torch():
    code = (
        "import sys, repromatrix.driver.cli, repromatrix.driver.workflows.diagnosis; "
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_init_starts_a_project_and_overwrites_nothing(tmp_path):
    cli("init", cwd=tmp_path, status=0)
    assert (
        "example/2.16.0/cpu/float32/default" in cli("run", "--list", cwd=tmp_path, status=0).stdout
    )
    (tmp_path / "matrix.yaml").write_text("mine")
    cli("init", cwd=tmp_path, status=0)
    assert (tmp_path / "matrix.yaml").read_text() == "mine"
