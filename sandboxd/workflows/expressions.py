"""The expressions of GitHub Actions, with its rules for comparing and converting. All here raises ValueError.

`contexts` maps each context's name to plain data. The status functions read `job.status`, and `hashFiles` works only
if `contexts` has a function of that name.
"""

import json
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

MAX_CHARACTERS = 21_000  # Actions' own limits
MAX_DEPTH = 50
MAX_FORMATTED = 10 << 20

Contexts = Mapping[str, Any]

_CONTEXTS = "github env vars job jobs steps runner secrets strategy matrix needs inputs".split()
_STATUS_FUNCTIONS = {"success", "failure", "cancelled", "always"}
_ARITIES = {
    **dict.fromkeys(_STATUS_FUNCTIONS, (0, 0)),
    **dict.fromkeys(("contains", "startswith", "endswith"), (2, 2)),
    **dict.fromkeys(("tojson", "fromjson"), (1, 1)),
    **dict.fromkeys(("format", "hashfiles"), (1, 255)),
    "join": (1, 2),
    "case": (3, 255),
}
_WORDS = {"true": True, "false": False, "null": None, "NaN": math.nan, "Infinity": math.inf}
_LEVELS = (("||",), ("&&",), ("==", "!="), ("<", "<=", ">", ">="))  # the loosest first
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}
_NUMBER = r"0x[0-9a-fA-F]+|0o[0-7]+|[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_NAME = r"[A-Za-z_][\w-]*"
_TOKEN = rf"(?a)'(?:[^']|'')*+'|{_NUMBER}|{_NAME}|[<>=!]=|&&|\|\||\S"
_INSIDE = r"(?:'[^']*+'|[^'}]|\}(?!\}))*+(?=\}\})"  # a string may hold `}}`


class Node(NamedTuple):
    kind: str  # literal, context, index, *, call, or an operator
    value: Any = None
    parts: tuple["Node", ...] = ()


class _Filtered(list[Any]):
    """What `*` gives. An index into it reaches into each item."""


def evaluate(text: str, contexts: Contexts) -> Any:
    """Of one expression, with or without its braces. Other text that holds expressions gives a string."""
    inner = _alone(text)
    return fill(text, contexts) if inner is None else _value(parse(inner), contexts)


def fill(text: str, contexts: Contexts) -> str:
    """What an expression gives is never expanded again."""
    pieces: list[str] = []
    done = 0
    for start, end, inner in find(text):
        pieces += text[done:start], as_text(_value(parse(inner), contexts))
        done = end
    return "".join([*pieces, text[done:]])


def is_true(condition: object, contexts: Contexts) -> bool:
    """As the `if` of a job or a step: with no status function, `success()` must hold too."""
    text = "true" if condition in (None, "") else as_text(condition)
    calls = {node.value for tree in trees(text) for node in walk(tree) if node.kind == "call"}
    return bool(calls & _STATUS_FUNCTIONS or _status(contexts) == "success") and is_truthy(evaluate(text, contexts))


def references(text: str) -> list[str]:
    """The paths in one bare expression, or in each `${{ }}` of a text. A computed index is `*`."""
    return list(dict.fromkeys(path for tree in trees(text) for path in paths(tree)))


def find(text: str, end: int = 0) -> Iterator[tuple[int, int, str]]:
    """Each `${{ }}` from `end` on: its start, its end, and what it holds."""
    while (start := text.find("${{", end)) >= 0:
        if not (inside := re.compile(_INSIDE).match(text, start + 3)):
            raise ValueError("`${{` is never closed by `}}`")
        end = inside.end() + 2
        yield start, end, inside[0].strip()


def _alone(text: str) -> str | None:
    found = list(find(text := text.strip()))
    return text if not found else found[0][2] if found[0][:2] == (0, len(text)) else None


def trees(text: str) -> list[Node]:
    return [parse(inner) for inner in [inner for _, _, inner in find(text)] or [text]]


def walk(node: Node) -> Iterator[Node]:
    yield node
    for part in node.parts:
        yield from walk(part)


