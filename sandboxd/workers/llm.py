"""The warm parent of LLM proxies. Its arguments are the daemon's SSL_CERT_FILE and SSL_CERT_DIR, or empty."""

import asyncio
import logging
import socket
import ssl
import sys
from functools import partial

import uvloop

from proxy.llm.server import serving
from sandboxd.errors import Refusal, explain
from sandboxd.processes.channel import Channel, Ready
from sandboxd.processes.children import readable
from sandboxd.processes.warm import serve_forks
from sandboxd.workers.service import ServeModels, confine, sink_to


def serve(trust: ssl.SSLContext | Refusal, channel: Channel) -> None:
    if isinstance(trust, Refusal):
        raise trust
    confine(channel)
    order, (events, listener) = channel.receive(ServeModels)

    async def until_dismissed() -> None:
        async with serving(socket.socket(fileno=listener), order.policy, trust, sink_to(events)):
            channel.send(Ready())
            await readable(channel.fileno())

    asyncio.set_event_loop(loop := uvloop.new_event_loop())  # once confined, or libuv would rely on io_uring
    loop.run_until_complete(until_dismissed())
    channel.send(Ready())


def _load_trust(file: str, directory: str) -> ssl.SSLContext | Refusal:
    try:
        trust = ssl.create_default_context(cafile=file or None, capath=directory or None)
    except OSError as error:
        return Refusal(f"cannot load the daemon's SSL_CERT_FILE {file}: {explain(error)}")
    # Company CAs often lack the extensions that Python 3.13 began to insist on, and curl does not.
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return trust


if __name__ == "__main__":
    logging.disable()  # failures go to the record; a log line could quote a header
    serve_forks("llm", partial(serve, _load_trust(*sys.argv[1:])))
