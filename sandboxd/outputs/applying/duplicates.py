"""Looks at what is open before an issue, a pull request or a discussion is opened.

Only a sure copy is dropped unasked, since a wrong guess would lose work. A stranger's item never stops a write.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from functools import wraps
from typing import NamedTuple

from dulwich.objects import Blob

from sandboxd.outputs import marks
from sandboxd.outputs.applying import discussions, issues, text
from sandboxd.outputs.applying.task import Task, Written
from sandboxd.outputs.changes import Changes
from sandboxd.outputs.context import Subject
from sandboxd.outputs.github import PAGE
from sandboxd.outputs.item import Json

MAX_OPEN = 500  # the newest
MAX_DIFFS = 10  # a request each
MAX_COMPARED_LENGTH = 4000
ALIKE, RELATED = 0.6, 0.3  # shares of their words that two texts have in common

_INSIDERS = ("OWNER", "MEMBER", "COLLABORATOR")
_SERIES = ("close_older_issues", "close_older_discussions", "group_by_day")
_FILLER = frozenset("a an and are as at be by for from in is it of on or that the this to was when with".split())
_CLOSES = re.compile(r"\b(?:close[sd]?|fix(?:e[sd])?|resolve[sd]?):? (?:issue )?`?#(\d+)", re.IGNORECASE)


class _Match(NamedTuple):
    post: Json
    why: str
    is_sure: bool = False


def unless_duplicate(write: Callable[[Task], Written], subject: Subject) -> Callable[[Task], Written]:
    @wraps(write)
    def guarded(task: Task) -> Written:
        setting = getattr(task.options, "duplicates", "flag")
        if setting == "allow" or "parent" in task.fields or any(getattr(task.options, key, False) for key in _SERIES):
            return write(task)
        kind: Subject = "issue" if subject == "discussion" and not task.repository.get("has_discussions") else subject
        posts = _open_ones(task, kind)
        if task.earlier(posts if kind == "discussion" else issues.recent(task)):
            return write(task)
        matches = [*_same_changes(task, posts), *_alike(task, posts)]
        for post, why, is_sure in matches:
            is_insiders = task.client.wrote(post) or post.get("author_association") in _INSIDERS
            if is_insiders and (is_sure or setting == "skip"):
                task.item.notes.append(f"#{post['number']} is open and {why}, so nothing was written")
                task.name(post, kind, is_new=False)
                return post
        if matches:
            warning = f"may duplicate #{matches[0].post['number']}, which {matches[0].why}"
            task.item.notes.append(f"it {warning}")
            task.fields = task.fields | {"body": f"> [!NOTE]\n> This {warning}.\n\n{task.fields['body']}"}
        return write(task)

    return guarded


def _open_ones(task: Task, kind: Subject) -> list[Json]:
    if kind == "discussion":
        return [*itertools.islice(discussions.newest(task.client, task.repo, ["OPEN"]), MAX_OPEN)]
    found: list[Json] = []
    for page in range(1, MAX_OPEN // PAGE + 1):
        found += task.client.get(f"{task.at}/issues", per_page=PAGE, page=page)
        if len(found) < page * PAGE:
            break
    return [each for each in found if ("pull_request" in each) == (kind == "pull_request")]


def _alike(task: Task, posts: list[Json]) -> Iterator[_Match]:
    title, body = text.title(task), text.resolved(task, task.fields["body"])
    titled, said, closed = _title_words(task, title), _words(body), set(_CLOSES.findall(body))
    for post in posts:
        theirs, other = _title_words(task, post["title"]), marks.split(post["body"])[0]
        likeness = _likeness(titled, theirs) if _numbers(titled) == _numbers(theirs) else 0  # as of dates or versions
        if not task.item.changes and _plain(title) == _plain(post["title"]) and _plain(body) in _plain(other):
            yield _Match(post, "has the same title and text", is_sure=True)
        elif (marks.of(post, marks.KEY) or "").startswith(task.run.key):
            continue  # the agent meant them as two
        elif task.item.changes and (both := closed.intersection(_CLOSES.findall(other))):
            yield _Match(post, f"is also for #{min(both)}")
        elif likeness >= ALIKE:
            yield _Match(post, "has a similar title")
        elif likeness >= RELATED and _likeness(said, _words(other)) >= ALIKE:
            yield _Match(post, "has similar text")


def _same_changes(task: Task, pulls: list[Json]) -> Iterator[_Match]:
    """Among those whose words are nearest."""
    if not (changes := task.item.changes) or not pulls:
        return
    ours, said = _outcome_of(changes), _words(f"{text.title(task)} {task.fields['body']}")
    base = task.fields.get("base") or task.repository["default_branch"]
    keeps_modes = all(each.old_mode == each.new_mode for each in changes.files if each.old_mode and each.new_mode)
    nearest = sorted(pulls, key=lambda each: -_likeness(said, _words(f"{each['title']} {each['body'] or ''}")))
    for pull in nearest[:MAX_DIFFS] if len(ours) < PAGE else ():
        at = f"{task.at}/pulls/{pull['number']}"
        files = task.client.find(f"{at}/files", per_page=PAGE) or []
        theirs = {each["previous_filename"]: None for each in files if each.get("status") == "renamed"}
        theirs |= {each["filename"]: None if each.get("status") == "removed" else each.get("sha") for each in files}
        if theirs == ours and len(files) < PAGE:
            if task.client.get(at)["base"]["ref"] == base:
                yield _Match(pull, "makes the same change", is_sure=keeps_modes)
            else:
                pulls.remove(pull)  # a backport, however alike its words


def _outcome_of(changes: Changes) -> dict[str, str | None]:
    """Each changed file's last content, by git's id. None if it is deleted."""
    first = {each.path: each for each in reversed(changes.files)}
    return {
        path: None if last.new is None else Blob.from_string(last.new).id.decode()
        for path, last in {each.path: each for each in changes.files}.items()
        if (first[path].old, first[path].old_mode) != (last.new, last.new_mode)
    }


def _plain(prose: str) -> str:
    """Whatever its case and spacing. Each paragraph is a line, so that only whole ones are found in another text."""
    paragraphs = re.split(r"\n[ \t\r]*\n", prose.casefold())
    return "".join(f"\n{' '.join(each.split())}" for each in paragraphs if each.strip()) + "\n"


def _title_words(task: Task, title: str) -> set[str]:
    """Less what a workflow puts before each."""
    return _words(re.sub(r"^\[[^\]]*\]", "", title.removeprefix(task.options.title_prefix or "")))


def _words(prose: str) -> set[str]:
    words = set(re.findall(r"\d+(?:[.:/-]\d+)+|\w+", prose[:MAX_COMPARED_LENGTH].casefold())) - _FILLER
    return {re.sub(r"(?<=\w{3})(?:ing|e?[sd]|e)$", "", word) for word in words}


def _numbers(words: set[str]) -> set[str]:
    return {word for word in words if re.search(r"\d", word)}


def _likeness(one: set[str], other: set[str]) -> float:
    return len(one & other) / (len(one | other) or 1)
