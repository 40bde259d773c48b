"""Every type of output, by its tool's name."""

from sandboxd.outputs.types import issues, others, pulls, system

TYPES = {each.name: each for module in (issues, pulls, others, system) for each in module.TYPES}
SYSTEM = [each.name for each in system.TYPES]
