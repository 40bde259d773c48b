"""Asks an upstream proxy for a tunnel. The firewall and the proxies have different event loops, and bring their I/O."""

from collections.abc import Awaitable, Callable

from firewall.names import Destination
from firewall.upstream_proxy import UpstreamProxy


async def ask_for_tunnel(
    proxy: UpstreamProxy,
    to: Destination,
    send: Callable[[bytes], Awaitable[object]],
    receive: Callable[[], Awaitable[bytes]],
) -> bytes:
    """Returns what the far side said along with the proxy's answer. Raises OSError if there is no tunnel."""
    await send(proxy.connect_request(to))
    reply = more = await receive()
    while (early := proxy.read_reply(reply, is_last=not more)) is None:
        reply += (more := await receive())
    return early
