"""Make a virtualenv that has this interpreter's packages, with those of another folder in front of
them.
"""

import site
import sys
import venv
from pathlib import Path


def main() -> None:
    folder, packages = sys.argv[2:]
    venv.create(folder, symlinks=True)
    own = [
        path for path in sys.path if path in (*site.getsitepackages(), site.getusersitepackages())
    ]
    lines = [packages, *(f"import site; site.addsitedir({path!r})" for path in own)]
    next(Path(folder).glob("lib/*/site-packages")).joinpath("layers.pth").write_text(
        "\n".join(lines) + "\n"
    )
