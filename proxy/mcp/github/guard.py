"""Stands between the agent and GitHub's MCP server, and relies on none of that server's own checks."""

import json
from contextlib import suppress
from typing import Any

from proxy.client import Client
from proxy.mcp.github.api import MAX_REPLY_BYTES, Api
from proxy.mcp.github.judge import Judge
from proxy.mcp.github.prose import clean
from proxy.mcp.github.reading import Kind, Reading, unknown_shape
from proxy.mcp.github.rules import GitHubRules
from proxy.mcp.github.scope import refuse_climbing
from proxy.mcp.github.searches import confine
from proxy.mcp.github.tools import ARGUMENTS, NAMES, TOOLS, Tool
from proxy.mcp.guard import Denied, Forward, Json, Vetted


class GitHubGuard:
    def __init__(self, rules: GitHubRules, client: Client) -> None:
        self.judge = Judge(rules, Api(rules, client))

    @property
    def private_denial(self) -> Denied | None:
        """While it is set, it is the answer to any read of something private."""
        return self.judge.scope.private_denial

    @private_denial.setter
    def private_denial(self, denial: Denied | None) -> None:
        self.judge.scope.private_denial = denial

    async def is_run_public(self) -> bool:
        name = self.judge.rules.repository
        return name is not None and await self.may_be_public(name)

    async def may_be_public(self, name: str) -> bool:
        with suppress(Denied, ValueError, LookupError, TypeError):
            found = await self.judge.scope.look_up(name)
            return not (found and found.is_private)
        return True

    def offer(self, tool: Json) -> Json | None:
        if tool.get("name") not in NAMES:
            return None
        # A filtered result need not fit the server's schema, and a client would reject it.
        offered = {key: value for key, value in tool.items() if key not in ("outputSchema", "_meta")}
        if properties := tool.get("inputSchema", {}).get("properties"):
            known = {name: value for name, value in properties.items() if name in ARGUMENTS}
            offered["inputSchema"] = tool["inputSchema"] | {"properties": known}
        return offered

    async def call(self, tool: str, arguments: Json, forward: Forward) -> Vetted:
        known = _look_up(tool, arguments)
        arguments = {name: value for name, value in arguments.items() if value is not None}
        # The server would leave out the author too, so the fields are picked here.
        fields = None if known.kind in (Kind.FILES, Kind.UNSIGNED) else arguments.pop("fields", None)
        if fields is not None and not (isinstance(fields, list) and all(isinstance(each, str) for each in fields)):
            raise Denied("fields is a list of names")
        owner, repo = _text(arguments, "owner"), _text(arguments, "repo")
        if known.place == "search":
            query = _text(arguments, "query")
            if owner and repo and "repo:" not in query:
                query = f"repo:{owner}/{repo} {query}"
            arguments = {name: value for name, value in arguments.items() if name not in ("owner", "repo")}
            arguments["query"] = await confine(self.judge.scope, query, is_for_code=tool == "search_code")
        elif not repo and tool in ("list_discussions", "list_discussion_categories"):
            repo = arguments["repo"] = ".github"  # where the server looks for an organization's
        elif repo and tool == "list_issue_types":  # those in use there, and not the organization's list
            known = Tool(Kind.PLAIN)
        reading = Reading(self.judge, known.kind, fields)
        subjects = [(what, which) for name, what in known.subjects if (which := _text(arguments, name))]
        await reading.admit(f"{owner}/{repo}" if known.place == "repository" else None, subjects)
        result = await forward(tool, arguments)
        if result.get("isError"):
            return Vetted({"content": [_block(clean(text)) for text in _texts(result)], "isError": True})
        if known.kind is Kind.FILES:
            return Vetted({key: result[key] for key in ("content", "structuredContent") if key in result})
        return await self._vet(result, reading)

    async def _vet(self, result: Json, reading: Reading) -> Vetted:
        structured = result.get("structuredContent")
        try:
            documents = [json.loads(text) for text in _texts(result)] or [structured]
        except ValueError:
            raise unknown_shape() from None
        kept = [await reading.sift(document) for document in documents]
        vetted: Json = {
            "content": [_block(json.dumps(each, ensure_ascii=False, separators=(",", ":"))) for each in kept]
        }
        # It repeats the text, in a shape that varies by version. What was judged takes its place.
        if structured is not None:
            vetted["structuredContent"] = kept[0] if isinstance(kept[0], dict) else {"items": kept[0]}
        if reading.untrusted:
            vetted["content"].append(_block(f"sandboxd: {self.judge.refusal(f'text in {reading.untrusted} item(s)')}"))
        return Vetted(vetted, reading.untrusted + reading.outside)


def _look_up(tool: str, arguments: Json) -> Tool:
    if tool not in NAMES:
        raise Denied(f"{tool[:80]} is not a tool that sandboxd knows to only read", "writes go through safe-outputs")
    if not (known := TOOLS.get(tool) or TOOLS.get(f"{tool}.{arguments.get('method')}")):
        methods = ", ".join(name.partition(".")[2] for name in TOOLS if name.startswith(f"{tool}."))
        raise Denied(f"sandboxd does not know this method of {tool}", f"choose from {methods}")
    for name, value in arguments.items():
        if name not in ARGUMENTS:
            raise Denied(f"sandboxd does not know the argument {name[:80]!r}")
        if isinstance(value, str) and name != "query":
            refuse_climbing(value)
    return known


def _text(arguments: Json, name: str) -> str:
    value: Any = arguments.get(name) or ""  # to the server too, a zero is no number
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _texts(result: Json) -> list[str]:
    blocks = result.get("content") or []
    if any(block.get("type") != "text" for block in blocks):
        raise unknown_shape()
    if sum(len(block["text"]) for block in blocks) > MAX_REPLY_BYTES:
        raise Denied(f"the result is over {MAX_REPLY_BYTES >> 20} MiB", "ask for less at a time")
    return [block["text"] for block in blocks]


def _block(text: str) -> Json:
    return {"type": "text", "text": text}
