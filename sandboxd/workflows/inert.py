"""Keeps an event's text out of the author's scripts.

Actions pastes `${{ }}` into a script before the shell reads it, so an issue's title could be a command. Each such
expression is moved into a variable of its step, quoted to suit where it stood. Where a variable would be read as code
all the same, the step is refused.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from sandboxd.errors import Refusal
from sandboxd.workflows.basics import Json

EXPRESSION = re.compile(r"\$\{\{((?:'[^']*'|[^'])*?)\}\}")

# What only the author, the operator or GitHub can set. A branch's name is not among them.
_TRUSTED = re.compile(
    r"""(?x)(secrets|vars|runner|strategy|job)\..* | (steps|needs)\.[\w-]+\.(outcome|conclusion|result)
    | github\.(action_path|actor|api_url|event_name|event_path|graphql_url|job|repository|repository_owner|run_attempt
        |run_id|run_number|server_url|sha|token|triggering_actor|workspace|\w+_id)
    | github\.event\.(?!inputs\.|client_payload\.|deployment\.payload\.)([\w.]+\.)?(id|number|run_number|sha|head_sha)
    | true | false | null | [0-9.]+"""
)
_HOLE = "\0"  # stands for an expression while a script is scanned. No YAML that Actions accepts holds one
_HEREDOC = re.compile(r"""<<(-?)[ \t]*((?:'[^'\n]*'|"[^"\n]*"|\\.|[^\s;&|<>()'"\\])+)""")
_INTERPRETER = r"(?:(?:ba|da|k|z|pw)?sh|python[0-9.]*|node|perl|ruby)"
_RUNS_ITS_ARGUMENT = re.compile(
    r"""(?x)(?: ^ | [(`{!] | \b(?:if|then|else|do)\s ) \s* (?P<all>eval|let|trap) \s
    | (?: ^ | [\s(`/] ) (?: (?:ba|da|k|z)?sh | python[0-9.]* ) (?:\s+-\S+(?:\s+pipefail)?)* \s+-\w*c \s
    | (?: ^ | [\s(`/] ) (?:node|perl|ruby) (?:\s+-\S+)* \s+-(?:\w*[ep]|-eval|-print) \s"""
)
_RUNS_ITS_INPUT = re.compile(rf"(?:^|[\s(|/]){_INTERPRETER}(?:\s+-\S*)*(?:\s+-s?\s.*<<|\s*(?:<<|$))")
_FEEDS_A_PROGRAM = re.compile(
    rf"""(?x){_HOLE}.*(?<!\|)\| \s* (?:sudo\s+)? {_INTERPRETER} (?:\s+-[a-z]?)* \s* (?:$|[;&|)>])
    | (?:^|[\s(/]) {_INTERPRETER} (?:\s+-[a-z]?)* \s* <<< [^;&|]* {_HOLE}"""
)
# Before a word that the shell evaluates as a sum, which can run commands: an index, an offset or an integer's value.
_AWAITS_A_NUMBER = re.compile(r"""(?:\$\{\w+(?:\[|:(?![-=+?]))|\$\[)[^]}]*\Z|\b(?:declare|local|typeset)\s+-\w*i""")
_COMPARES_NUMBERS = re.compile(
    rf"\[\[(?:(?!\]\]).)*(?:{_HOLE}\S*\s+-(?:eq|ne|[lg][te])\s|\s-(?:eq|ne|[lg][te])\s+\S*{_HOLE})"
)


class Fault(Refusal):
    """In a part of the frontmatter that goes into the lock. `text` is as it was written there, to find its line by."""

    def __init__(self, text: str, problem: str) -> None:
        super().__init__(problem)
        self.text = text


def is_trusted(expression: str, fixed: Collection[str] = ()) -> bool:
    """`fixed` has the contexts, or names in them, whose values the author wrote out."""
    names = re.findall(r"[\w.*-]+(?![\w.*-]|\s*\()", re.sub(r"'[^']*'", " ", expression).lower())
    return all(_TRUSTED.fullmatch(name) or name in fixed or name.partition(".")[0] in fixed for name in names)


def defuse(step: Json, shell: str = "bash", fixed: Collection[str] = ()) -> Json:
    variables = dict(step.get("env") or {}) if not isinstance(step.get("env"), str) else None

    def rewrite(script: str, fill: Callable[[str, list[str]], str]) -> str:
        moved: list[re.Match[str]] = []

        def hole(found: re.Match[str]) -> str:
            if is_trusted(found[1], fixed):
                return found[0]
            moved.append(found)
            return _HOLE

        if _HOLE in script:
            raise Fault("\\0", "a script cannot hold a NUL character; remove it")
        holed = EXPRESSION.sub(hole, script)
        if not moved:
            return script
        try:
            if variables is None:
                raise _ReadAsCode(0)
            return fill(holed, [_variable(found[1].strip(), variables) for found in moved])
        except _ReadAsCode as error:
            text = moved[error.args[0]][0]
            fix = "put it in the step's `env`, and have the code read that variable"
            raise Fault(text, f"{text} may hold an event's text, which would run as code here; {fix}") from None

    step = dict(step)
    if isinstance(step.get("run"), str):
        is_posix = re.match(r"(\S*/)?(ba)?sh(\s|$)", str(step.get("shell", shell)))
        step["run"] = rewrite(step["run"], _fill_shell if is_posix else _refuse)
    inputs = step.get("with")
    if str(step.get("uses")).lower().startswith("actions/github-script@") and isinstance(inputs, dict):
        step["with"] = inputs | {"script": rewrite(str(inputs.get("script", "")), _fill_javascript)}
    return step | {"env": variables} if variables else step


