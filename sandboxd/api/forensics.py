"""The operations that vouch for a record. The checking is the client's, so that root parses nothing for it."""

import asyncio
import os
from contextlib import suppress

from msgspec import Struct

from sandboxd.api.routing import Call, Operation
from sandboxd.record_files import RESULT
from sandboxd.records.durability import sync_paths
from sandboxd.runs.manager import MAX_RUNS


class PublicKey(Struct):
    key: str


class Holdings(Struct):
    is_running: bool
    files: list[str]  # in the record's directory
    result: bytes | None  # result.json as it was signed


async def read_key(call: Call) -> PublicKey:
    """The public half of the key that signs this machine's records."""
    key = call.runs.store.key
    public = await asyncio.to_thread(lambda: key.public)
    await asyncio.to_thread(sync_paths, key.path, os.path.dirname(key.path))  # it may be new, and is now relied on
    return PublicKey(public)


async def read_holdings(call: Call) -> Holdings:
    """What the daemon holds of a run, for `sandboxd verify` to compare the events with."""
    call.runs.describe(call.caller, call.run_id)
    is_running = any(run.id == call.run_id for run in call.runs.listing(call.caller, False, None, MAX_RUNS))
    directory, result = call.runs.store.directory(call.caller.user.uid, call.run_id), None
    with suppress(FileNotFoundError), open(f"{directory}/{RESULT}", "rb") as file:
        result = file.read()
    return Holdings(is_running, sorted(os.listdir(directory)), result)


OPERATIONS = [
    Operation("GET", "/v1/key", read_key, reply=PublicKey),
    Operation("GET", "/v1/runs/{run}/holdings", read_holdings, reply=Holdings),
]