def paths(node: Node) -> Iterator[str]:
    keys, others = [], []
    while node.kind in ("index", "*"):
        node, *index = node.parts
        keys.append(as_text(index[0].value) if index and index[0].kind == "literal" else "*")
        others += index
    if node.kind == "context":
        yield ".".join([node.value, *reversed(keys)])
    for part in (*node.parts, *others):
        yield from paths(part)


def parse(text: str) -> Node:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"an expression may have at most {MAX_CHARACTERS:,} characters")
    parser = _Parser(text)
    tree = parser.binary(0, 0)
    parser.expect("")
    return tree


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = ["", *reversed(re.findall(_TOKEN, text))]

    def _take(self, *wanted: str) -> str | None:
        return self._tokens.pop() if self._tokens[-1] in wanted else None

    def _unexpected(self) -> ValueError:
        hint = {'"': "; a string takes single quotes", "=": "; compare with ==", "'": "; a string is never closed"}
        token = self._tokens[-1]
        return ValueError(f"unexpected `{token[:40]}`{hint.get(token, '')}" if token else "it ends too soon")

    def expect(self, token: str) -> None:
        if self._take(token) is None:
            raise self._unexpected()

    def binary(self, level: int, depth: int) -> Node:
        if level == len(_LEVELS):
            return self._unary(depth)
        node = self.binary(level + 1, depth)
        while sign := self._take(*_LEVELS[level]):
            is_flat = sign in ("||", "&&") and node.kind == sign
            depth += not is_flat
            node = Node(sign, parts=(*(node.parts if is_flat else (node,)), self.binary(level + 1, depth)))
        return node

    def _unary(self, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise ValueError(f"an expression may nest at most {MAX_DEPTH} deep")
        if self._take("!"):
            return Node("!", parts=(self._unary(depth + 1),))
        node = self._primary(depth)
        while sign := self._take(".", "["):
            if (depth := depth + 1) > MAX_DEPTH:
                raise ValueError(f"an expression may nest at most {MAX_DEPTH} deep")
            if self._take("*"):
                node = Node("*", parts=(node,))
            elif sign == "[":
                node = Node("index", parts=(node, self.binary(0, depth)))
            elif re.fullmatch(_NAME, self._tokens[-1], re.ASCII):
                node = Node("index", parts=(node, Node("literal", self._tokens.pop())))
            else:
                raise self._unexpected()
            if sign == "[":
                self.expect("]")
        return node

    def _primary(self, depth: int) -> Node:
        if self._take("("):
            node = self.binary(0, depth + 1)
            self.expect(")")
            return node
        if not re.fullmatch(f"(?as)'.*'|{_NUMBER}|{_NAME}", self._tokens[-1]):
            raise self._unexpected()
        if (token := self._tokens.pop()).startswith("'"):
            return Node("literal", token[1:-1].replace("''", "'"))
        if token in _WORDS or re.fullmatch(_NUMBER, token):
            return Node("literal", _WORDS.get(token, _number(token)))
        if self._take("("):
            return self._call(token, depth + 1)
        if token.lower() not in _CONTEXTS:
            raise ValueError(f"`{token[:40]}` is no context of Actions; a string takes single quotes")
        return Node("context", token.lower())

    def _call(self, name: str, depth: int) -> Node:
        if not (arity := _ARITIES.get(name.lower())):
            raise ValueError(f"`{name[:40]}` is no function of Actions")
        arguments: list[Node] = []
        while not self._take(")"):
            if arguments:
                self.expect(",")
            arguments.append(self.binary(0, depth))
        if not arity[0] <= len(arguments) <= arity[1] or (name.lower() == "case" and not len(arguments) % 2):
            raise ValueError(f"`{name}` cannot take {len(arguments)} arguments")
        return Node("call", name.lower(), tuple(arguments))


def _value(node: Node, contexts: Contexts) -> Any:
    if node.kind in ("literal", "context"):
        return node.value if node.kind == "literal" else contexts.get(node.value)
    if node.kind in ("||", "&&"):
        for part in node.parts:
            if is_truthy(value := _value(part, contexts)) == (node.kind == "||"):
                break
        return value
    if node[:2] == ("call", "case"):
        pairs = zip(node.parts[::2], node.parts[1::2], strict=False)
        return _value(next((then for when, then in pairs if _value(when, contexts) is True), node.parts[-1]), contexts)
    values = [_value(part, contexts) for part in node.parts]
    match node.kind:
        case "!":
            return not is_truthy(values[0])
        case "*":
            holders = values[0] if isinstance(values[0], _Filtered) else values
            return _Filtered(child for holder in holders for child in _children(holder))
        case "index" if isinstance(values[0], _Filtered):
            return _Filtered(child for holder in values[0] for child in _child(holder, values[1]))
        case "index":
            return next(iter(_child(*values)), None)
        case "call":
            return _call(node.value, values, contexts)
        case "!=":
            return not _compare(operator.eq, *values)
    return _compare(_ORDERS[node.kind], *values)


def _children(holder: Any) -> list[Any]:
    return list(holder.values()) if isinstance(holder, Mapping) else holder if isinstance(holder, list) else []


def _child(holder: Any, key: Any) -> list[Any]:
    """One, or none."""
    if isinstance(holder, Mapping):
        name = as_text(key)
        return [holder[name]] if name in holder else [v for k, v in holder.items() if k.lower() == name.lower()][:1]
    return [holder[int(index)]] if isinstance(holder, list) and 0 <= (index := _number(key)) < len(holder) else []


def _compare(holds: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
    if isinstance(left, str) and isinstance(right, str):
        return holds(left.upper(), right.upper())
    return (holds is operator.eq and left is right and not _is_simple(left)) or holds(_number(left), _number(right))


def _status(contexts: Contexts) -> str:
    return str((contexts.get("job") or {}).get("status", "success"))


def _call(name: str, values: list[Any], contexts: Contexts) -> Any:
    match name, values:
        case _, []:
            return name in ("always", _status(contexts))
        case "contains", [list(items), wanted]:
            return any(_compare(operator.eq, item, wanted) for item in items)
        case "contains" | "startswith" | "endswith", _:
            whole, part = (as_text(value).upper() for value in values)
            is_there = part in whole if name == "contains" else getattr(whole, name)(part)
            return is_there and all(map(_is_simple, values))
        case "join", [items, *between]:
            return as_text(between[0] if between else ",").join(map(as_text, _items(items)))
        case "format", [pattern, *arguments]:
            return _format(as_text(pattern), [as_text(each) for each in arguments])
        case "tojson", [value]:
            return json.dumps(value, indent=2, ensure_ascii=False, default=dict)
        case "fromjson", [value]:
            try:
                return json.loads(as_text(value))
            except (ValueError, RecursionError):
                raise ValueError("fromJSON was given something that is not JSON") from None
    if not (hash_files := contexts.get("hashFiles")):
        raise ValueError("hashFiles works only in a step")
    return hash_files([as_text(each) for each in values])


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if _is_simple(value) else []


def _format(pattern: str, arguments: list[str]) -> str:
    def replace(found: re.Match[str]) -> str:
        if found[0] in ("{{", "}}"):
            return found[0][0]
        if not found[1] or int(found[1]) >= len(arguments):
            raise ValueError(f"format has no argument for `{found[0]}`; write a brace twice to keep it")
        return arguments[int(found[1])]

    if pattern.count("{") * max(map(len, arguments), default=0) > MAX_FORMATTED:
        raise ValueError(f"format may give at most {MAX_FORMATTED >> 20} MiB")
    return re.sub(r"\{\{|\}\}|\{([0-9]{1,3})\}|[{}]", replace, pattern)


def _is_simple(value: Any) -> bool:
    return not isinstance(value, Mapping | list)


def _number(value: Any) -> float:
    if not isinstance(value, str):
        return value or 0 if _is_simple(value) else math.nan
    if not re.fullmatch(_NUMBER, text := value.strip() or "0"):
        return math.nan
    number = float(int(text[:200], 0) if text.startswith(("0x", "0o")) else text)
    return int(number) if number.is_integer() and abs(number) < 1e15 else number


def is_truthy(value: Any) -> bool:
    return not _is_simple(value) or (bool(value) and value == value)  # NaN differs from itself


def as_text(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "", True: "true", False: "false"}[value]
    if isinstance(value, float):
        return f"{value:.15G}".replace("NAN", "NaN").replace("INF", "Infinity")
    return str(value) if _is_simple(value) else "Array" if isinstance(value, list) else "Object"
