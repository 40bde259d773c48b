"""What the API says of leases. It does not load SQLAlchemy."""

from datetime import datetime
from typing import Literal

from msgspec import Struct


class Claimant(Struct, frozen=True):
    lease: str
    state: Literal["held", "waiting"]
    run: str
    machine: str
    since: datetime
