"""The prompt's language: expressions, conditionals and runtime imports.

Only what an author wrote is ever split into marks. A value goes straight to the result, so nothing in it is expanded.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from sandboxd.errors import Refusal
from sandboxd.workflows import expressions
from sandboxd.workflows.basics import Passage
from sandboxd.workflows.contexts import cleaned

MAX_NESTING = 20

_WITH_ID = """
    check_run check_suite comment deployment deployment_status head_commit installation label milestone organization
    page project project_card project_column release release.assets.0 repository review review_comment sender
    workflow_job workflow_run
""".split()
_WITH_NUMBER = "issue discussion pull_request milestone check_run check_suite workflow_run".split()
_OF_EVENT = """
    after before issue.title pull_request.title discussion.title issue.state pull_request.state deployment_status.state
    pull_request.head.sha pull_request.base.sha workflow_run.conclusion workflow_run.html_url workflow_run.head_sha
    workflow_run.run_number workflow_run.event workflow_run.status workflow_job.run_id release.tag_name release.name
    repository.default_branch discussion.category.name deployment.environment
""".split()
_OF_GITHUB = "actor event_name job owner repository repository_owner run_id run_number server_url workflow workspace"
ALLOWED = {
    *(f"github.{name}" for name in _OF_GITHUB.split()),
    *(f"github.event.{name}" for name in _OF_EVENT),
    *(f"github.event.{name}.id" for name in _WITH_ID),
    *(f"github.event.{name}.number" for name in _WITH_NUMBER),
}
_FAMILIES = ("needs.", "steps.", "inputs.", "env.", "github.event.inputs.", "github.aw.")
_FALSE = ("", "false", "0", "null", "undefined", "no")
_MARK = re.compile(
    r"\$\{\{|\{\{(?P<word>#(?:runtime-)?import\??|#if|#?else[-_ ]?if|#?else|/if|#endif)(?![\w-]):?"
    r"(?P<argument>(?:\$\{\{[^\n]{0,1000}?\}\}|(?!\$?\{\{)[^}\n]){0,1000}+)\}\}"
)


class Mark(NamedTuple):
    kind: str  # text, value, if, elseif, else, end, import, or import? for an optional one
    text: str
    place: str = ""  # FILE:LINE


def split(passages: Iterable[Passage]) -> list[Mark]:
    """Checked: each expression is allowed, and each conditional is closed."""
    marks: list[Mark] = []
    unclosed: list[Mark] = []  # each open conditional's latest branch
    for passage in passages:
        for mark, written in _marks(passage):
            if mark.kind in ("elseif", "else", "end"):
                if not unclosed and not written.startswith(("{{#", "{{/")):  # some other template language's
                    mark = Mark("text", written)
                elif not unclosed or (unclosed.pop().kind == "else" and mark.kind != "end"):
                    raise Refusal(f"{mark.place}: {written} follows no open {{{{#if}}}}; add one, or remove this")
            if mark.kind in ("if", "elseif", "else"):
                unclosed.append(mark)
            if len(unclosed) > MAX_NESTING:
                raise Refusal(f"{mark.place}: conditionals may nest at most {MAX_NESTING} deep")
            if mark.kind in ("value", "if", "elseif") and (problem := _objection(mark)):
                raise Refusal(f"{mark.place}: {problem}")
            marks.append(mark)
    if unclosed:
        raise Refusal(f"{unclosed[-1].place}: this conditional is never closed; end it with {{{{/if}}}}")
    return marks


def used(mark: Mark) -> list[str]:
    return expressions.references(mark.text) if mark.kind in ("value", "if", "elseif") and mark.text else []


def render(marks: list[Mark], value_of: Callable[[Mark], str], imported: Callable[[Mark], str]) -> Iterator[str]:
    states: list[str] = []  # of each open conditional: waiting, taken or done
    for mark in marks:
        if mark.kind == "if":
            states.append("waiting" if set(states) <= {"taken"} else "done")
        if mark.kind == "end":
            states.pop()
        elif mark.kind in ("if", "elseif", "else"):
            if states[-1] != "waiting":
                states[-1] = "done"
            elif mark.kind == "else" or (mark.text and value_of(mark).strip().lower() not in _FALSE):
                states[-1] = "taken"
        elif set(states) <= {"taken"}:
            yield mark.text if mark.kind == "text" else value_of(mark) if mark.kind == "value" else imported(mark)


def _marks(passage: Passage) -> Iterator[tuple[Mark, str]]:
    """Each with its spelling."""
    text, done, line, counted = _without_marks_in_comments(passage.text), 0, passage.line, 0
    while found := _MARK.search(text, done):
        start, end = found.span()
        line, counted = line + text.count("\n", counted, start), start
        place = f"{passage.file}:{line}"
        if not found["word"]:
            try:
                end = next(expressions.find(text, start))[1]
            except ValueError as error:
                raise Refusal(f"{place}: {error}") from None
            mark = Mark("value", text[start:end], place)
        else:
            word = re.sub("runtime|[-_ #]", "", found["word"])
            mark = Mark("end" if word in ("/if", "endif") else word, found["argument"].strip(), place)
        written = text[start:end]
        is_alone = text[start - 1 : start] in ("", "\n") and text[end : end + 1] == "\n"
        if is_alone and written.startswith(("{{#", "{{/")) and not mark.kind.startswith("import"):
            end += 1  # its line goes with it
        yield Mark("text", text[done:start]), ""
        yield mark, written
        done = end
    yield Mark("text", text[done:]), ""


def _without_marks_in_comments(text: str) -> str:
    """A comment in a code block is part of the prompt. The lines keep their numbers."""
    comments = list(re.finditer(r"(?s)<!--.*?(?:-->|\Z)", text))
    if not any("{{" in each[0] for each in comments):
        return text
    numbers = iter(range(len(comments)))
    tagged = re.sub(r"(?s)<!--(.*?(?:-->|\Z))", lambda found: f"<!--\ue000{next(numbers)}\ue000{found[1]}", text)
    shown = {int(number) for number in re.findall("\ue000([0-9]+)\ue000", cleaned(tagged))}
    hidden = {each.start() for number, each in enumerate(comments) if number not in shown}
    return re.sub(
        r"(?s)<!--.*?(?:-->|\Z)",
        lambda found: found[0].replace("{", " ") if found.start() in hidden else found[0],
        text,
    )


def _objection(mark: Mark) -> str | None:
    try:
        trees = expressions.trees(mark.text) if mark.text else []
    except ValueError as error:
        return f"cannot read `{mark.text[:80]}`: {error}"
    for tree in trees:
        if call := next((node for node in expressions.walk(tree) if node.kind == "call"), None):
            return f"a prompt may call no function, such as {call.value}; work it out under `env`, and write env.NAME"
        for path in expressions.paths(tree):
            if path.lower() in ALLOWED or (path.lower().startswith(_FAMILIES) and "*" not in path):
                continue
            if path.lower().startswith(("secrets", "github.token")):
                return f"{path} is a secret, which no prompt may hold; give it to a tool under `mcp-scripts`"
            if path.lower().endswith(".body"):
                return f"{path} is not allowed in a prompt; write steps.sanitized.outputs.text"
            return f"{path} is not allowed in a prompt; if the agent may see it, put it under `env`, and write env.NAME"
    return None
