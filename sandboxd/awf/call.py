"""A call of `awf`, as it is being turned into a request."""

from __future__ import annotations

from sandboxd.awf.settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Call:
    def __init__(self, settings: Settings, environment: dict[str, str]) -> None:
        self.settings = settings
        self.environment = environment  # as the daemon is told it, which reads keys there
        self.policy: dict[str, Any] = {"awf-sidecars": True}
        self.variables: dict[str, str] = {}  # that AWF would set
        self.warnings: list[str] = []
        self.scratch: list[str] = []  # directories, to be removed afterwards

    @property
    def is_compiled(self) -> bool:
        """Whether gh-aw wrote the step."""
        return any(name.startswith(("GH_AW_", "GITHUB_AW")) for name in self.environment)

    def put(self, target: str, value: Any) -> None:
        """Sets a key of the policy, or adds to it if it is a list. `$NAME` is a variable of the caller's."""
        if target.startswith("$"):
            self.environment[target[1:]] = value
            return
        section, _, key = target.rpartition(".")
        place = self.policy.setdefault(section, {}) if section else self.policy
        place[key] = [*dict.fromkeys([*place.get(key, ()), *value])] if isinstance(value, list) else value

    def make_scratch(self) -> str:
        import tempfile

        self.scratch.append(tempfile.mkdtemp(prefix="awf-"))
        return self.scratch[-1]

    def warn(self, name: str, text: str) -> None:
        self.warnings.append(f"{self.settings.origins[name]} {text}")
