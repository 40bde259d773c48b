"""The operations that vouch for a record."""

from sandboxd.api.routing import Operation

OPERATIONS: list[Operation] = []
