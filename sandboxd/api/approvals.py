"""The operations on approvals."""

from sandboxd.api.routing import Operation

OPERATIONS: list[Operation] = []
