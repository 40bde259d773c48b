"""The operations on leases."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from sandboxd.api.routing import Call, Operation
from sandboxd.policy.values import Strict
from sandboxd.store.lease_types import Claimant

if TYPE_CHECKING:
    from sandboxd.store.database import Database


class WhichLease(Strict, frozen=True):
    name: Annotated[str, Meta(pattern=r"^[^\x00]*$", max_length=300, description="Only this lease.")] = ""


async def list_leases(call: Call) -> list[Claimant]:
    """Your runs that hold a lease or wait for one, on any machine that shares the store. Each line is in order."""
    storage = call.runs.shared.storage
    owner = storage.owner(call.caller.user.uid)

    def read(database: Database) -> list[Claimant]:
        from sandboxd.store import leases

        return leases.listing(database, owner, call.query.name)

    return await storage.ask(read)


OPERATIONS = [Operation("GET", "/v1/leases", list_leases, query=WhichLease, reply=list[Claimant])]
