"""The prompt and the policy of one run, with their expressions worked out."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sandboxd.errors import Refusal
from sandboxd.workflows import expressions, runtime_imports, template
from sandboxd.workflows.basics import Json, Passage
from sandboxd.workflows.contexts import cleaned, event_text, field, github_context
from sandboxd.workflows.variables import SECRET_PATH

if TYPE_CHECKING:
    from sandboxd.workflows.model import Workflow

__all__ = ["WORKSPACE", "check", "contexts_of", "event_text", "prepare", "version"]

MAX_CHARACTERS = 1 << 20
MAX_IMPORTS = 100
# The agent's job may have another runner, so it fills this in. Its first character survives in no cleaned text.
WORKSPACE = "\u2063$GITHUB_WORKSPACE"
_LANGUAGES = ("run", "script", "py", "go")
_CODE_KEYS = {*_LANGUAGES, "command", "args", "entrypoint", "entrypointArgs", "entrypoint-args"}
_EVENT_TEXT = re.compile(
    r"(?i)steps\b|needs\.activation\b|github(\.head_ref|\.\*.*)?\Z|github\.event\b(?!\.inputs\.|.*\.(id|number|sha)\Z)"
)
_UNSET_IF_EMPTY = ("target-repo", "base-branch", "max")  # their defaults allow less, where a list's would allow more


def check(passages: Iterable[Passage]) -> list[str]:
    """The jobs whose outputs they name."""
    paths = [path.split(".") for mark in template.split(passages) for path in template.used(mark)]
    return sorted({path[1] for path in paths if path[0] == "needs"} - {"activation"})


def prepare(
    workflow: "Workflow", root: Path, environment: Mapping[str, str], admitted: dict[str, str], lessons: str = ""
) -> tuple[Json, str]:
    from sandboxd.workflows.preamble import preamble  # slow to import

    contexts = contexts_of(workflow, environment, admitted)
    try:
        policy = _worked_out(workflow.policy, (), contexts)
    except ValueError as error:
        raise Refusal(f"{workflow.path}: {error}") from None
    if environment.get("SANDBOXD_LOCAL") and not environment.get("GITHUB_TOKEN"):
        (policy.get("tools") or {}).pop("github", None)
    task = _Renderer(root, contexts).render(workflow.prompt, (workflow.path,))
    return policy, f"{preamble(workflow, policy, contexts['github'], lessons)}\n\n{task.strip()}\n"


def version(workflow: "Workflow", root: Path) -> str:
    """Of what the author wrote, and of the files that it imports. The event and the lessons have no part in it."""
    passages, named = [*workflow.prompt], set[str]()
    for passage in passages:  # which grows
        with suppress(Refusal):  # in a branch that no run has taken
            for mark in template.split([passage]):
                is_new = mark.text not in named and len(named) < MAX_IMPORTS
                if mark.kind.startswith("import") and "://" not in mark.text and is_new:
                    named.add(mark.text)
                    passages += filter(None, [runtime_imports.load(mark, root)])
    words = " ".join(each.text for each in passages).split()
    return hashlib.sha256(" ".join(words).encode(errors="replace")).hexdigest()[:8]


def contexts_of(workflow: "Workflow", environment: Mapping[str, str], admitted: dict[str, str]) -> Json:
    """No secret is in them: of the step's variables, `env` has only those that the workflow's own `env` sets."""
    github = github_context(environment)
    texts = event_text(github["event"])
    needs = _object(environment, "SANDBOXD_NEEDS") | {"activation": {"outputs": admitted | texts}}
    declared = {
        name
        for name, value in (workflow.top_keys.get("env") or {}).items()
        if not any(_is_secret(inner) for _, _, inner in expressions.find(str(value)))
    }
    names = declared - {"GITHUB_TOKEN", *workflow.on.secrets}
    return {
        "github": github | {"owner": github["repository_owner"]},
        "inputs": _object(environment, "SANDBOXD_INPUTS") or github["event"].get("inputs"),
        "needs": needs,
        "steps": {"sanitized": {"outputs": texts}},
        "vars": _object(environment, "SANDBOXD_VARS"),
        "env": {name: environment.get(name, "") for name in names},
    }


def _object(environment: Mapping[str, str], name: str) -> Json:
    try:
        return dict(json.loads(environment.get(name) or "{}") or {})
    except (ValueError, TypeError, RecursionError):
        raise Refusal(f"{name} is not a JSON object; compile the workflow again") from None


def _is_secret(expression: str) -> bool:
    return any(map(SECRET_PATH.match, expressions.references(expression)))


class _Renderer:
    def __init__(self, root: Path, contexts: Json) -> None:
        self._root, self._contexts = root, contexts
        self._imports = 0

    def render(self, passages: list[Passage], importers: tuple[str, ...]) -> str:
        template.split(passages)  # first as written, for a mistake's line
        plain = [Passage(each.file, each.line, _tidied(each.text)) for each in passages]
        pieces, size = [], 0
        for piece in template.render(template.split(plain), self._value, lambda mark: self._import(mark, importers)):
            if (size := size + len(piece)) > MAX_CHARACTERS:
                raise Refusal(f"{importers[-1]}: a prompt may have at most {MAX_CHARACTERS:,} characters")
            pieces.append(piece)
        return "".join(pieces)

    def _value(self, mark: template.Mark) -> str:
        for context, name in (path.split(".")[:2] for path in template.used(mark)):
            if context == "needs" and field(self._contexts, "needs", name) is None:
                raise Refusal(f"{mark.place}: the prompt is made before the job {name} runs; name it in the main file")
        text = cleaned(expressions.as_text(expressions.evaluate(mark.text, self._contexts)))
        is_workspace = "github.workspace" in template.used(mark) and text == self._contexts["github"]["workspace"]
        return WORKSPACE if is_workspace else text

    def _import(self, mark: template.Mark, importers: tuple[str, ...]) -> str:
        self._imports += 1
        if self._imports > MAX_IMPORTS or len(importers) > template.MAX_NESTING:
            raise Refusal(f"{mark.place}: a prompt may have {MAX_IMPORTS} imports, {template.MAX_NESTING} deep")
        if not (passage := runtime_imports.load(mark, self._root)):
            return ""
        if passage.file in importers:
            raise Refusal(f"{mark.place}: {passage.file} would import itself; remove this import")
        return self.render([passage], (*importers, passage.file)).strip("\n")


def _tidied(text: str) -> str:
    return "\n".join(line.rstrip() for line in cleaned(text).removesuffix("\n").split("\n")) + "\n"


def _worked_out(node: Any, location: tuple[str, ...], contexts: Json) -> Any:
    if isinstance(node, dict):
        filled = {key: _worked_out(value, (*location, key), contexts) for key, value in node.items()}
        return {key: value for key, value in filled.items() if key not in _UNSET_IF_EMPTY or value != ""}
    if isinstance(node, list):
        return [_worked_out(item, location, contexts) for item in node]
    is_script = location[0] == "mcp-scripts" and len(location) == 3 and location[2] in _LANGUAGES
    if not isinstance(node, str) or "${{" not in node or is_script:  # a policy refuses an expression in a script
        return node
    try:
        return _setting(node, location, contexts)
    except ValueError as error:
        raise ValueError(f"{'.'.join(location)}: {error}") from None


def _setting(text: str, location: tuple[str, ...], contexts: Json) -> Any:
    def inert(value: Any) -> str:
        # In a policy, ${NAME} would fetch one of the job's secrets.
        shown = cleaned(expressions.as_text(value))
        return shown if location[0] == "env" else re.sub(r"(?<=\$)(?=\{)", " ", shown)

    pieces: list[str] = []
    done = 0
    for start, end, inner in expressions.find(text):
        if _is_secret(inner):
            raise ValueError("a secret cannot be used here")
        is_code = location[-1] in _CODE_KEYS and "env" not in location
        if is_code and any(map(_EVENT_TEXT.match, expressions.references(inner))):
            raise ValueError("the event's text may not be part of a command; pass it in a variable, under `env`")
        value = expressions.evaluate(inner, contexts)
        if (start, end) == (0, len(text)) and isinstance(value, list | bool) and "env" not in location:
            return value if isinstance(value, bool) else [inert(item) for item in value]
        pieces += text[done:start], inert(value)
        done = end
    pieces.append(text[done:])
    filled = ""
    for piece in pieces:  # nor may two values spell it between them
        filled += f" {piece}" if filled.endswith("$") and piece.startswith("{") else piece
    return filled
