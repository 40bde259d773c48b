"""The operations on leases."""

from sandboxd.api.routing import Operation

OPERATIONS: list[Operation] = []
