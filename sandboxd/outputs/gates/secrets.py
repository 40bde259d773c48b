"""Finds secrets in what a run proposes."""

from collections.abc import Mapping

from sandboxd.outputs.gates.settings import Gates
from sandboxd.outputs.item import Item, Json


def secrets_in(environment: Mapping[str, str]) -> list[str]:
    return []


class SecretGate:
    def __init__(self, gates: Gates, known: list[str]) -> None:
        pass

    def check_record(self, record: Json) -> None:
        """Raises Rejected."""

    def check(self, item: Item) -> None:
        """Raises Rejected."""
