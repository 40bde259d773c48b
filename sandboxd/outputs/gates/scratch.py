"""The copy of changed files that a scanner sees.

Scanners find their settings, ignore lists and build steps by file name. No file keeps its name here, so none of
the proposal's is taken for one, and all are still scanned.
"""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sandboxd.outputs.changes import EXECUTABLE, REGULAR, Changes
from sandboxd.outputs.gates.lines import added_lines

_SKIPPED_DIRECTORY = re.compile(r"\.(?!github\Z).*|node_modules|bower_components|vendor", re.DOTALL)
_SUPPRESSION = re.compile(
    rb"(?i)\b(?:no(?:sem|sec|qa\b|lint|sonar)|eslint-(?:dis|en)able|(?:lgtm|codeql)(?= ?\[)"
    rb"|(?:checkov|trivy|tfsec|zizmor|pylint|rubocop|shellcheck|hadolint|devskim)(?=:? ?(?:skip|ignore|disable)))"
)
_OTHER_BREAK = re.compile(rb"\r(?!\n)|\xe2\x80[\xa8\xa9]|\xc2\x85|\A(?:\xff\xfe|\xfe\xff)")


@dataclass
class Copy:
    path: str  # in the repository
    name: str
    old: bytes | None
    new: bytes
    mode: int

    @cached_property
    def added(self) -> list[int] | None:
        """None if all of it counts: it is new, or a scanner may number its lines otherwise than git."""
        return None if not self.old or _OTHER_BREAK.search(self.new) else list(added_lines(self.old, self.new))

    def write(self, source: Path) -> None:
        parts = (f"_{each}" if _SKIPPED_DIRECTORY.fullmatch(each) else each for each in self.path.split("/")[:-1])
        (directory := source.joinpath(*parts)).mkdir(parents=True, exist_ok=True)
        # Only the first letter changes, so names stay distinct and the code still parses.
        (directory / self.name).write_bytes(_SUPPRESSION.sub(lambda found: b"x" + found[0][1:], self.new))
        if self.mode == EXECUTABLE:  # or a script with no extension is passed over
            (directory / self.name).chmod(0o700)


def copies_of(changes: Changes) -> list[Copy]:
    """Of each file as the last commit leaves it. Links and submodules are left out."""
    first, last = {file.path: file for file in reversed(changes.files)}, {file.path: file for file in changes.files}
    return [
        Copy(path, _name(number, path), first[path].old, file.new, file.new_mode)
        for number, (path, file) in enumerate(last.items(), 1)
        if file.new and file.new_mode in (REGULAR, EXECUTABLE)
    ]


def _name(number: int, path: str) -> str:
    stem, extension = (re.sub("[^A-Za-z0-9]", "_", each)[-100:] for each in os.path.splitext(os.path.basename(path)))
    return f"f{number}_{stem}" + (f".{extension[1:].lower()}" if extension else ".Dockerfile" * (stem == "Dockerfile"))
