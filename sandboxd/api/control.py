"""The operations on the daemon itself."""

import asyncio

from sandboxd.api.routing import Call, Operation, Reloaded


async def reload_daemon(call: Call) -> Reloaded:
    """Read the operator's file again. Under systemd, hand over to a newly installed version. For root alone."""
    return await asyncio.shield(call.daemon.reload())


OPERATIONS = [Operation("POST", "/v1/reload", reload_daemon, reply=Reloaded, is_operators=True)]
