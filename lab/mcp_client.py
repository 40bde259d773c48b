"""The least of an MCP client, for programs in a jail. It finds the servers as any program would."""

import http.client
import itertools
import json
import os
from collections.abc import Iterator
from urllib.parse import urlsplit


class Client:
    def __init__(self, server: str) -> None:
        with open(os.environ["SANDBOXD_MCP_CONFIG"]) as file:
            self.url = urlsplit(json.load(file)["mcpServers"][server]["url"])
        self.headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
        self.notices: list[dict] = []
        self._ids = itertools.count(1)
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "lab", "version": "1"}}
        self.greeting = self.request("initialize", hello)
        if "error" not in self.greeting:
            self.notify("notifications/initialized", {})

    def post(self, message: dict) -> Iterator[dict]:
        connection = http.client.HTTPConnection(self.url.netloc, timeout=60)
        connection.request("POST", self.url.path, json.dumps({"jsonrpc": "2.0", **message}), self.headers)
        reply = connection.getresponse()
        assert reply.status < 300, (reply.status, reply.read())
        self.headers["Mcp-Session-Id"] = reply.headers["Mcp-Session-Id"]
        return (json.loads(line[5:]) for line in reply if line.startswith(b"data:"))

    def notify(self, method: str, params: dict) -> None:
        self.post({"method": method, "params": params})

    def request(self, method: str, params: dict | None = None) -> dict:
        """The result, or else {"error": ...}."""
        *notices, last = self.post({"id": next(self._ids), "method": method, "params": params or {}})
        self.notices += notices
        return last.get("result", {"error": last.get("error")})

    def tools(self) -> list[str]:
        return [tool["name"] for tool in self.request("tools/list")["tools"]]

    def call(self, tool: str, /, **arguments: object) -> dict:
        return self.request("tools/call", {"name": tool, "arguments": arguments})

    def text(self, tool: str, /, **arguments: object) -> str:
        """A failure begins with "error: "."""
        if "error" in (result := self.call(tool, **arguments)):
            return f"error: {result['error']['message']}"
        return "error: " * result.get("isError", False) + "\n".join(each.get("text", "") for each in result["content"])
