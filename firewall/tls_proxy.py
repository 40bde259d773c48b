"""TLS to an upstream proxy, behind a plain socket, so that what speaks to a proxy need not know of it."""

import asyncio
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress

HANDSHAKE_SECONDS = 15

_relays: set[asyncio.Future[tuple[None, None]]] = set()  # a loop holds its tasks only weakly


async def secure(sock: socket.socket, host: str, trust: ssl.SSLContext) -> socket.socket:
    """Takes over a connected socket. Raises OSError."""
    try:
        proxy = await asyncio.open_connection(
            sock=sock, ssl=trust, server_hostname=host, ssl_handshake_timeout=HANDSHAKE_SECONDS
        )
    except ssl.SSLCertVerificationError as error:
        raise OSError(f"cannot trust the certificate of the upstream proxy {host}: {error.verify_message}") from None
    except OSError:
        raise OSError(f"the upstream proxy {host} did not complete a TLS handshake; is it http://?") from None
    plain, ours = socket.socketpair()
    plain.setblocking(False)
    user = await asyncio.open_connection(sock=ours)
    _relays.add(relay := asyncio.gather(_copy(user[0], proxy[1]), _copy(proxy[0], user[1])))
    relay.add_done_callback(_relays.discard)
    return plain


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    """asyncio's TLS cannot close one direction alone, so the end of either ends both."""
    with suppress(OSError, RuntimeError):
        while data := await source.read(1 << 18):
            target.write(data)
            await target.drain()
    target.close()


def in_background(trust: ssl.SSLContext) -> Callable[[socket.socket, str], socket.socket]:
    """A blocking `secure`, for a process with no event loop of asyncio's."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return lambda sock, host: asyncio.run_coroutine_threadsafe(secure(sock, host, trust), loop).result()
