"""One reading of a text, and the edits that it calls for. A text is safe once a reading calls for none."""

from bisect import bisect
from dataclasses import dataclass, field

from sandboxd.outputs.sanitise.rules import Rules


class TooIntricate(Exception):
    """The text cannot be read with certainty in linear time."""


@dataclass
class Review:
    text: str
    rules: Rules
    edits: list[tuple[int, int, str]] = field(default_factory=list)
    code: list[tuple[int, int]] = field(default_factory=list)  # in order
    open_tags: list[str] = field(default_factory=list)
    used_labels: set[str] = field(default_factory=set)
    mentions: int = 0

    def replace(self, start: int, end: int, new: str) -> None:
        self.edits.append((start, end, new))

    def insert(self, at: int, new: str) -> None:
        self.edits.append((at, at, new))

    def is_code(self, at: int) -> bool:
        index = bisect(self.code, (at, len(self.text)))
        return index > 0 and at < self.code[index - 1][1]

    def edited(self) -> str:
        """Of two edits that overlap, the second is left to the next reading."""
        pieces, done = [], 0
        for start, end, new in sorted(self.edits, key=lambda edit: edit[:2]):
            if start >= done:
                pieces += [self.text[done:start], new]
                done = end
        return "".join([*pieces, self.text[done:]])
