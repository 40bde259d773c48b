"""GitHub's own descriptions of its APIs, which every request is checked against."""

import json
import re
from contextlib import suppress
from functools import cache

import graphql
from openapi_schema_validator import OAS30Validator

from lab.places import CHECKOUT

_PACKAGES = CHECKOUT / ".tools/github/node_modules/@octokit"


class Violation(Exception):
    pass


def _read(name: str) -> str:
    if not (path := _PACKAGES / name).exists():
        raise RuntimeError(f"{path} is missing; run `make .tools/github/done`")
    return path.read_text()


@cache
def schema() -> graphql.GraphQLSchema:
    return graphql.build_schema(_read("graphql-schema/schema.graphql"), assume_valid=True, no_location=True)


@cache
def document(source: str) -> graphql.DocumentNode:
    parsed = graphql.parse(source)
    if errors := graphql.validate(schema(), parsed):
        raise Violation(errors[0].message)
    return parsed


@cache
def description() -> dict:
    return json.loads(_read("openapi/generated/api.github.com.json"))


def _resolved(part: dict) -> dict:
    if "$ref" not in part:
        return part
    _, _, kind, name = part["$ref"].split("/")
    return description()["components"][kind][name]


def _whole(part):
    if isinstance(part, dict):
        return {key: _whole(value) for key, value in _resolved(part).items()}
    return [*map(_whole, part)] if isinstance(part, list) else part


class Operation:
    """Such as `issues/create`."""

    def __init__(self, method: str, template: str, described: dict) -> None:
        self.method, self.name = method.upper(), described["operationId"]
        self._parameters = {each["name"]: each for each in map(_whole, described.get("parameters", ()))}
        self._body = _whole(described.get("requestBody", {}))
        self.pattern = re.compile(re.sub(r"\{(\w+)\}", self._group, template))

    def _group(self, found: re.Match) -> str:
        parameter = self._parameters[found[1]]
        form = "[0-9]+" if parameter["schema"].get("type") == "integer" else "[^/]+"
        return f"(?P<{found[1]}>{'.+' if parameter.get('x-multi-segment') else form})"

    def check(self, query: dict[str, str], body: object) -> None:
        for name, value in query.items():
            if (parameter := self._parameters.get(name, {})).get("in") != "query":
                raise Violation(f"{self.name} has no parameter {name}")
            with suppress(ValueError):
                value = int(value) if parameter["schema"].get("type") == "integer" else value
            self._validate(value, parameter["schema"])
        if body is not None or self._body.get("required"):
            if not self._body:
                raise Violation(f"{self.name} takes no body")
            shape = self._body["content"]["application/json"]["schema"]
            self._validate(body, shape)
            if "properties" in shape and (unknown := body.keys() - shape["properties"].keys()):
                raise Violation(f"{self.name} has no field {min(unknown)}")

    def _validate(self, value: object, shape: dict) -> None:
        for error in OAS30Validator(shape).iter_errors(value):
            raise Violation(f"{self.name}: {error.message[:300]}")


@cache
def operations(names: frozenset[str]) -> list[Operation]:
    paths = description()["paths"].items()
    found = [Operation(m, path, each) for path, on in paths for m, each in on.items() if each["operationId"] in names]
    assert {each.name for each in found} == names, names - {each.name for each in found}
    return found
