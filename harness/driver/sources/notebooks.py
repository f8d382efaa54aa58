"""Plain Python from a notebook or a pasted prompt."""

import doctest
import re
import textwrap
import warnings

from ..errors import InputError
from .magics import without_magics

PROMPT = re.compile(r"(?m)^\s*(>>> |In \[\d+\]: )")


MAGICS = (
    "pip conda mamba uv cd ls ll pwd cat cp mv rm mkdir env set_env time timeit load_ext "
    "autoreload matplotlib"
)
AUTOMAGIC = re.compile(rf"({'|'.join(MAGICS.split())})( +[^\s=(,].*)?")


def of_prompt(text: str, name: str) -> str:
    """A statement that is shown to raise is caught, since the session went on after it."""
    text = re.sub(r"(?m)^\s*\.\.\.:( |$)", "... ", re.sub(r"(?m)^\s*In \[\d+\]: ", ">>> ", text))
    text = re.sub(
        r"(?m)^(?!>>>|\.\.\.)",
        " ",
        textwrap.dedent(re.sub(r"(?m)^\s*(>>>|\.\.\.(?= |$))", r"\1", text)),
    )
    try:
        examples = doctest.DocTestParser().get_examples(text, name)
    except ValueError as error:
        raise InputError(f"{name}: this looks like a pasted prompt, but {error}.") from error
    statements = []
    for example in examples:
        source = without_magics(example.source)
        if "Traceback (most recent call last)" in example.want and example is not examples[-1]:
            source = (
                f"try:\n{textwrap.indent(source, '    ')}except Exception as error:\n"
                "    print(repr(error))\n"
            )
        statements.append(source)
    return "".join(statements)


def with_percent_sign(cell: str, notebook: list[str]) -> str:
    """IPython takes a cell of one line, such as `pip install x`, for a magic, unless its first word
    is a variable.
    """
    magic = AUTOMAGIC.fullmatch(cell.strip())
    if magic is None or is_variable(magic[1], notebook):
        return cell
    return f"%{cell.strip()}"


def is_variable(name: str, notebook: list[str]) -> bool:
    binding = re.compile(rf"(?m)^\s*{name}\s*[=,]|\b(import|as|def) +{name}\b")
    return any(binding.search(cell) for cell in notebook)


def of_notebook(text: str, name: str) -> str:
    import nbformat  # It takes a while to import.

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cells = nbformat.reads(text, as_version=4).cells  # type: ignore[no-untyped-call]
        sources = [cell.source for cell in cells if cell.cell_type == "code"]
        code = "\n\n".join(
            without_magics(with_percent_sign(source, sources)).strip("\n") for source in sources
        )
    except (ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        raise InputError(f"{name}: not a Jupyter notebook: {str(error).splitlines()[0]}") from error
    return ("display = print\n" if re.search(r"\bdisplay\(", code) else "") + code + "\n"
