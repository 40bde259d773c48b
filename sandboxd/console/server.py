"""The process that speaks HTTP. It is never root, and holds no key. Standard input is its socket to the keeper."""

import asyncio
import importlib
import logging
import os
import socket
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from sandboxd import linux
from sandboxd.console import menu
from sandboxd.console.site import Site
from sandboxd.console.source import Source
from sandboxd.feedback.cleaning import holds_a_secret, plain
from sandboxd.processes.channel import Channel, Ready
from sandboxd.processes.privileges import NOBODY, become, harden

THREADS = 16
IDLE_SECONDS = 30


def _load_the_rest() -> None:
    """What libraries import on first use. Once it is nobody, the installation may be out of its reach."""
    for name in ("jinja2.debug", "encodings.idna", "encodings.unicode_escape"):
        importlib.import_module(name)
    holds_a_secret(plain("See [this](https://example.com)."))


async def serve() -> None:
    keeper = socket.socket(fileno=0)
    settings, (fd,) = Channel(keeper).receive(menu.Settings)
    listener = socket.socket(fileno=fd)
    app = Site(settings, Source(keeper)).application()
    quiet = logging.Logger("quiet", logging.CRITICAL)  # or anyone could fill the terminal, with malformed requests
    logging.basicConfig(format="%(message)s")
    await (runner := web.AppRunner(app, access_log=None, logger=quiet, keepalive_timeout=IDLE_SECONDS)).setup()

    _load_the_rest()
    linux.prctl(linux.PR_SET_NAME, b"sandboxd-web")
    if os.geteuid() == 0:
        become(NOBODY)
    else:
        harden()

    loop, gone = asyncio.get_running_loop(), asyncio.Event()
    loop.set_default_executor(ThreadPoolExecutor(THREADS))
    loop.add_reader(keeper, gone.set)
    await web.SockSite(runner, listener).start()
    Channel(keeper).send(Ready())
    await gone.wait()
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(serve())
