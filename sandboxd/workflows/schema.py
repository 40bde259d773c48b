"""The frontmatter's JSON Schema, derived from the types that read it. `compile` checks more than it can say."""

from typing import Any

import msgspec

from sandboxd.outputs.settings import General
from sandboxd.outputs.types import TYPES
from sandboxd.policy.enclave_model import Enclave
from sandboxd.policy.lease_model import Lease
from sandboxd.policy.locations import FLOWS
from sandboxd.policy.network_model import Network
from sandboxd.policy.tool_model import McpScript, McpServer, Tools
from sandboxd.workflows import apps, import_inputs, jobs, keys, permissions, tools, trigger_keys, writes
from sandboxd.workflows.agent import settings as engine_settings
from sandboxd.workflows.agent.schema import ENGINE_SCHEMAS
from sandboxd.workflows.basics import Json, listed
from sandboxd.workflows.memory.schema import MEMORY_SCHEMAS
from sandboxd.workflows.rate_limit import RateLimit

_TEXT = {"type": "string"}
_EXPRESSION = {"$ref": "#/definitions/expression"}
_APP = {"$ref": "#/definitions/app"}
_STEPS = {"type": ["array", "null"], "items": {"$ref": "#/definitions/step"}}


def json_schema() -> Json:
    own = _of(keys.Frontmatter)["properties"]
    level = {"enum": ["read", "none"]}
    scopes = dict.fromkeys(("all", *permissions.SCOPES), level)
    scopes |= {scope: {"enum": ["write", "none"]} for scope in permissions.WRITE_ONLY}
    network = _with(_lenient(_of(Network)), {"firewall": {"type": ["boolean", "object", "null"]}})
    imported = _object(dict.fromkeys(("uses", "path"), _TEXT) | dict.fromkeys(("with", "inputs"), _named({})))
    credits = {"type": ["number", "string", "object"]}
    definitions = {"expression": _TEXT | {"pattern": r"\$\{\{"}, "step": _of(jobs.Step), "job": _job()}
    definitions["app"] = _of(apps.App)
    shapes = {
        "on": _triggers(),
        "engine": ENGINE_SCHEMAS["engine"],
        "model": ENGINE_SCHEMAS["model"],
        "imports": {"type": ["array", "string", "object", "null"], "items": {"anyOf": [_TEXT, imported]}},
        "import-schema": _named(_of(import_inputs.Input)),
        "permissions": {
            "anyOf": [{"enum": ["read-all", "read", "none"]}, _object(scopes) | {"additionalProperties": level}]
        },
        "network": {"anyOf": [{"const": "defaults"}, network]},
        "lease": {"anyOf": [{"enum": ["wait", "skip", True, False]}, _lenient(_of(Lease))]},
        "tools": _tools(),
        "mcp-servers": _named(_lenient(_of(McpServer))),
        "mcp-scripts": _named(_lenient(_of(McpScript))),
        "enclaves": {
            "type": ["array", "object", "null"],
            "items": _lenient(_of(Enclave)) | {"additionalProperties": True},
        },
        "safe-outputs": _outputs(definitions),
        "jobs": _named({"$ref": "#/definitions/job"}),
        apps.KEY: _APP,
        "user-rate-limit": _with(_of(RateLimit), {"max": {}, "max-runs": {}}),
        **dict.fromkeys(("max-ai-credits", "max-daily-ai-credits"), credits),
        **dict.fromkeys(("pre-steps", "steps", "pre-agent-steps", "post-steps"), _STEPS),
    }
    properties = {key: _described(shapes[key], each) if key in shapes else each for key, each in own.items()}
    properties |= {key: {"description": "It changes nothing."} for key in keys.DESCRIPTIVE} | _ignored(keys.IGNORED)
    properties |= {old: {"description": f"Write {'.'.join(map(str, new))}."} for old, new in keys.RENAMED.items()}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "The frontmatter of a sandboxd workflow",
        **_object(properties),
        "definitions": definitions,
    }


def _triggers() -> Json:
    shapes, on = _of(trigger_keys.Event)["properties"], _of(trigger_keys.Options)["properties"]
    on["reaction"]["anyOf"].append({"enum": [1, -1]})
    on |= _ignored(trigger_keys.IGNORED) | {"command": on["slash_command"]}
    for name in (events := sorted(trigger_keys.EVENTS)):
        on.setdefault(name, _object({key: shapes[key] for key in trigger_keys.keys_of(name)}))
    return {"anyOf": [_TEXT, {"type": "array", "items": {"enum": events}}, _object(on) | {"type": "object"}]}


