"""The `safeoutputs` server. It runs in the gateway, checks each proposal at once, and logs those that pass."""

import asyncio
import base64
import hashlib
import os
from contextlib import suppress
from typing import Any

import anyio
import msgspec
from msgspec import Struct

from proxy.mcp.backend import Asker, Broadcast
from proxy.mcp.events import OutputProposed, Sink
from proxy.mcp.guard import Denied
from proxy.mcp.hosting import STATUS_FOLLOWS, Failure, Host, run_to_the_end
from proxy.mcp.policy import OUTPUTS
from proxy.mcp.results import text_result, to_json
from proxy.writing import write_all
from sandboxd.outputs.briefing import PACK, READ
from sandboxd.outputs.code import packing
from sandboxd.outputs.code.inline import Inline
from sandboxd.outputs.context import Context
from sandboxd.outputs.declaration import OutputType
from sandboxd.outputs.fields import ATTACHED
from sandboxd.outputs.gates.secrets import SecretGate
from sandboxd.outputs.item import Item, Json, Rejected
from sandboxd.outputs.proposals import MAX_FILE_BYTES, MAX_ITEMS
from sandboxd.outputs.settings import parse
from sandboxd.outputs.types.others import asset_url
from sandboxd.outputs.vetting import Vetter

FETCH_SECONDS = 120
_INSTRUCTIONS = (
    "You cannot write to GitHub yourself. Propose each write with one of these tools. It is checked at once, and made "
    "after you finish. A refusal says how to correct it. If nothing needs to be written, call noop."
)
# The options that an agent should know before it calls.
_TOLD = "allowed blocked allowed-labels allowed-reviewers allowed-reasons allowed-files allowed-exts workflows".split()


class Briefing(Struct, frozen=True):
    section: Json
    context: Context
    hosts: list[str]


class Proposals:
    def __init__(
        self, briefing: Briefing, start: str | None, known: list[str], log: int, host: Host, sink: Sink
    ) -> None:
        """`start` is the commit that the run began on, and `known` are its secrets and decoys."""
        self.broadcast: Broadcast | None = None
        self._settings = settings = parse(briefing.section)
        self._context, self._start, self._log, self._host, self._sink = briefing.context, start, log, host, sink
        self._vetter = Vetter(
            settings, self._context, briefing.hosts, SecretGate(settings.general.gates, known), Inline()
        )
        self._items = self._size = 0
        self._turn = asyncio.Lock()

    async def greeting(self) -> Json:
        about = {"name": OUTPUTS, "version": "1"}
        return {"capabilities": {"tools": {}}, "serverInfo": about, "instructions": _INSTRUCTIONS}

    async def request(self, method: str, params: Json, asker: Asker | None = None) -> Json:
        if method == "tools/list":
            return {"tools": [_tool(*each) for each in self._settings.types.values()]}
        record = {key: value for key, value in params["arguments"].items() if key != "type"} | {"type": params["name"]}
        try:
            async with self._turn:  # in the order of the calls, with one attachment in memory at a time
                item = await self._propose(record)
        except Rejected as rejection:
            self._sink(OutputProposed(self._vetter.type_of(record), "rejected", str(rejection)[:2000]))
            raise Denied(str(rejection)) from None
        url = asset_url(item, self._context) if item.type.carries == "file" else None
        more = {"message": item.type.reply, "notes": item.notes, "url": url}
        return text_result(to_json({"result": "success", "item": item.number} | {k: v for k, v in more.items() if v}))

    async def close(self) -> None:
        pass

    async def _propose(self, record: Json) -> Item:
        if found := self._settings.types.get(self._vetter.type_of(record) or ""):
            record |= await self._attachment(*found, record)
        line = msgspec.json.encode({"type": record["type"]} | record) + b"\n"
        if self._items >= MAX_ITEMS or self._size + len(line) > MAX_FILE_BYTES:
            raise Rejected(f"a run may propose {MAX_ITEMS:,} items, of {MAX_FILE_BYTES >> 30} GiB in all")
        # From here on nothing waits, so a call that is cancelled is either logged and counted, or neither.
        item = self._vetter.read(self._items + 1, record)
        self._vetter.check(item)
        self._vetter.admit(item)
        self._append(line)
        missing = sorted(item.needs - self._vetter.temporary_ids)
        item.notes += (f"no item is called {name} yet; without one, this is rejected" for name in missing)
        reason = "; ".join(item.notes) or "it passed the checks that need no network"
        self._sink(OutputProposed(item.type.name, "validated", reason, item.number, hashlib.sha256(line).hexdigest()))
        return item

    def _append(self, line: bytes) -> None:
        """The agent hears of success only once the line is on the disk."""
        try:
            write_all(self._log, line)
            os.fdatasync(self._log)
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self._log, self._size)
            raise Failure(f"the proposal could not be stored: {error.strerror}") from None
        self._items, self._size = self._items + 1, self._size + len(line)

    async def _attachment(self, kind: OutputType, options: Any, record: Json) -> Json:
        def text(name: str) -> str | None:
            return value if isinstance(value := record.get(name), str) and value and "\0" not in value else None

        if kind.carries and (own := sorted(ATTACHED & record.keys())):
            raise Rejected(f"{kind.name} has no argument {own[0]!r}")
        if kind.carries == "commits":
            is_new = kind.creates
            onto = (text("base") or options.base_branch) if is_new else None
            return {"bundle": await self._fetch(PACK, packing.request(text("branch"), self._start, onto, is_new))}
        if kind.carries == "file" and (path := text("path")):
            return {"content": await self._fetch(READ, path.encode() + b"\0")}
        return {}

    async def _fetch(self, job: str, request: bytes) -> str:
        with anyio.fail_after(FETCH_SECONDS):
            done = await run_to_the_end(self._host, job, request)
        said, mark, status = done.stderr.rpartition(STATUS_FOLLOWS)
        if not mark or status != b"0":
            problem = " ".join(said.decode(errors="replace").split())[-1000:]
            raise Rejected(problem or "it could not be read in the jail, which needs bash and git for that")
        return base64.b64encode(done.stdout).decode()


def _tool(kind: OutputType, options: Any) -> Json:
    schema = kind.schema
    if kind.permissions and not options.allowed_repos:
        del schema["properties"]["repo"]
    facts = [f"At most {options.max} {' and '.join(kind.counted) or 'of these'} in this run."]
    if kind.target:
        facts.append(
            {"triggering": "Only for the one that started this run.", "*": ""}.get(
                options.target, f"Only for #{options.target}."
            )
        )
    for key in _TOLD:
        if names := getattr(options, key.replace("-", "_"), None):
            facts.append(f"{key}: {', '.join(names)[:2000]}.")
    return {"name": kind.name, "description": " ".join(filter(None, [kind.description, *facts])), "inputSchema": schema}
