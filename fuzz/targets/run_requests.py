"""Any body for a run is refused, or becomes orders. It has the keys that `api` may not send, and starts nothing."""

import json
from collections.abc import Iterator
from contextlib import suppress
from random import Random

from fuzz.inputs import changed, instance
from sandboxd.api.openapi import describe_api
from sandboxd.api.operations import OPERATIONS
from sandboxd.errors import Refusal
from sandboxd.policy.model import RunRequest, convert
from sandboxd.policy.operator import Operator
from sandboxd.processes.privileges import User
from sandboxd.runs.jail_order import Caller
from sandboxd.runs.order import Order

WORDS = [
    "\\ud800",
    "\\udc80",
    "\\u0000",
    "\\n",
    "*",
    "[",
    ":0",
    ":99999",
    "@",
    "%",
    "=",
    "://",
    "${A}",
    "${{ secrets.A }}",
]

_API = describe_api(OPERATIONS)
_POLICY = _API["components"]["schemas"]["Policy"]
_CALLER, _OPERATOR = Caller(User(41001, 41001, []), 1), Operator()
_KEYS = dict.fromkeys(("A", "ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GITHUB_TOKEN"), "made-up-for-fuzzing")


def seeds() -> Iterator[bytes]:
    for policy in (
        {
            "network": {
                "allowed": ["a.test", "*.b.test:22"],
                "blocked": ["c.a.test"],
                "upstream-proxy": "http://p.test:1",
            }
        },
        {"network": {"allow-urls": ["https://a.test/b/*"], "allow-addresses": ["203.0.113.0/24"]}},
        {"llm": ["anthropic", "openai=https://a.test/v1"], "models": {"aliases": ["a=b*"]}, "max-ai-credits": 1},
        {
            "mount": ["a:/b:rw"],
            "env": ["B=c"],
            "hide": ["~/a"],
            "timeout": "1h30m",
            "memory": "1G",
            "lease": {"name": "a"},
        },
        {"mcp-servers": {"a": {"command": "a", "env": {"B": "${A}"}}, "b": {"url": "https://a.test/mcp"}}},
        {"mcp-scripts": {"a": {"description": "a", "run": "true", "inputs": {"b": {"type": "string"}}}}},
        {"safe-outputs": {"create-issue": {"max": 1}, "add-comment": None}, "tools": {"github": {}}},
    ):
        environment = _KEYS | {"GITHUB_REPOSITORY": "o/r", "PATH": "/bin", "HOME": "/h", "NO_PROXY": "a.test"}
        yield json.dumps({"command": ["true"], "cwd": "/w", "environment": environment, "policy": policy}).encode()


def mutate(data: bytes, chance: Random) -> bytes:
    body = json.loads(data)
    if chance.random() < 0.5 and isinstance(body, dict):
        key = chance.choice([*_POLICY["properties"], *["network", "tools", "mcp-servers", "enclaves"] * 4])
        return json.dumps(body | {"policy": {key: instance(_POLICY["properties"][key], _API, chance)}}).encode()
    return json.dumps(changed(body, chance)).encode()


def check(data: bytes) -> None:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        return
    with suppress(Refusal):
        Order(_CALLER, convert(body, RunRequest), _OPERATOR, {})
