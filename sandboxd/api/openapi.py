"""The OpenAPI description, derived from the operations and their types."""

import re
from typing import Any

import msgspec

from sandboxd import __version__
from sandboxd.api.routing import Operation, Problem


def describe_api(operations: list[Operation]) -> dict[str, Any]:
    types = [Problem, *{kind: None for each in operations for kind in (each.body, each.query, each.reply) if kind}]
    references, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}", schema_hook=_schema_of_text
    )
    schemas = dict(zip(types, references, strict=True))

    def as_json(kind: Any) -> dict[str, Any]:
        return {"application/json": {"schema": schemas[kind]}}

    paths: dict[str, Any] = {}
    for each in operations:
        parameters: list[dict[str, Any]] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", each.path)
        ]
        # By its reference, since types that share a name get longer ones.
        query = components[schemas[each.query]["$ref"].rpartition("/")[2]]["properties"] if each.query else {}
        for name, schema in query.items():
            parameters.append({"name": name, "in": "query", "schema": schema})
        content = {kind: {"schema": {"type": "string", "description": text}} for kind, text in each.streams.items()}
        content |= as_json(each.reply) if each.reply else {}
        success = (
            {str(each.status): {"description": "Done.", "content": content}}
            if content
            else {"204": {"description": "Done."}}
        )
        description: dict[str, Any] = {
            "operationId": each.handler.__name__,
            "description": each.handler.__doc__,
            "parameters": parameters,
            "responses": success | {"default": {"description": "Refused or failed.", "content": as_json(Problem)}},
        }
        if each.body or each.takes_bytes:
            description["requestBody"] = {
                "content": as_json(each.body) if each.body else {"application/octet-stream": {}}
            }
        paths.setdefault(each.path, {})[each.method.lower()] = description
    summary = "Served on a Unix socket. The kernel names the caller, who sees only their own runs."
    return {
        "openapi": "3.1.0",
        "info": {"title": "sandboxd", "version": __version__, "description": summary},
        "paths": paths,
        "components": {"schemas": components},
    }


def _schema_of_text(kind: Any) -> dict[str, Any]:
    return dict(kind.schema)
