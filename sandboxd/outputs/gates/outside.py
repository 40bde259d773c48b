"""The gates that need the network or another program."""

from collections.abc import Mapping

from sandboxd.outputs.context import Context
from sandboxd.outputs.gates.settings import Gates
from sandboxd.outputs.item import Item


def check_outside(items: list[Item], gates: Gates, context: Context, environment: Mapping[str, str]) -> dict[int, str]:
    return {}
