"""The warm parent of LLM proxies. Its arguments are the daemon's SSL_CERT_FILE and SSL_CERT_DIR, or empty."""

import asyncio
import importlib
import logging
import socket
import ssl
import sys
from contextlib import suppress
from functools import partial

import uvloop

from proxy.client import Unreachable
from proxy.llm import prices
from proxy.llm.money import UNBOUNDED
from proxy.llm.policy import SIDECAR_PORTS
from proxy.llm.server import serving
from sandboxd.errors import Refusal
from sandboxd.processes.channel import Channel, Ready
from sandboxd.processes.children import readable
from sandboxd.processes.warm import serve_forks
from sandboxd.workers.reporting import Serving, sink_to
from sandboxd.workers.roots import load_roots
from sandboxd.workers.service import Confine, Held, Hold, ServeModels, Settle, confine


class _DailyBudget:
    """Kept by the daemon, in the store."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._waiting: dict[int, asyncio.Future[int]] = {}

    async def hold(self, call: int, wanted: int, if_lost: int) -> int:
        self._channel.send(Hold(call, min(wanted, UNBOUNDED), min(if_lost, UNBOUNDED)))
        self._waiting[call] = asyncio.get_running_loop().create_future()
        try:
            return await self._waiting[call]
        except asyncio.CancelledError:
            self.settle(call, 0)
            raise
        finally:
            del self._waiting[call]

    def settle(self, call: int, charged: int) -> None:
        self._channel.send(Settle(call, min(charged, UNBOUNDED)))

    async def listen(self) -> None:
        """Until the daemon dismisses this process."""
        with suppress(EOFError):
            while True:
                await readable(self._channel.fileno())
                held: Held = self._channel.receive(Held)[0]
                if (waiting := self._waiting.get(held.call)) and not waiting.done():
                    waiting.set_result(held.amount)


def serve(trust: ssl.SSLContext | Refusal, channel: Channel) -> None:
    confinement: Confine = channel.receive(Confine)[0]
    if isinstance(trust, Refusal):
        raise trust
    if confinement.signs_for_aws:
        importlib.import_module("proxy.llm.signing")
    confine(channel, confinement)
    asyncio.set_event_loop(loop := uvloop.new_event_loop())  # once confined, or libuv would rely on io_uring
    order, (events, *fds) = channel.receive(ServeModels)
    count = 1 + len(SIDECAR_PORTS) * order.policy.is_sidecar
    listener, *sidecars = (socket.socket(fileno=fd) for fd in fds[:count])
    transcripts = next(iter(fds[count:]), None)
    daily = _DailyBudget(channel)

    async def until_dismissed() -> None:
        shared = daily if order.has_daily_budget else None
        async with serving(listener, order.policy, trust, sink_to(events), shared, transcripts, sidecars):
            channel.send(Serving())
            await daily.listen()

    try:
        loop.run_until_complete(until_dismissed())
    except Unreachable as error:
        raise Refusal(str(error)) from None
    channel.send(Ready())


if __name__ == "__main__":
    logging.disable()  # failures go to the record; a log line could quote a header
    prices.load()
    serve_forks("llm", partial(serve, load_roots(*sys.argv[1:])))
