"""JSON Schemas for editors.

They accept the usual spellings; the product's own check is the strict one.
"""

from typing import Any

from . import flags, names
from .schema import MatrixFile, ReproFile

SCALAR = {"type": ["string", "number"]}
JSON_TYPES = {
    "bool": "boolean",
    "int": "number",
    "float": "number",
    "str": "string",
    "dict": "object",
    "list": "array",
}


def flag_set_schema() -> dict[str, object]:
    properties: dict[str, Any] = {
        "mode": {"enum": list(flags.MODES)},
        "backend": {"enum": flags.table().backends},
        "dynamic": {"type": ["boolean", "null"]},
        "autocast": {"enum": [True, False, "bfloat16", "float16"]},
        "candidate": {"type": "string"},
        "threads": {"type": "integer", "minimum": 1},
        "env": {"type": "object"},
        "torch.default_dtype": {"enum": list(names.DTYPES[1:])},
        "torch.float32_matmul_precision": {"enum": ["highest", "high", "medium"]},
        **{
            key: {"type": "boolean"}
            for key in ("fullgraph", "tf32", "torch.deterministic_algorithms")
        },
        "torch.fill_uninitialized_memory": {"type": "boolean"},
    }
    for name, entry in flags.table().flags.items():
        known = set(entry.types) <= JSON_TYPES.keys()
        types = (
            {"type": [*sorted({JSON_TYPES[kind] for kind in entry.types}), "null"]} if known else {}
        )
        properties.setdefault(
            name, {**types, "description": f"torch {entry.first} to {entry.last}"}
        )
    return {
        "type": ["object", "null"],
        "properties": properties,
        "patternProperties": {r"^torch\.": {}},
        "additionalProperties": False,
    }


def loosen(node: object) -> Any:
    """Text may be written as a number, and a list of one as its value."""
    if isinstance(node, list):
        return [loosen(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {
        key: loosen(value)
        for key, value in node.items()
        if not (key == "title" and isinstance(value, str))
    }
    if node == {"$ref": "#/$defs/ReleaseEntry"}:
        return {
            "anyOf": [node, {**SCALAR, "examples": [*names.CHANNELS, flags.table().releases[-1]]}]
        }
    if node.get("type") == "array":
        return {
            **{key: node[key] for key in node if key == "description"},
            "anyOf": [node, node["items"]],
        }
    return {**node, **SCALAR} if node.get("type") == "string" and "enum" not in node else node


def json_schema(kind: str) -> dict[str, object]:
    schema: dict[str, Any] = loosen(
        (MatrixFile if kind == "matrix" else ReproFile).model_json_schema()
    )
    flag_set = {"$ref": "#/$defs/FlagSet"}
    built_in = {"enum": list(flags.BUILT_IN)}
    schema["$defs"]["FlagSet"] = flag_set_schema()
    axes = schema if kind == "matrix" else schema["$defs"]["Axes"]
    axes["properties"]["flags"]["anyOf"] = [
        {"type": "object", "additionalProperties": flag_set},
        {"type": "array", "items": built_in},
        built_in,
    ]
    if kind == "repro":
        schema["properties"]["settings"] = flag_set
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"{kind}.yaml",
        **schema,
    }
