"""One server as the agent may use it: what is listed, what may be called, and what comes back."""

from collections import Counter
from fnmatch import fnmatchcase
from typing import Protocol

import msgspec
from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND

from proxy.mcp.backend import Asker, Broadcast
from proxy.mcp.guard import Denied, Guard, Json, Vetted
from proxy.mcp.hosting import Failure, Host
from proxy.mcp.ledger import Entry, Ledger, explain
from proxy.mcp.policy import Server
from proxy.mcp.results import put_in_file, text_result

MAX_CALLS = 256  # at once
MAX_PAGES = 1000
# What a server with no `allowed` list may offer beside tools. Not tasks, whose results would come by another road.
_CAPABILITIES = {
    "resources": "resources/list resources/templates/list resources/read resources/subscribe resources/unsubscribe",
    "prompts": "prompts/list prompts/get",
    "completions": "completion/complete",
    "logging": "logging/setLevel",
}
_METHODS = {method for methods in _CAPABILITIES.values() for method in methods.split()}


class Source(Protocol):
    broadcast: Broadcast | None

    async def greeting(self) -> Json: ...

    async def request(self, method: str, params: Json, asker: Asker | None = None) -> Json: ...

    async def close(self) -> None: ...


class Offer:
    def __init__(
        self, server: Server, source: Source, guard: Guard | None, ledger: Ledger, host: Host, large_bytes: int
    ) -> None:
        self.name, self.source = server.name, source
        self._server, self._guard, self._ledger, self._host, self._large_bytes = (
            server,
            guard,
            ledger,
            host,
            large_bytes,
        )
        self.is_only_tools = bool(guard or server.is_our_own or server.allowed is not None)
        self._tools: dict[str, Json] | None = None  # as last listed
        self._calls: Counter[str] = Counter()
        self._open_calls = 0

    async def greeting(self) -> Json:
        greeting = await self.source.greeting()
        kept = ("tools", "logging") if self.is_only_tools else ("tools", *_CAPABILITIES)
        capabilities = greeting.get("capabilities") or {}
        return greeting | {"capabilities": {name: capabilities[name] for name in kept if name in capabilities}}

    async def tools(self) -> dict[str, Json]:
        tools, page = {}, Json()
        for _ in range(MAX_PAGES):
            listing = await self.source.request("tools/list", page)
            for tool in listing.get("tools") or ():
                if self.allows(tool["name"]) and (shown := self._guard.offer(tool) if self._guard else tool):
                    tools[tool["name"]] = shown
            if not (page := {"cursor": listing.get("nextCursor")})["cursor"]:
                self._tools = tools
                return tools
        raise Failure(f"its list of tools has over {MAX_PAGES} pages")

    async def request(self, method: str, params: Json, asker: Asker) -> Json:
        """Any but a call. Raises MCPError."""
        try:
            if method == "tools/list":
                return {"tools": [*(await self.tools()).values()]}
            if method not in _METHODS or (self.is_only_tools and method.endswith("/list")):
                raise MCPError(METHOD_NOT_FOUND, "Method not found")
            with self._ledger.call(self.name, method, params) as entry:
                if self.is_only_tools and (method != "logging/setLevel" or self._server.is_our_own):
                    raise Denied("this server offers only tools")
                if method in ("resources/read", "prompts/get"):
                    self._count(method)
                result = await self.source.request(method, params, asker)
                entry.result_bytes = len(msgspec.json.encode(result))
                return result
        except Denied as denial:
            raise MCPError(INVALID_REQUEST, str(denial)) from None
        except (Failure, TimeoutError) as error:
            raise MCPError(INTERNAL_ERROR, f"{self.name}: {explain(error)}") from None

    async def call(self, params: Json, asker: Asker | None = None, may_go_to_a_file: bool = True) -> Json:
        """Whatever goes wrong on this side is a tool's error, which a model reads. Raises the server's MCPError."""
        tool, meta = str(params.get("name")), params.get("_meta") or {}
        arguments = {} if params.get("arguments") is None else params["arguments"]
        self._open_calls += 1
        try:
            with self._ledger.call(self.name, tool, arguments) as entry:
                result = await self._call(tool, arguments, meta, asker, entry)
                if may_go_to_a_file and entry.result_bytes >= self._large_bytes:
                    has_schema = "outputSchema" in (self._tools or {}).get(tool, ())
                    result, entry.file = await put_in_file(result, self._large_bytes, self._host, has_schema)
                return result
        except MCPError:
            raise
        except Denied as denial:
            return text_result(f"sandboxd refused this call: {denial}", is_error=True)
        except Exception as error:
            return text_result(f"{self.name} gave no result: {explain(error)}", is_error=True)
        finally:
            self._open_calls -= 1

    async def _call(self, tool: str, arguments: Json, meta: Json, asker: Asker | None, entry: Entry) -> Json:
        entry.unlisted = tool not in (self._tools or ())
        if not (isinstance(arguments, dict) and isinstance(meta, dict)):
            raise Denied("its arguments must be an object")
        if not self.allows(tool):
            raise Denied("it is not among the allowed tools", f"add it to the `allowed` of {self.name}")
        if self._open_calls > MAX_CALLS:
            raise Denied(f"{MAX_CALLS} calls to this server are open")
        if self._tools is None or (entry.unlisted and self._guard):
            entry.unlisted = tool not in await self._tools_if_listed()
        if entry.unlisted and self._guard:
            raise Denied("it is not among the tools that only read")
        self._count(tool)
        # Of the rest of _meta the record would know nothing.
        progress = {"_meta": {"progressToken": meta["progressToken"]}} if "progressToken" in meta else {}

        async def forward(name: str, given: Json) -> Json:
            return await self.source.request("tools/call", {"name": name, "arguments": given, **progress}, asker)

        guarded = self._guard.call(tool, arguments, forward) if self._guard else None
        result, entry.withheld = await guarded if guarded else Vetted(await forward(tool, arguments))
        entry.result_bytes = len(msgspec.json.encode(result))
        entry.verdict = "error" if result.get("isError") is True else "answered"
        return result

    async def _tools_if_listed(self) -> dict[str, Json]:
        try:
            return await self.tools()
        except MCPError:
            self._tools = {}
            return {}

    def allows(self, tool: str) -> bool:
        return self._server.allowed is None or any(fnmatchcase(tool, pattern) for pattern in self._server.allowed)

    def _count(self, tool: str) -> None:
        """A cap on a pattern is shared by the tools that it matches."""
        caps = {pattern: most for pattern, most in self._server.max_calls_by_tool.items() if fnmatchcase(tool, pattern)}
        caps |= {} if self._server.max_calls is None else {"": self._server.max_calls}
        for pattern, most in caps.items():
            if self._calls[pattern] >= most:
                raise Denied(f"{pattern or self.name} has had its {most} calls", "raise `max-calls`")
        self._calls.update(caps.keys())
