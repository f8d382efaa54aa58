"""Plain Python from a notebook or a pasted prompt."""

import ast
import doctest
import re
import textwrap
import warnings

from ..errors import InputError

PROMPT = re.compile(r"(?m)^\s*(>>> |In \[\d+\]: )")
MAGIC = re.compile(r"(?P<indent>\s*)(\w[\w, ]*=\s*)?(?P<sign>[!%?])(?P<name>\w*) *(?P<rest>.*)|\s*[\w.]+\?\??\s*")
TIMERS = ("time", "timeit", "capture", "prun")  # These run Python, which is all that matters of them here.
TIMER_OPTIONS = re.compile(r"^(-[nrp] ?\d+ +|-[a-z] +)*")


def python_for(magic: re.Match[str]) -> str:
    name, rest = magic["name"], magic["rest"]
    if magic["sign"] == "%" and name in TIMERS and rest:
        return TIMER_OPTIONS.sub("", rest)
    if magic["sign"] == "%" and name in ("env", "set_env") and (setting := re.fullmatch(r"(\w+)[= ]\s*(.*)", rest)):
        return f"__import__('os').environ[{setting[1]!r}] = {setting[2]!r}"
    return f"pass  # {magic[0].strip()}"


def without_magics(code: str) -> str:
    """Only a line that Python rejects is taken for one, so strings and continued lines stay as they are."""
    lines = code.split("\n")
    while True:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                ast.parse("\n".join(lines))
        except SyntaxError as error:
            number = min(error.lineno or 1, len(lines)) - 1
            if magic := MAGIC.fullmatch(lines[number]):
                lines[number] = (magic["indent"] or "") + python_for(magic)
                continue
        except (ValueError, RecursionError, MemoryError):
            pass
        return "\n".join(lines)


def of_prompt(text: str, name: str) -> str:
    """A statement that is shown to raise is caught, since the session went on after it."""
    text = re.sub(r"(?m)^\s*\.\.\.:( |$)", "... ", re.sub(r"(?m)^\s*In \[\d+\]: ", ">>> ", text))
    text = re.sub(r"(?m)^(?!>>>|\.\.\.)", " ", textwrap.dedent(re.sub(r"(?m)^\s*(>>>|\.\.\.(?= |$))", r"\1", text)))
    try:
        examples = doctest.DocTestParser().get_examples(text, name)
    except ValueError as error:
        raise InputError(f"{name}: this looks like a pasted prompt, but {error}.") from error
    statements = []
    for example in examples:
        source = without_magics(example.source)
        if "Traceback (most recent call last)" in example.want and example is not examples[-1]:
            source = f"try:\n{textwrap.indent(source, '    ')}except Exception as error:\n    print(repr(error))\n"
        statements.append(source)
    return "".join(statements)


def of_cell(source: str) -> str:
    first, _, rest = source.lstrip("\n").partition("\n")
    if not first.startswith("%%"):
        return without_magics(source)
    name, *arguments = first[2:].split() or [""]
    if name in ("writefile", "file") and arguments:
        raise InputError(f"it writes {arguments[-1]} with %%{name}. Save that cell as a file, and run or import it.")
    return without_magics(rest) if name in TIMERS else textwrap.indent(source, "# ")


def of_notebook(text: str, name: str) -> str:
    import nbformat  # It takes a while to import.

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cells = nbformat.reads(text, as_version=4).cells  # type: ignore[no-untyped-call]
        code = "\n\n".join(of_cell(cell.source).strip("\n") for cell in cells if cell.cell_type == "code")
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except (ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        raise InputError(f"{name}: not a Jupyter notebook: {str(error).splitlines()[0]}") from error
    return "display = print\n" * bool(re.search(r"\bdisplay\(", code)) + code + "\n"
