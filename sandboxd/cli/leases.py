"""`sandboxd leases`."""

import click

COMMANDS: list[click.Command] = []
