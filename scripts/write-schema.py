"""Prints the JSON Schema of the models file, which is kept as examples/gateway/models.schema.json.

The schema is for editors. The gateway reads the file by the same fields, and checks more.
"""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from ray_ckpt.fields import Field
from ray_ckpt.gateway import config, keys

Schema = dict[str, Any]
SCALAR = ["string", "number", "boolean"]  # the gateway reads each of these as the text that it is


def list_of(item_types: list[str]) -> Schema:
    return {"type": [*SCALAR, "array"], "items": {"type": item_types}}


def schema_of(field: Field) -> Schema:
    exact = msgspec.json.schema(field.annotation)
    exact = next(it for it in exact.get("anyOf", [exact]) if it != {"type": "null"})
    by_kind: dict[type, Schema] = {
        str: {"type": SCALAR},
        tuple: list_of(SCALAR),
        dict: {"type": ["object", "string"]},
        float: {"anyOf": [exact, {"const": "never"}]},
        # YAML 1.1 reads `off` as false.
        bool: {"enum": [True, False, "yes", "no", "on", "off"]},
    }
    if "off" in exact.get("enum", ()):
        exact["enum"].append(False)
    description = field.setting.help or f"It takes {field.setting.takes}."
    return {"description": description, **by_kind.get(field.kind, exact)}


def mapping_of(fields: Mapping[str, Field], **more: Schema) -> Schema:
    properties = {name: schema_of(field) for name, field in fields.items()} | more
    return {"type": "object", "properties": properties, "additionalProperties": False}


def schema() -> Schema:
    words = {"description": "Its words, as one string or as a list.", **list_of(SCALAR)}
    adapters = {
        "description": "Its LoRA adapters, as `name: path`, or only their names.",
        "type": [*SCALAR, "array", "object"],
    }
    kinds = dict.fromkeys(config.KINDS, words)
    model = mapping_of(config.MODEL_FIELDS, **kinds, adapters=adapters)
    model["oneOf"] = [{"required": [kind]} for kind in kinds]
    model["dependencies"] = {"command": ["port"]}
    key = mapping_of(keys.FIELDS) | {"required": ["sha256"]}
    key["properties"]["sha256"] |= {"type": "string", "pattern": "^[0-9a-fA-F]{64}$"}
    file = mapping_of(
        config.TOP_FIELDS,
        models={"type": "object", "minProperties": 1, "additionalProperties": model},
        keys={"type": ["object", "null"], "additionalProperties": key},
    )
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "ray-ckpt models file"}
    return header | file | {"required": ["models"]}


if __name__ == "__main__":
    print(json.dumps(schema(), indent=1))