class _ReadAsCode(Exception):
    """Its argument counts the holes before the one at fault."""


def _variable(expression: str, variables: Json) -> str:
    value = f"${{{{ {expression} }}}}"
    name = "EXPR_" + "_".join(re.findall(r"[A-Z0-9]+", expression.upper()))[-48:].lstrip("_")
    while variables.setdefault(name, value) != value:
        name += "_"
    return name


def _refuse(script: str, names: list[str]) -> str:
    raise _ReadAsCode(0)


def _fill_javascript(script: str, names: list[str]) -> str:
    """Only an expression that is a whole string has a sure meaning."""
    pieces = script.split(_HOLE)
    for index, name in enumerate(names):
        before, after = pieces[index], pieces[index + 1]
        if before[-1:] not in ("'", '"', "`") or after[:1] != before[-1]:
            raise _ReadAsCode(index)
        pieces[index], pieces[index + 1] = f"{before[:-1]}process.env.{name}", after[1:]
    return "".join(pieces)


@dataclass
class _Heredoc:
    end: str
    strips_tabs: bool
    is_quoted: bool
    piece: int  # where its opening is, in the output


def _fill_shell(script: str, names: list[str]) -> str:
    """A mistake about the quoting gives a wrong value, never a command: the shell does not parse a variable's text."""
    out: list[str] = []
    nesting: list[str] = []  # what is open: ' $' " ` ( ((
    heredocs: list[_Heredoc] = []
    at = filled = command = 0

    def fill(form: str = "${%s}") -> str:
        nonlocal filled
        filled += 1
        return form % names[filled - 1]

    while at < len(script):
        char, inside = script[at], nesting[-1] if nesting else ""
        piece, size = char, 1
        if char == _HOLE:
            line, before = _line_at(script, at), script[command:at].replace("\\\n", " ")
            is_sum = "((" in nesting or _COMPARES_NUMBERS.search(line) or _AWAITS_A_NUMBER.search(before)
            if is_sum or _FEEDS_A_PROGRAM.search(line) or _is_code(before):
                raise _ReadAsCode(filled)
            piece = fill({"'": "'\"${%s}\"'", "$'": "'\"${%s}\"$'", '"': "${%s}"}.get(inside, '"${%s}"'))
        elif char == "\\" and inside != "'" and script[at + 1 : at + 2] != _HOLE:
            piece, size = script[at : at + 2], 2
        elif inside in ("'", "$'"):
            if char == "'":
                nesting.pop()
        elif char in '"`' and inside == char:
            nesting.pop()
        elif opening := _opening(script, at, inside):
            nesting.append(opening if opening == "$'" else opening.lstrip("$"))
            piece, size = opening, len(opening)
        elif inside == '"':
            pass
        elif char == ")" and inside in ("(", "(("):
            piece, size = script[at : at + len(inside)], len(nesting.pop())
            if _HOLE in piece:
                piece, size = char, 1
        elif char == "#" and (at == 0 or script[at - 1] in " \t\n;"):
            size = len(comment := script[at:].partition("\n")[0])
            piece = re.sub(_HOLE, lambda _: fill(), comment)
        elif script.startswith("<<<", at):
            piece, size = "<<<", 3
        elif inside != "((" and (found := _HEREDOC.match(script, at)) and _HOLE not in found[0]:
            end = re.sub(r"""['"\\]""", "", found[2])
            heredocs.append(_Heredoc(end, bool(found[1]), end != found[2], len(out)))
            piece, size = found[0], len(found[0])
        elif char == "\n":
            is_program = heredocs and _RUNS_ITS_INPUT.search(_line_at(script, at))
            for heredoc in heredocs:
                tabs = "\t*" if heredoc.strips_tabs else ""
                closing = re.compile(rf"(?m)^{tabs}{re.escape(heredoc.end)}$\n?|\Z").search(script, at + size)
                assert closing
                body = script[at + size : closing.start()]
                if _HOLE in body and (is_program or not re.fullmatch(r"[\w.-]+", heredoc.end)):
                    raise _ReadAsCode(filled)
                if _HOLE in body and heredoc.is_quoted:  # the same text, in the form that expands variables
                    out[heredoc.piece] = f"<<{'-' * heredoc.strips_tabs}{heredoc.end}"
                    body = outside_expressions(body, lambda text: re.sub(r"[\\$`]", r"\\\g<0>", text))
                piece += re.sub(_HOLE, lambda _: fill(), body) + closing[0]
                size = closing.end() - at
            heredocs, command = [], at + size
        elif char in ";&|":
            command = at + 1
        out.append(piece)
        at += size
    return "".join(out)


def _line_at(script: str, at: int) -> str:
    """With the lines that backslashes join to it."""
    joined = script.replace("\\\n", "  ")
    return joined[joined.rfind("\n", 0, at) + 1 :].partition("\n")[0]


def _opening(script: str, at: int, inside: str) -> str | None:
    openings = ("$((", "$(", "`") if inside == '"' else ("$((", "$(", "`", "((", "(", "$'", "'", '"')
    return next((each for each in openings if script.startswith(each, at)), None)


def _is_code(command: str) -> bool:
    """Whether the word that continues `command` is a program. Arguments that follow one are only data."""
    if not (found := _RUNS_ITS_ARGUMENT.search(command)):
        return False
    has_whole_program = re.match(r"""\s*('[^']*'|"(\\.|[^"\\])*")\s""", command[found.end() :], re.DOTALL)
    return not has_whole_program or bool(found["all"])


def outside_expressions(text: str, change: Callable[[str], str]) -> str:
    pieces = EXPRESSION.split(text)
    return "".join(f"${{{{{piece}}}}}" if index % 2 else change(piece) for index, piece in enumerate(pieces))
