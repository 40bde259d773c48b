"""A file's change as a diff that no length or NUL hides anything from, for detectors and for people."""

import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from difflib import Match, SequenceMatcher

from sandboxd.outputs.changes import FileChange

_TEXT_IN_A_BINARY = re.compile(rb"[\t -~]{8,}")


def diff_of(file: FileChange) -> Iterator[str]:
    for sign, content, mode in (("---", file.old, file.old_mode), ("+++", file.new, file.new_mode)):
        yield f"{sign} {file.path!r} " + ("(absent)" if content is None else f"(mode {mode:o})")
    old, new = lines_of(file.old), lines_of(file.new)
    for hunk in Matcher(None, old, new).get_grouped_opcodes():
        yield f"@@ -{hunk[0][1] + 1} +{hunk[0][3] + 1} @@"
        for tag, old_start, old_end, new_start, new_end in hunk:
            yield from ((" " if tag == "equal" else "-") + line for line in old[old_start:old_end])
            yield from ("+" + line for line in new[new_start:new_end] if tag != "equal")


def lines_of(content: bytes | None) -> list[str]:
    """A NUL or a stray byte does not make a file binary, or one would hide a script."""
    if not content:
        return []
    if len(content.decode(errors="ignore").encode()) >= 0.8 * len(content):
        return content.decode(errors="backslashreplace").removesuffix("\n").split("\n")
    found = (run.decode() for run in _TEXT_IN_A_BINARY.findall(content))
    return [f"(a binary file of {len(content):,} bytes, with this text in it)", *found]


class Matcher(SequenceMatcher[str]):
    """difflib's own search can take cubic time. This is quick: a diff may be longer than need be, but is right."""

    a: list[str]
    b: list[str]

    def get_matching_blocks(self) -> list[Match]:
        old, new = [*self.a, "\n"], [*self.b, "\n"]  # so that their ends match too
        anchors = _anchors(old, new)
        blocks, old_done, new_done, j = [], 0, 0, 0
        while j < len(new):
            i = old_done if j == new_done and new[j] == old[old_done] else anchors.get(j, -1)
            if i < old_done:
                j += 1
                continue
            back = size = 0
            while i - back > old_done and j - back > new_done and old[i - back - 1] == new[j - back - 1]:
                back += 1
            while i + size < len(self.a) and old[i + size] == new[j + size]:
                size += 1
            blocks.append(Match(i - back, j - back, back + size))
            old_done, new_done = i + size, j + size
            j += size or 1
        return [*blocks, Match(len(self.a), len(self.b), 0)]


def _anchors(old: list[str], new: list[str]) -> dict[int, int]:
    """The longest run of lines that each has once, in one order, as in a patience diff: from new places to old."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: place for place, line in enumerate(old) if in_old[line] == in_new[line] == 1}
    ends: list[int] = []  # for each length, the least old place at which a run of it ends
    found = []
    for place, line in enumerate(new):
        if line in places:
            length = bisect(ends, places[line])
            ends[length : length + 1] = [places[line]]
            found.append((length, place))
    anchors: dict[int, int] = {}
    for length, place in reversed(found):
        if length == len(ends) - len(anchors) - 1:
            anchors[place] = places[new[place]]
    return anchors
