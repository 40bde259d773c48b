"""The process that `sandboxd console` is. It reads nothing from the network, and answers the server's menu."""

import copy
import ipaddress
import os
import pwd
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import assert_never

from firewall.names import bracketed
from sandboxd.api.sockets import listen_on_port
from sandboxd.cli.client import Daemon, Refused
from sandboxd.cli.output import say, write_lines
from sandboxd.console import menu
from sandboxd.console.launches import Launches
from sandboxd.console.source import NO_ANSWER, Declined
from sandboxd.errors import Refusal, explain
from sandboxd.processes.channel import Channel, Ready, encode

MAX_AT_ONCE = 32


def keep(address: str, names: Sequence[str], repository: str) -> None:
    """Until a signal ends it."""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as undo:
        listener = undo.enter_context(listen_on_port(address, "the console"))
        daemon = undo.enter_context(closing(Daemon()))
        daemon.connect().close()  # the one that it holds ready cannot be shared by threads
        launches = undo.enter_context(closing(Launches(repository)))
        ours, theirs = socket.socketpair()
        with theirs:
            # By exec with no environment, so that none of the caller's keys is in its memory.
            command = [sys.executable, "-I", "-X", "utf8", "-m", "sandboxd.console.server"]
            server = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env={}, cwd="/", process_group=0
            )
        undo.callback(server.wait)
        undo.callback(server.kill)
        undo.enter_context(ours)

        bound, port = listener.getsockname()[:2]
        host = address.rpartition(":")[0].strip("[]") or bound
        settings = menu.Settings(secrets.token_urlsafe(32), [host, *names], _own_name())
        with suppress(EOFError, ConnectionError):
            Channel(ours).send(settings, [listener.fileno()])
            Channel(ours).receive(Ready)
            if not ipaddress.ip_address(bound).is_loopback:
                say("warning: this is plain HTTP, and the network can read the token; prefer loopback and `ssh -L`")
            if ipaddress.ip_address(bound).is_unspecified:
                host = "::1" if ":" in bound else "127.0.0.1"
            write_lines(1, [f"http://{bracketed(host)}:{port}/?token={settings.token}"])
            _answer_all(ours, daemon, launches)
        raise Refusal("the console's web server died; start the console again")


def _own_name() -> str:
    with suppress(KeyError):
        return pwd.getpwuid(os.geteuid()).pw_name
    return f"uid {os.geteuid()}"


def _answer_all(requests: socket.socket, daemon: Daemon, launches: Launches) -> None:
    """Each descriptor that arrives is the channel of one request, so a slow one holds up no other."""
    turns = threading.Semaphore(MAX_AT_ONCE)

    def answer(fd: int) -> None:
        try:
            with suppress(OSError, EOFError), socket.socket(fileno=fd) as sock:
                answer_one(sock, daemon, launches)
        finally:
            turns.release()

    while turns.acquire() and (fds := socket.recv_fds(requests, 1, 1)[1]):
        os.set_inheritable(fds[0], False)
        threading.Thread(target=answer, args=fds, daemon=True).start()


def answer_one(sock: socket.socket, daemon: Daemon, launches: Launches) -> None:
    channel = Channel(sock)
    try:
        request, fds = channel.receive(menu.Request)
        for fd in fds:
            os.close(fd)
        reply = _serve(request, daemon, launches)
    except (Refused, Declined) as error:
        channel.send(menu.Answer(str(error), error.status))
    except Exception as error:
        channel.send(menu.Answer(explain(error)))
    else:
        channel.send(menu.Answer())
        sock.sendall(reply)


def _serve(request: menu.Request, daemon: Daemon, launches: Launches) -> bytes:
    match request:
        case menu.Ask(method, path, body):
            if not request.is_on_the_menu:
                raise Refusal("the console may not ask the daemon for that")
            try:
                # A copy, since a client remembers where it was last sent.
                with copy.copy(daemon).open(method, path, body) as reply:
                    return reply.read(menu.MAX_REPLY_BYTES)
            except Refused:
                raise
            except (Refusal, OSError):
                raise Declined(NO_ANSWER, 503) from None
        case menu.ListWorkflows():
            return encode(launches.catalogue())
        case menu.Start():
            return encode(launches.start(request))
        case menu.ListLaunches(with_output_of):
            return encode(launches.listing(with_output_of))
        case menu.Cancel(number):
            launches.cancel(number)
            return b"null"
        case _:
            assert_never(request)
