"""The gates that need the network or another program. Each is loaded only for commits that it has to judge."""

from collections.abc import Mapping

from sandboxd.outputs.context import Context
from sandboxd.outputs.gates.settings import Gates
from sandboxd.outputs.item import Item, Rejected


def check_outside(items: list[Item], gates: Gates, context: Context, environment: Mapping[str, str]) -> dict[int, str]:
    """The reason for each item that is rejected, by its number."""
    if not (proposed := {item.number: item.changes for item in items if item.changes}):
        return {}
    from sandboxd.outputs.gates.dependencies import DependencyGate
    from sandboxd.outputs.gates.scanners import scan

    dependencies, reasons = DependencyGate(gates, context, environment), {}
    for number, changes in proposed.items():
        try:
            if gates.dependencies:
                dependencies.check(changes)
            scan(changes, gates, environment)
        except Rejected as rejection:
            reasons[number] = str(rejection)
    return reasons
