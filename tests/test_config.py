import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from helpers import ROOT, cli
from repromatrix.driver.config import document, names
from repromatrix.driver.config.json_schema import json_schema
from repromatrix.driver.config.schema import MatrixFile, ReproFile, validate
from repromatrix.driver.errors import InputError

CLEAN = (
    "torch: [2.10.0]\ndevices: [cuda]\ndtypes: [float16]\nflags:\n  quiet:\n    epilogue_fusion: "
    "false\n"
)


def parse(text, model=MatrixFile):
    return validate(model, document.parse(text, "file.yaml"))


def test_all_mistakes_are_reported_together_before_anything_is_installed(project):
    Path("matrix.yaml").write_text(
        "torch: [2.16.0, 2.61]\nbakend: x\ndtypes: [flaot32]\nflags:\n  a: {epilog_fusion: no}\n"
    )
    Path("repros/sample/repro.yaml").write_text("grad: sideways\n")
    done = cli("run", "--device", "tpu", "--index", project.as_uri(), status=2)
    assert sorted(done.stderr.splitlines()) == [
        '--device: unknown device "tpu". Did you mean "xpu"?',
        "No index can be reached, so the list of releases may be out of date.",
        "matrix.yaml:1:17: there is no torch 2.61. The nearest release is 2.6.0.",
        'matrix.yaml:2:1: unknown key "bakend". '
        "Choose from devices, dtypes, exclude, flags, format, index, timeout, torch.",
        'matrix.yaml:3:10: unknown dtype "flaot32". Did you mean "float32"?',
        'matrix.yaml:5:7: no supported torch release has the flag "epilog_fusion". '
        'Did you mean "epilogue_fusion"?',
        "repros/sample/repro.yaml:1:7: grad: Input should be 'none', 'inference', "
        "'enabled' or 'backward'.",
    ]
    assert not (project / "cache" / "envs").exists()


def test_an_unquoted_2_10_is_not_2_1():
    assert parse("torch: [2.10]").torch[0].version == "2.10"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("  ", "\t").replace(": ", ":\t").encode(),
        CLEAN.replace(": ", " :  ").replace("\n", "  \n").encode(),
        CLEAN.replace("torch", "Torch")
        .replace("cuda", "GPU")
        .replace("epilogue_fusion", "Epilogue_Fusion")
        .encode(),
        b"torch: v2.10.0\ndevice: cuda:0\ndtypes: half\n"
        b"flags: {quiet: {torch._inductor.config.epilogue_fusion: 'False'}}",
        b"torch: torch==2.10.0\ndevices: cuda\ndtype: [torch.float16]\nflags: {quiet: "
        b"{epilogue-fusion: off}}",
    ],
)
def test_a_file_as_people_write_it_means_the_same(tmp_path, data):
    (tmp_path / "m.yaml").write_bytes(data)
    assert validate(MatrixFile, document.load(tmp_path / "m.yaml")) == parse(CLEAN)


def test_other_spellings_of_values():
    assert [names.dtype(text) for text in ("fp16", "BF16", " double ")] == [
        "float16",
        "bfloat16",
        "float64",
    ]
    settings = parse("settings: {functorch.activation_memory_budget: 1e-5}", ReproFile).settings
    assert settings == {"functorch.activation_memory_budget": 1e-5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("devices: cpu\nDevices: cuda", 'file.yaml:2:1: "Devices" is already given on line 1'),
        ("flags:\n\ta: {}\n  b: {}", "file.yaml:2:1: indented with a tab, but line 3 with spaces"),
        ("torch: >=2.12", "in quotes"),
        ("devices: cuda:1", "CUDA_VISIBLE_DEVICES=1"),
        ("devices: []", "this list is empty"),
        ("torch: 2.1", "oldest supported release is 2.4.0"),
        ("flags: {a: {pattern_matcher: maybe}}", "takes true or false"),
        ("flags: {a: {env: {LD_PRELOAD: x}}}", "LD_PRELOAD cannot be set"),
        ("flags: {a/b: {}}", "cannot be a name"),
        ("format: 2\nnew_key: 1", "Upgrade it"),
        ("torch: !!python/object/apply:os.getcwd ''", "is not allowed"),
        ("- 2.16.0", "must hold keys and values"),
        ("a: &a [*a]", "limit"),
        (
            "\n".join(
                ["a0: &a0 [x, x]", *(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, 28))]
            ),
            "50,000 values",
        ),
    ],
)
def test_bad_input_names_its_cause(text, message):
    with pytest.raises(InputError) as raised:
        parse(text)
    assert message in str(raised.value)


def test_a_huge_file_is_refused(tmp_path):
    (tmp_path / "m.yaml").write_text("#" * 300_000)
    with pytest.raises(InputError, match="limit of 256 KiB"):
        document.load(tmp_path / "m.yaml")


@pytest.mark.parametrize(
    "text",
    ["./local", "-e .", "x @ https://example.org/x.whl", "--index-url=x", "evil.whl", "torch"],
)
def test_requirements_are_package_names_only(text):
    with pytest.raises(InputError, match=r"not a package name|is an axis"):
        parse(f"requirements: ['{text}']", ReproFile)


@pytest.mark.parametrize(
    ("version", "releases", "inside"),
    [
        ("2.12.0.dev20260315", ">=2.7,<2.12", False),
        ("2.12.0.dev20260315", ">=2.12", True),
        ("2.12.0.dev20260315", "<2.12.0.dev20260401", True),
        ("2.12.0a0+gitabc", "==2.12.*", True),
        ("2.10.0", "<2.9", False),
    ],
)
def test_a_dev_version_falls_with_the_release_it_leads_to(version, releases, inside):
    assert names.in_range(version, releases) is inside


@pytest.mark.parametrize(
    ("kind", "files"), [("matrix", "matrix*.yaml"), ("repro", "repros/*/repro.yaml")]
)
def test_the_shipped_schema_is_current_and_tells_right_from_wrong(kind, files):
    shipped = json.loads((ROOT / "schemas" / f"{kind}.schema.json").read_text())
    for schema in (shipped, json_schema(kind)):
        validator = jsonschema.Draft202012Validator(schema)
        for path in ROOT.glob(files):
            validator.validate(yaml.safe_load(path.read_text()))
        assert not validator.is_valid(
            {"flags": {"a": {"epilog": 1}}} if kind == "matrix" else {"settings": {"epilog": 1}}
        )
    assert shipped["properties"].keys() == schema["properties"].keys()
    assert shipped["$defs"]["FlagSet"] == schema["$defs"]["FlagSet"]
