"""The JSON Schemas of the keys that `settings.py` reads, for editors."""

from sandboxd.workflows.basics import Json
from sandboxd.workflows.memory.settings import EXTENSION, ID, MAX_FILES, MAX_MEMORIES, MAX_PATCH_BYTES, PREFIX


def _mapping(properties: Json) -> Json:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _schema(description: str, properties: Json) -> Json:
    rule = _mapping({"file": {"type": "string"}, "format": {"enum": ["json", "jsonl"]}, "schema": {"type": "object"}})
    checks = {"script": {"type": "string"}, "timeout-minutes": _count(5), "json-schemas": {"items": rule}}
    common = {
        "validation": _mapping(checks),
        "id": {"type": "string", "pattern": f"^{ID}$"},
        "description": {"type": "string"},
        "allowed-extensions": {"type": "array", "items": {"type": "string", "pattern": f"^{EXTENSION}$"}},
    }
    entry = _mapping(common | properties)
    listed = {"type": "array", "items": entry, "maxItems": MAX_MEMORIES}
    return {"description": description, "anyOf": [{"type": ["boolean", "null"]}, entry, listed]}


def _count(most: int) -> Json:
    return {"type": "integer", "minimum": 1, "maximum": most}


MEMORY_SCHEMAS: Json = {
    "cache-memory": _schema(
        "Files that the agent keeps between runs, in the Actions cache.",
        {
            "key": {"type": "string"},
            "retention-days": _count(90),
            "scope": {"enum": ["workflow", "repo"]},
            "restore-only": {"type": "boolean"},
        },
    ),
    "repo-memory": _schema(
        "Files that the agent keeps between runs, on a branch of their own.",
        {
            "branch-name": {"type": "string"},
            "branch-prefix": {"type": "string", "pattern": f"^{PREFIX}$"},
            "file-glob": {"type": ["string", "array"], "items": {"type": "string"}},
            "max-file-size": _count(100 << 20),
            "max-file-count": _count(MAX_FILES),
            "max-patch-size": _count(MAX_PATCH_BYTES),
            "target-repo": {"type": "string"},
            "create-orphan": {"type": "boolean"},
            "format-json": {"type": "boolean"},
        },
    ),
}