def _job() -> Json:
    return _with(_of(jobs.Job), dict.fromkeys(("setup-steps", "pre-steps", "steps"), _STEPS))


def _tools() -> Json:
    gateway = _of(Tools)
    github = next(each for each in gateway["properties"]["github"]["anyOf"] if "properties" in each)
    github = _with(_lenient(github), {FLOWS: {}, "toolset": {}, apps.KEY: _APP} | _ignored(tools.GITHUB_IGNORED))
    engines = {key: ENGINE_SCHEMAS[key] for key in engine_settings.TOOLS}
    more = {"github": _switched(github), "agentic-workflows": {}} | _ignored(tools.IGNORED)
    return _with(_lenient(gateway), engines | MEMORY_SCHEMAS | more)


def _outputs(definitions: Json) -> Json:
    general = _lenient(_of(General))
    properties: Json = {key: {} for key in (*writes.OF_THE_JOB, *writes.OTHER_NAMES, "concurrency-group", "needs")}
    properties |= _ignored(writes.IGNORED)
    properties |= {"jobs": _named({"type": "object"}), apps.KEY: _APP}
    properties |= {key: {"type": ["object", "boolean", "string", "null"]} for key in ("mentions", "threat-detection")}
    for kind in TYPES.values():
        options = _lenient(_of(kind.model))
        for key, option in kind.options.items():
            options["properties"][key]["description"] = option.meaning
        # These take gh-aw's wider forms, which are turned into ours.
        wide = {key: {"description": kind.options[key].meaning} for key in writes.WIDER if key in kind.options}
        shape = _switched(_with(options, wide))
        for key, each in shape["properties"].items():  # most are the same for every type
            if definitions.setdefault(key, each) == each:
                shape["properties"][key] = {"$ref": f"#/definitions/{key}"}
        shape["properties"] |= {key: {} for key in writes.respelled_options(kind)}
        properties[kind.key] = shape | {"description": kind.description}
        shape["type"] += ["array"] * ("workflows" in kind.options)
    return _with(general, properties)


def _of(model: type) -> Json:
    """With each reference written out."""
    (top,), parts = msgspec.json.schema_components([model], schema_hook=_of_text, ref_template="{name}")

    def whole(part: Any, is_names: bool = False) -> Any:
        if isinstance(part, list):
            return [*map(whole, part)]
        if not isinstance(part, dict):
            return part
        if is_names:
            return {name: whole(each) for name, each in part.items()}
        if "$ref" in part:
            part = {key: each for key, each in parts[part["$ref"]].items() if key != "description"}
        return {key: whole(each, key == "properties") for key, each in part.items() if key not in ("title", "default")}

    made: Json = whole(top)
    return made


def _of_text(kind: Any) -> Json:
    return dict(kind.schema)


def _lenient(shape: Json) -> Json:
    """A value may be left out or be an expression, and a list of one needs no brackets."""
    return _object({key: _lenient_value(each) for key, each in shape["properties"].items()})


def _lenient_value(shape: Json) -> Json:
    if not shape:
        return shape
    forms = shape.get("anyOf", [shape])
    forms = [*forms, *(form["items"] for form in forms if "items" in form)]
    kinds, others = {"null"}, []
    for form in forms:
        if form.keys() == {"type"}:
            kinds |= {*listed(form["type"])}
        elif "properties" in form:
            others.append(_lenient(form))
        elif isinstance(entry := form.get("additionalProperties"), dict):
            others.append(_named(_lenient_value(entry)))
        else:
            others.append(form)
    plain = {"type": sorted(kinds | {"number"} if "string" in kinds else kinds)}
    others += [_EXPRESSION] * ("string" not in kinds)
    return {"anyOf": [*others, plain]} if others else plain


def _object(properties: Json) -> Json:
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


def _with(shape: Json, more: Json) -> Json:
    return _object(shape["properties"] | more)


def _named(entry: Json) -> Json:
    return {"type": ["object", "null"], "additionalProperties": entry}


def _switched(shape: Json) -> Json:
    return shape | {"type": ["object", "null", "boolean"]}


def _described(shape: Json, other: Json) -> Json:
    return ({"description": other["description"]} if "description" in other else {}) | shape


def _ignored(table: dict[str, str]) -> Json:
    return {key: {"description": f"Ignored, since {why}."} for key, why in table.items()}
