"""Places in a policy, and the error that names one. A client needs no more than these to read most files."""

from sandboxd.errors import Refusal

Location = tuple[str | int, ...]

FLOWS = "private-to-public-flows"
TOOL_KEYS = ("tools", "mcp-servers", "mcp-scripts", "safe-outputs", "enclaves", FLOWS)


class Invalid(Refusal):
    """A value is wrong. Whoever knows where it came from (a flag, a file's line) can say so."""

    def __init__(self, location: Location, problem: str) -> None:
        self.location, self.problem = location, problem
        keys = ".".join(key for key in location if isinstance(key, str))
        super().__init__(f"{keys}: {problem}" if keys else problem)
