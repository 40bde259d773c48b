"""One proposal, on its way through the gates."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from sandboxd.outputs.changes import Changes
from sandboxd.outputs.checks.finding import Finding

if TYPE_CHECKING:
    from sandboxd.outputs.declaration import OutputType

Json = dict[str, Any]
State = Literal["proposed", "validated", "approved", "rejected", "applied"]


class Rejected(Exception):
    """Its message names the cause and the fix. It never quotes a secret."""


@dataclass
class Item:
    number: int  # from 1, in the order of the log
    type: "OutputType"
    options: Any  # the policy's for this type, by attribute
    fields: Json  # cleaned, with the policy's prefix, labels and the like in place
    changes: Changes | None = None
    content: bytes | None = None  # of an asset
    protected: list[str] = field(default_factory=list)  # changed files for which `protected-files` decides
    notes: list[str] = field(default_factory=list)  # what was done otherwise than was asked
    findings: list[Finding] = field(default_factory=list)  # of the policy's checks

    @property
    def failures(self) -> list[Finding]:
        return [each for each in self.findings if not each.passed]

    @property
    def needs(self) -> set[str]:
        """The temporary ids that it gives in place of numbers."""
        numbers = (self.fields.get(name) for name, each in self.type.arguments.items() if each.kind == "number")
        return {each for each in numbers if isinstance(each, str)}
