"""The operations on outcomes."""

from sandboxd.api.routing import Operation

OPERATIONS: list[Operation] = []
