"""The SDK's streams on a confined server's pipes. Its own stdio client would start the process itself."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.shared.message import SessionMessage
from mcp_types import JSONRPCMessage, jsonrpc_message_adapter

from proxy.mcp.hosting import MAX_MESSAGE_BYTES, Failure, Host, Process
from proxy.mcp.masks import Masks

KEPT_BYTES = 1 << 16  # of standard error: enough that a secret cut at its start is far from what is shown
LAST_WORDS_LENGTH = 1000
EXIT_SECONDS = 2  # for a status, once the output has closed


class _Messages(ObjectReceiveStream[SessionMessage | Exception]):
    def __init__(self, lines: asyncio.StreamReader) -> None:
        self._lines = lines
        self.is_overlong = False

    async def receive(self) -> SessionMessage:
        try:
            await asyncio.sleep(0)  # each message starts a task, and a flood must let them finish
            while line := await self._lines.readline():
                # What is no message is a banner or a stray print, maybe with no newline before the next one.
                if message := _parse(line) or _parse(line[max(0, line.find(b'{"')) :]):
                    return SessionMessage(message)
        except ValueError:
            self.is_overlong = True
        raise anyio.EndOfStream

    async def aclose(self) -> None:
        pass


def _parse(line: bytes) -> JSONRPCMessage | None:
    with suppress(ValueError):
        return jsonrpc_message_adapter.validate_json(line, by_name=False)
    with suppress(ValueError, RecursionError):  # a server in JavaScript may have cut an emoji in half
        mended = json.dumps(json.loads(line.decode(errors="replace")), ensure_ascii=False).encode(errors="replace")
        return jsonrpc_message_adapter.validate_json(mended, by_name=False)
    return None


class _Lines(ObjectSendStream[SessionMessage]):
    def __init__(self, pipe: asyncio.StreamWriter) -> None:
        self._pipe = pipe

    async def send(self, item: SessionMessage) -> None:
        try:
            await self._pipe.drain()
            self._pipe.write(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
        except (ConnectionError, RuntimeError):
            raise anyio.BrokenResourceError from None

    async def aclose(self) -> None:
        pass


@asynccontextmanager
async def connect(host: Host, job: str, masks: Masks) -> AsyncIterator[tuple[_Messages, _Lines]]:
    """Raises Failure once the server has gone, with its last words."""
    async with host.start(job) as process:
        messages, said = _Messages(process.stdout), bytearray()
        listening = asyncio.create_task(_keep_the_end(process, said))
        try:
            yield messages, _Lines(process.stdin)
            if messages.is_overlong:
                raise Failure(f"it sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB")
            awaited: list[asyncio.Future[Any]] = [process.ending, listening]
            await asyncio.wait(awaited, timeout=EXIT_SECONDS)
        finally:
            listening.cancel()
        how = process.ending.result() if process.ending.done() else "it closed its output"
        words = " ".join(masks.text(said.decode(errors="replace")).split())[-LAST_WORDS_LENGTH:]
        raise Failure(f"{how}: {words}" if words else str(how))


async def _keep_the_end(process: Process, said: bytearray) -> None:
    while data := await process.stderr.read(KEPT_BYTES):
        said += data
        del said[:-KEPT_BYTES]
