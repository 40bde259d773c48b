"""The operations on history."""

from sandboxd.api.routing import Operation

OPERATIONS: list[Operation] = []
