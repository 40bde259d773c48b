"""The `enclave` server. It runs in the gateway, which passes questions on and sees nothing but their replies."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

import msgspec
from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_PARAMS

from proxy.mcp.backend import Asker, Broadcast
from proxy.mcp.guard import Json
from proxy.mcp.policy import ENCLAVE
from proxy.mcp.results import to_json
from sandboxd.enclaves.clerk import MAX_ARGUMENTS_LENGTH, TEXT_ARGUMENT
from sandboxd.enclaves.price import FAILURE, STATUS_BITS, TIMING_BITS
from sandboxd.enclaves.shapes import GRAMMAR
from sandboxd.policy.enclave_model import RUN_BITS, Kind

_TERMS = (
    f"A call costs ceil(log2(possible answers)) + {TIMING_BITS + STATUS_BITS} bits, even if it fails. A run has "
    f"{RUN_BITS['confidential']} bits for a confidential repository and {RUN_BITS['internal']} for an internal one, so "
    f"put all that you need in one small schema. Every failure is {FAILURE}, with no cause."
)
_ABOUT = {
    "script": (
        "Ask about a private repository by running a script on it.",
        "Python, with the standard library and no network. The repository's files are in /query/repo. "
        "Write the answer as JSON to /query/out, and exit with 0.",
    ),
    "agent": ("Ask another agent about a private repository.", "The question. That agent knows nothing else."),
}


class Broker:
    def __init__(self, kinds: Iterable[Kind], ask: Callable[[Kind, str], Awaitable[str]]) -> None:
        self.broadcast: Broadcast | None = None
        self._kinds, self._ask = {f"enclave_run_{kind}": kind for kind in kinds}, ask
        self._turn = asyncio.Lock()

    async def greeting(self) -> Json:
        return {"capabilities": {"tools": {}}, "serverInfo": {"name": ENCLAVE, "version": "1"}}

    async def request(self, method: str, params: Json, asker: Asker | None = None) -> Json:
        if method == "tools/list":
            return {"tools": [_tool(*each) for each in self._kinds.items()]}
        if not (kind := self._kinds.get(params["name"])):
            raise MCPError(INVALID_PARAMS, f"the tools are {', '.join(self._kinds)}")
        arguments = to_json(params["arguments"])[:MAX_ARGUMENTS_LENGTH]
        await self._turn.acquire()
        # A cancelled call keeps its turn, since the daemon sees every question through.
        asking = asyncio.ensure_future(self._ask(kind, arguments))
        asking.add_done_callback(lambda _: self._turn.release())
        reply = await asyncio.shield(asking)
        return {"content": [{"type": "text", "text": reply}], "structuredContent": msgspec.json.decode(reply)}

    async def close(self) -> None:
        pass


def _tool(name: str, kind: Kind) -> Json:
    properties = {
        "privateRepo": {"type": "string", "description": "owner/name"},
        "schema": {"type": "object", "description": f"The shape of the answer. {GRAMMAR}"},
        TEXT_ARGUMENT[kind]: {"type": "string", "description": _ABOUT[kind][1]},
    }
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return {"name": name, "description": f"{_ABOUT[kind][0]} {_TERMS}", "inputSchema": schema}
