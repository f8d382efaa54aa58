"""A rule, a candidate and a host are each added to a copy of the package as one file."""

import pytest
from helpers import NEW, cells, copy_package, write_bundle

pytestmark = pytest.mark.workers
FILES = {
    "engine/numerics/rules/mine.py": "from .exact import Exact\nRULES = [Exact('mine::third')]",
    "engine/bundles/candidates/nudged.py": """
import torch
from ....core.evidence import Evidence, Proof
from . import BundleCandidate
class CANDIDATE(BundleCandidate):
    def build(self, instance):
        return lambda x: torch.nextafter(instance.entry(x), torch.tensor(9.0))
    def evidence(self, failure):
        return Evidence(proof=Proof())
""",
    "driver/hosts/loud.py": (
        "def run(runner, cells, options):\n    open('hosted', 'w')\n    return runner.run(cells)"
    ),
}
OPERATOR = """
@torch.library.custom_op("mine::{0}", mutates_args=())
def f(x: torch.Tensor) -> torch.Tensor:
    return x / 3
"""


def test_one_file_each(tmp_path):
    copy_package(tmp_path)
    for name, text in FILES.items():
        (tmp_path / "repromatrix" / name).write_text(text)
    for name in ("third", "unknown"):
        write_bundle(
            tmp_path / "repros" / name,
            OPERATOR.format(name),
            "settings: {candidate: nudged, backend: eager}",
        )
    found = cells("--torch", NEW, "--host", "loud", cwd=tmp_path, process=True, status=1)
    assert {name: cell["verdict"] for name, cell in found.items()} == {
        "third": "diverges",
        "unknown": "rounding",
    }
    assert (tmp_path / "hosted").exists()
