"""Finding and filling templates. A user's templates/ overrides ours file by file."""

import functools
from dataclasses import replace
from pathlib import Path

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from ...core.files import PACKAGE
from ...core.serial import to_json
from ...core.words import number, sentence
from ..errors import InputError
from ..results.record import Record
from . import markdown

# Beside the package in a checkout, inside it in a wheel.
BUILT_IN = (
    PACKAGE / "templates" if (PACKAGE / "templates").is_dir() else PACKAGE.parent / "templates"
)


@functools.cache
def environment(own: Path, language: str) -> jinja2.Environment:
    made = SandboxedEnvironment(
        loader=jinja2.FileSystemLoader([own, BUILT_IN], encoding="utf-8-sig"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        autoescape=language == "html",
        finalize=markdown.text if language == "md" else None,
    )
    made.filters.update(
        code=markdown.code,
        fence=markdown.fence,
        link=markdown.link,
        number=number,
        sentence=sentence,
        literal=repr,
    )
    return made


def for_template(record: Record) -> Record:
    """Templates are users' code.

    They read a cell's evidence by the keys of its JSON, which never change.
    """
    return replace(record, evidence=to_json(record.evidence))


def render(name: str, project: Path, **values: object) -> str:
    try:
        return (
            environment(project.absolute() / "templates", name.split(".")[-2])
            .get_template(name)
            .render(**values)
        )
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{error.filename}:{error.lineno}: {error.message}") from error
    except (jinja2.TemplateError, UnicodeDecodeError) as error:
        raise InputError(
            f"The template {name} failed: {error}. Correct or remove your own copy in templates/."
        ) from error
