"""The warm parent of MCP gateways. Its arguments are `plain` or `outputs`, then the daemon's trust roots."""

import asyncio
import importlib
import itertools
import logging
import os
import socket
import ssl
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

import msgspec
import uvloop

from proxy.mcp.events import Sink
from proxy.mcp.guard import Denied
from proxy.mcp.hosting import Ending, Failure, Host, Process, process_on
from proxy.mcp.offer import Source
from proxy.mcp.policy import ENCLAVE, OUTPUTS
from proxy.mcp.server import serving
from sandboxd.enclaves.server import Broker
from sandboxd.errors import Refusal
from sandboxd.policy.credentials import mask_credentials
from sandboxd.policy.enclave_model import Kind
from sandboxd.processes.channel import Channel, Ready
from sandboxd.processes.children import readable
from sandboxd.processes.warm import serve_forks
from sandboxd.workers.reporting import Serving, sink_to
from sandboxd.workers.roots import load_roots
from sandboxd.workers.service import Confine, confine
from sandboxd.workers.tooling import Ask, Handed, JobEnded, KeepResult, Reply, ServeTools, StartJob, StopJob

_LOADED_LATE = "anyio._backends._asyncio concurrent.futures.thread encodings.idna uvicorn.lifespan.off".split()


class _Ticket:
    def __init__(self, number: int) -> None:
        self.number = number
        self.fds: list[int] = []
        self.is_answered = asyncio.Event()
        self.ending: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()

    async def take(self) -> list[int]:
        await self.is_answered.wait()
        fds, self.fds = self.fds, []
        if not fds:
            raise Failure(str(self.ending.result()))
        return fds


class _Daemon:
    """The gateway's host."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._numbers = itertools.count(1)
        self._tickets: dict[int, _Ticket] = {}
        self._replies: asyncio.Queue[str] = asyncio.Queue()

    async def ask(self, kind: Kind, arguments: str) -> str:
        self._channel.send(Ask(kind, arguments))
        return await self._replies.get()

    @asynccontextmanager
    async def start(self, job: str) -> AsyncIterator[Process]:
        with self._ticket() as ticket:
            self._channel.send(StartJob(ticket.number, job))
            try:
                async with process_on(await ticket.take(), ticket.ending) as process:
                    yield process
            finally:
                self._channel.send(StopJob(ticket.number))

    async def new_result_file(self, suffix: str) -> tuple[str, int]:
        with self._ticket() as ticket:
            self._channel.send(KeepResult(ticket.number, "json" if suffix == "json" else "txt"))
            return f"{ticket.number}.{suffix}", (await ticket.take())[0]

    @contextmanager
    def _ticket(self) -> Iterator[_Ticket]:
        ticket = _Ticket(next(self._numbers))
        self._tickets[ticket.number] = ticket
        try:
            yield ticket
        finally:
            for fd in self._tickets.pop(ticket.number).fds:
                os.close(fd)

    async def listen(self) -> None:
        """Until the daemon dismisses this process."""
        with suppress(EOFError):
            while True:
                await readable(self._channel.fileno())
                reply, fds = self._channel.receive(Handed | JobEnded | Reply)
                if isinstance(reply, Reply):
                    self._replies.put_nowait(reply.text)
                    continue
                if not (ticket := self._tickets.get(reply.number)):
                    for fd in fds:
                        os.close(fd)
                    continue
                ticket.fds += fds
                ticket.is_answered.set()
                if isinstance(reply, JobEnded) and not ticket.ending.done():
                    ticket.ending.set_result(Ending(reply.status, reply.problem))


def _proposals(order: ServeTools, log: int, host: Host, sink: Sink) -> Source:
    from sandboxd.outputs.server import Briefing, Proposals

    policy = order.policy
    known = [*policy.secrets, *policy.agents_secrets, *policy.canaries.values()]
    return Proposals(msgspec.convert(order.briefing, Briefing), order.start, known, log, host, sink)


def serve(trust: ssl.SSLContext | Refusal, channel: Channel) -> None:
    confinement = channel.receive(Confine)[0]
    if isinstance(trust, Refusal):
        raise trust
    confine(channel, confinement)
    asyncio.set_event_loop(loop := uvloop.new_event_loop())
    order, (events, tools, gh, *log) = channel.receive(ServeTools)
    daemon, redact = _Daemon(channel), partial(mask_credentials, known=order.policy.agents_secrets)

    async def work() -> None:
        listeners = socket.socket(fileno=tools), socket.socket(fileno=gh)
        sink = sink_to(events)
        built_in = {} if order.briefing is None else {OUTPUTS: _proposals(order, log[0], daemon, sink)}
        built_in[ENCLAVE] = Broker(order.enclaves, daemon.ask)  # served only if the policy has it
        async with serving(listeners, order.policy, trust, daemon, sink, redact, built_in):
            channel.send(Serving())
            await loop.create_future()

    async def until_dismissed() -> None:
        working = asyncio.create_task(work())
        listening = asyncio.create_task(daemon.listen())
        listening.add_done_callback(lambda _: working.cancel())
        with suppress(asyncio.CancelledError):
            await working

    try:
        loop.run_until_complete(until_dismissed())
    except (Failure, Denied) as error:
        raise Refusal(str(error)) from None
    channel.send(Ready())


if __name__ == "__main__":
    logging.disable()  # failures go to the record; a log line could quote a header
    for module in (
        *_LOADED_LATE,
        *["sandboxd.outputs.server"] * (sys.argv[1] == "outputs"),
    ):  # a confined gateway may be unable to read them
        importlib.import_module(module)
    serve_forks("mcp", partial(serve, load_roots(*sys.argv[2:])))
