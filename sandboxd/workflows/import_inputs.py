"""What an import declares in `import-schema`, what it is given in `with`, and where it uses that."""

import json
import re
from typing import Any, Literal

from msgspec.structs import replace

from sandboxd.errors import Refusal
from sandboxd.policy.model import Invalid, Location, convert_at
from sandboxd.policy.values import Strict
from sandboxd.workflows.basics import Json
from sandboxd.workflows.contexts import field
from sandboxd.workflows.source import MAX_CHARACTERS, Source

# A literal may follow, for an input that is not given.
_USE = re.compile(r"\$\{\{\s*github\.aw\.(?:import-)?inputs\.([\w.-]+)\s*(?:\|\|\s*'([^']*)'\s*)?\}\}")
_CODE = re.compile(r"(?s)(?:\$\{\{|\{\{#(?:else)?if\s).{0,2000}?\}\}")
_OPERAND = re.compile(r"github\.aw\.(?:import-)?inputs\.([\w.-]+)")
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "number": (int, float),
    "integer": (int,),
    "boolean": (bool,),
    "choice": (str, int),
    "array": (list,),
    "object": (dict,),
}


class Input(Strict, frozen=True):
    type: Literal["string", "number", "integer", "boolean", "choice", "array", "object"] | None = None
    description: str = ""
    required: bool = False
    default: Any = None
    options: list[Any] | None = None
    items: Json | None = None
    properties: Json | None = None


def values_for(declared: Json, given: Json, at: Location) -> Json:
    """With defaults. Raises Invalid, below `at`."""
    for name in given:
        if name not in declared:
            raise Invalid((*at, name), f"the import has no such input; it takes {', '.join(declared) or 'none'}")
    return {name: _value(each, given.get(name), (*at, name)) for name, each in declared.items()}


def _value(declaration: object, given: Any, at: Location) -> Any:
    wanted = convert_at(at, declaration or {}, Input)
    if (value := wanted.default if given is None else given) is None:
        if wanted.required:
            raise Invalid(at, "the import needs this input; give it under `with`")
        return None
    if isinstance(value, str) and "${{" in value and wanted.type not in ("array", "object"):
        return value
    if wanted.type and type(value) not in _TYPES[wanted.type]:
        raise Invalid(at, f"expected a value of the type {wanted.type}" + "; quote it" * (wanted.type == "string"))
    if wanted.options and value not in wanted.options:
        raise Invalid(at, f"choose from {', '.join(map(str, wanted.options))}")
    if wanted.type == "array" and wanted.items:
        return [_value(wanted.items, each, (*at, index)) for index, each in enumerate(value)]
    return values_for(wanted.properties, value, at) if wanted.type == "object" and wanted.properties else value


def substitute(source: Source, values: Json) -> None:
    """In values that are already parsed, so that no input can add a key."""
    room = MAX_CHARACTERS

    def value_of(path: str, place: str, otherwise: str | None = None) -> Any:
        nonlocal room
        if (names := path.split("."))[0] not in values and otherwise is None:
            raise Refusal(f"{place}: there is no input {names[0]!r}; declare it in `import-schema`")
        value = field(values, *names)
        if (room := room - len(_as_text(value))) < 0:
            raise Refusal(f"{place}: inputs may add {MAX_CHARACTERS >> 20} MiB to a file; use them less often")
        return otherwise if value in (None, "") and otherwise is not None else value

    def in_text(text: str, place: str) -> str:
        """Alone, an input becomes text. In a longer expression or a condition, it becomes a literal."""

        def in_code(code: re.Match[str]) -> str:
            return _OPERAND.sub(lambda use: _as_literal(value_of(use[1], place)), code[0])

        return _CODE.sub(in_code, _USE.sub(lambda use: _as_text(value_of(use[1], place, use[2])), text))

    def filled(value: Any, at: Location) -> Any:
        if isinstance(value, dict):
            return {key: filled(each, (*at, key)) for key, each in value.items()}
        if isinstance(value, list):  # a list that is given for an item takes its place
            items = [(each, filled(each, (*at, index))) for index, each in enumerate(value)]
            return [x for old, new in items for x in (new if type(old) is str and type(new) is list else [new])]
        if not isinstance(value, str) or "github.aw." not in value:
            return value
        if use := _USE.fullmatch(value):
            return value_of(use[1], source.place(at), use[2])
        return in_text(value, source.place(at))

    source.keys = filled(source.keys, ())
    for index, passage in enumerate(source.body):
        if "github.aw." in passage.text:
            lines = enumerate(passage.text.split("\n"), passage.line)
            text = "\n".join(in_text(line, f"{source.shown}:{number}") for number, line in lines)
            source.body[index] = replace(passage, text=text)


def _as_literal(value: object) -> str:
    if isinstance(value, str) and value.startswith("${{") and value.count("${{") == 1 and value.endswith("}}"):
        return value[3:-2].strip() if re.fullmatch(r"[\w.\s-]+", value[3:-2]) else f"({value[3:-2].strip()})"
    return json.dumps(value) if isinstance(value, int | float) else "'" + _as_text(value).replace("'", "''") + "'"


def _as_text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
