"""What one check made of one item."""

from collections.abc import Iterator

from msgspec import Struct

NOT_RUN = "it could not run"


class Finding(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    item: int
    check: str
    passed: bool
    summary: str = ""  # in our own words, which quote nobody
    detail: str = ""  # a command's output, files' names or a model's reasons: the agent may have had a hand in it
    score: float | None = None  # by a rubric

    @property
    def headline(self) -> str:
        return f"the check {self.check} {'passed' if self.passed else 'failed'}" + f": {self.summary}" * bool(
            self.summary
        )


def told(findings: list[Finding]) -> Iterator[str]:
    """As lines for a log."""
    for each in findings:
        yield f"item {each.item}: {each.headline}"
        yield from (f"  | {line}" for line in each.detail.expandtabs(4).splitlines())
