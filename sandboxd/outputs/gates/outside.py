"""The gates that need the network or another program. Each is loaded only for commits that it has to judge."""

from collections.abc import Mapping

from sandboxd.outputs.context import Context
from sandboxd.outputs.gates.settings import Gates
from sandboxd.outputs.item import Item, Rejected
from sandboxd.outputs.policy_file import OutputsPolicy


def check_outside(
    items: list[Item],
    gates: Gates,
    context: Context,
    environment: Mapping[str, str],
    scanning: OutputsPolicy | None,
) -> dict[int, str]:
    """The reason for each item that is rejected, by its number. `scanning` binds the scanners; with None, none runs."""
    if not (proposed := {item.number: item.changes for item in items if item.changes}):
        return {}
    from sandboxd.outputs.gates.dependencies import DependencyGate

    dependencies, reasons = DependencyGate(gates, context, environment), {}
    for number, changes in proposed.items():
        try:
            if gates.dependencies:
                dependencies.check(changes)
            if scanning and (gates.semgrep or gates.codeql or gates.scanners):
                from sandboxd.outputs.gates.scanners import scan

                scan(changes, gates, scanning, environment)
        except Rejected as rejection:
            reasons[number] = str(rejection)
    return reasons
