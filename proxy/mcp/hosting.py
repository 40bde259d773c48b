"""What a gateway needs done and cannot do itself, since it may start no process and create no file."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import anyio

MAX_MESSAGE_BYTES = 64 << 20  # from a server or a script
STATUS_FOLLOWS = b"\0status\0"  # at the end of standard error, from a job in the agent's own jail


class Failure(Exception):
    """A server or a script gave no answer. The agent reads the message, once it is masked."""


class Ending(NamedTuple):
    status: int
    problem: str | None = None  # what the exit status does not say

    def __str__(self) -> str:
        return self.problem or f"it exited with status {self.status}"


@dataclass
class Process:
    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader
    stderr: asyncio.StreamReader
    ending: asyncio.Future[Ending]


class Done(NamedTuple):
    stdout: bytes
    stderr: bytes
    ending: Ending


class Host(Protocol):
    def start(self, job: str) -> AbstractAsyncContextManager[Process]:
        """Raises Failure. On leaving, the job is killed."""

    async def new_result_file(self, suffix: str) -> tuple[str, int]:
        """Its name among the results in the agent's jail, and a descriptor to write it by."""


@asynccontextmanager
async def process_on(fds: list[int], ending: asyncio.Future[Ending]) -> AsyncIterator[Process]:
    """Takes over the far ends of its three streams."""
    loop = asyncio.get_running_loop()
    stdin, *outputs = (os.fdopen(fd, mode, buffering=0) for fd, mode in zip(fds, ("wb", "rb", "rb"), strict=True))
    readers = [asyncio.StreamReader(MAX_MESSAGE_BYTES) for _ in fds]
    with ExitStack() as undo:
        # If uvloop is cancelled here it closes the descriptor, and the file would later close that number again.
        with anyio.CancelScope(shield=True):
            transport, flow = await loop.connect_write_pipe(partial(asyncio.StreamReaderProtocol, readers[0]), stdin)
            undo.callback(transport.abort)
            for file, reader in zip(outputs, readers[1:], strict=True):
                undo.callback(
                    (await loop.connect_read_pipe(partial(asyncio.StreamReaderProtocol, reader), file))[0].close
                )
        yield Process(asyncio.StreamWriter(transport, flow, None, loop), readers[1], readers[2], ending)


async def run_to_the_end(host: Host, job: str, feed: bytes) -> Done:
    async with host.start(job) as process:
        with suppress(RuntimeError):  # it has already ended
            process.stdin.write(feed)
        process.stdin.close()
        stdout, stderr = await asyncio.gather(_read(process.stdout), _read(process.stderr))
        return Done(stdout, stderr, await asyncio.shield(process.ending))


async def _read(stream: asyncio.StreamReader) -> bytes:
    try:
        await stream.readexactly(MAX_MESSAGE_BYTES + 1)
    except asyncio.IncompleteReadError as end:
        return end.partial
    raise Failure(f"it wrote over {MAX_MESSAGE_BYTES >> 20} MiB")
