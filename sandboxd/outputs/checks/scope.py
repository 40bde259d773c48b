"""Rules on which files a change touches, and how much of them."""

from collections.abc import Iterator

from sandboxd.outputs.changes import Changes
from sandboxd.outputs.checks.finding import Finding
from sandboxd.outputs.checks.settings import Scope
from sandboxd.outputs.code import paths
from sandboxd.outputs.diffs import Matcher


def check_scope(name: str, scope: Scope, number: int, changes: Changes) -> Finding:
    broken = [*_broken(scope, changes)]
    detail = "\n".join(path for _, named in broken for path in named)
    return Finding(number, name, not broken, "; ".join(rule for rule, _ in broken), detail)


def _broken(scope: Scope, changes: Changes) -> Iterator[tuple[str, list[str]]]:
    """Where a change may go is judged by every commit. What it must do, and its size, by the result."""
    first, last = ({file.path: file for file in files} for files in (reversed(changes.files), changes.files))
    net = [path for path, file in last.items() if (first[path].old, first[path].old_mode) != (file.new, file.new_mode)]
    if scope.only is not None and (outside := [path for path in last if not paths.matches(path, scope.only)]):
        yield "it changes files that are not in `only`", sorted(outside)
    never = [each.casefold() for each in scope.never]
    if inside := [
        path for path in last if paths.matches(path, scope.never) or paths.matches(paths.folded(path), never)
    ]:
        yield "it changes files that are in `never`", sorted(inside)
    if scope.must_change and not any(last[path].new and paths.matches(path, scope.must_change) for path in net):
        yield "it adds or edits no file that is in `must-change`", []
    if scope.max_files and len(net) > scope.max_files:
        yield f"it changes {len(net):,} files, and max-files is {scope.max_files:,}", []
    if scope.max_lines and (lines := sum(_lines(first[each].old, last[each].new) for each in net)) > scope.max_lines:
        yield f"it adds and removes {lines:,} lines, and max-lines is {scope.max_lines:,}", []


def _lines(*versions: bytes | None) -> int:
    old, new = (each.decode("latin-1").removesuffix("\n").split("\n") if each else [] for each in versions)
    return len(old) + len(new) - 2 * sum(block.size for block in Matcher(None, old, new).get_matching_blocks())
