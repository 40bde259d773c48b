"""The hook that each engine calls before a tool: it refuses commands that are not on the workflow's list.

It guides an agent and is no boundary, since a listed command can run any other.
"""

from __future__ import annotations

import json
import os
import re
import sys
from fnmatch import fnmatchcase

MAX_DEPTH = 20
_HARMLESS = {"cd", "true", "false", ":", "test", "[", "[[", "exit", "read", "set", "export", "break", "continue"}
_BEFORE_A_COMMAND = re.compile(r"(?s)if|then|elif|else|fi|while|until|do|done|time|[!{}]|[A-Za-z_]\w*\+?=.*")
_REDIRECTION = re.compile(r"(?:\d*|&)(<<<|<<-?|>>|[<>][&|]?)(?!\()[ \t]*")
_PLAIN = re.compile(r"""[^\s;&|()<>'"`$\\]+""")


class _Scanner:
    """Enough of bash's grammar to find each simple command, in substitutions too."""

    def __init__(self, text: str, found: list[str], depth: int = 0) -> None:
        self.text, self.at, self.found, self.depth = text, 0, found, depth

    def script(self, closer: str = "") -> None:
        if self.depth > MAX_DEPTH:
            raise ValueError(f"it nests over {MAX_DEPTH} deep")
        self.depth += 1
        words: list[str] = []
        documents: list[tuple[str, bool]] = []
        while (char := self.text[self.at : self.at + 1]) != closer:
            if not char:
                raise ValueError(f"a closing {closer} is missing")
            if self._take("\\\n") or self._take(" ") or self._take("\t"):
                continue
            if char == "#":
                self._until("\n", or_the_end=True)
            elif redirection := _REDIRECTION.match(self.text, self.at):
                self.at = redirection.end()
                start, target = self.at, self._word(closer)
                if redirection[1] in ("<<", "<<-"):
                    documents.append((target, target == self.text[start : self.at]))
            elif char in ";&|()" or char.isspace():
                self.at += 1
                self._end(words)
                if char == "(":
                    self.script(")")
                while char == "\n" and documents:
                    self._document(*documents.pop(0))
            else:
                words.append(self._word(closer))
        self._end(words)
        self.at += 1
        self.depth -= 1

    def _end(self, words: list[str]) -> None:
        first = next((at for at, word in enumerate(words) if not _BEFORE_A_COMMAND.fullmatch(word)), None)
        if first is not None and words[first] != "for":
            self.found.append(" ".join(words[first:]))
        words.clear()

    def _word(self, closer: str) -> str:
        word = ""
        while (char := self.text[self.at : self.at + 1]) not in ("", closer):
            if plain := _PLAIN.match(self.text, self.at):
                word, self.at = word + plain[0], plain.end()
            elif self._take("<(") or self._take(">("):
                self.script(")")
            elif self._take("'"):
                word += self._until("'")
                self.at += 1
            elif self._take('"'):
                while not self._take('"'):
                    word += self._piece()
            elif char in "`$\\":
                word += self._piece()
            else:
                break
        return word

    def _piece(self) -> str:
        """One character, or one substitution."""
        start = self.at
        if self._take("$(("):
            self._until("))")
            self.at += 2
        elif self._take("$("):
            self.script(")")
        elif self._take("`"):
            self.script("`")
        else:
            start += self._take("\\")
            if self.at >= len(self.text):
                raise ValueError("a quotation is not closed")
            self.at += 1
        return self.text[start : self.at]

    def _document(self, end: str, is_expanded: bool) -> None:
        last = re.compile(rf"(?m)^\t*{re.escape(end)}$|\Z").search(self.text, self.at)
        assert last
        body = _Scanner(self.text[self.at : last.start()], self.found, self.depth)
        while is_expanded and body.at < len(body.text):
            body._piece()
        self.at = last.end()

    def _take(self, text: str) -> bool:
        if is_next := self.text.startswith(text, self.at):
            self.at += len(text)
        return is_next

    def _until(self, text: str, or_the_end: bool = False) -> str:
        start, end = self.at, self.text.find(text, self.at)
        if end < 0 and not or_the_end:
            raise ValueError(f"a closing {text} is missing")
        self.at = len(self.text) if end < 0 else end
        return self.text[start : self.at]


def commands_in(script: str) -> list[str]:
    """Each without its quotes, assignments and redirections. Raises ValueError."""
    found: list[str] = []
    _Scanner(script, found).script()
    return found


def _matches(command: str, pattern: str) -> bool:
    stem = re.sub(r"(:| )\*$", "", pattern).replace("[", "[[]").replace("?", "[?]")
    endings = ("", " *", ":*") if pattern.endswith(":*") else ("", " *")
    return any(fnmatchcase(command, stem + ending) for ending in endings)


def objection(script: str, patterns: list[str]) -> str | None:
    try:
        commands = commands_in(script)
    except ValueError as error:
        return f"This command cannot be checked against the workflow's list: {error}. Write it more simply."
    for command in commands:
        if command.partition(" ")[0] not in _HARMLESS and not any(_matches(command, each) for each in patterns):
            return f"This workflow does not allow `{command[:200]}`. It allows: {', '.join(patterns) or 'no command'}."
    return None


def main() -> int:
    with open(os.path.join(os.path.dirname(__file__), "plan.json"), "rb") as file:
        plan = json.load(file)
    call = json.load(sys.stdin.buffer)
    tool, arguments = call.get("tool_name") or call.get("toolName"), call.get("tool_input") or call.get("toolArgs")
    if tool == "apply_patch":
        why = None if plan["edit"] else "This workflow does not allow editing files."
    elif plan["bash"] is not None:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        why = objection(str(arguments.get("command", "")), plan["bash"])
    else:
        why = None
    if why and "toolName" in call:  # Copilot's form
        print(json.dumps({"permissionDecision": "deny", "permissionDecisionReason": why}))
    elif why:
        print(why, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
