"""The files that a workflow imports, and the prompt that their bodies make together."""

import posixpath
import re
from pathlib import Path
from typing import Any

from sandboxd.errors import Refusal
from sandboxd.policy.model import Invalid, Location
from sandboxd.workflows import import_inputs, remote
from sandboxd.workflows.basics import Json, Passage
from sandboxd.workflows.source import MAX_CHARACTERS, Source, load, load_yaml

MAX_IMPORTS, MAX_DEPTH = 100, 10
_TRUSTED = (".github", ".agents")  # all that the first stage checks out, beside the workflow's own directory
_SET_UP = "copilot-setup-steps"
_INCLUDE = re.compile(r"(?m)^@(?:include|import)(\??) +(\S+\.md(?:[@#].*)?)$")


class Imports:
    def __init__(self, main: Source, root: Path, may_fetch: bool) -> None:
        self.sources: list[Source] = []  # each after those that it imports
        self.direct: list[Source] = []  # each before them, which is the order of precedence
        self._root, self._may_fetch = root, may_fetch
        self._places = [root / each for each in (*_TRUSTED, posixpath.dirname(main.path))]
        self._given: dict[str, Json] = {}
        self._sections: set[tuple[str, str]] = set()
        declared = own if isinstance(own := main.keys.get("import-schema"), dict) else {}  # it may be an import too
        import_inputs.substitute(main, {key: e.get("default") for key, e in declared.items() if type(e) is dict})
        self.prompt = [each for each in self._expand(main, None, [main.path]) if each.text.strip()]
        if sum(len(each.text) for each in self.prompt) > MAX_CHARACTERS:
            raise main.refusal(("imports",), f"the prompt may have {MAX_CHARACTERS >> 20} MiB; import less")

    def _expand(self, source: Source, origin: remote.Remote | None, chain: list[str]) -> list[Passage]:
        passages = []
        for at, name, given in _entries(source):
            passages += self._import(source, origin, chain, at, name, given)
        for passage in source.body:
            line, start = passage.line, 0
            for found in _INCLUDE.finditer(passage.text):  # the format's first spelling
                if passage.text.count("\n```", 0, found.start()) % 2:
                    continue
                passages.append(Passage(passage.file, line, passage.text[start : found.start()]))
                line, start = line + passage.text.count("\n", start, found.start()), found.end()
                source.lines[at := ("@include", line)] = line
                passages += self._import(source, origin, chain, at, found[2] + found[1], {})
            passages.append(Passage(passage.file, line, passage.text[start:]))
        return passages

    def _import(
        self, importer: Source, origin: remote.Remote | None, chain: list[str], at: Location, name: str, given: Json
    ) -> list[Passage]:
        path, _, section = name.removesuffix("?").partition("#")
        try:
            file, origin = self._find(importer, origin, path.removesuffix("?"))
        except Refusal as error:
            if isinstance(error, remote.Absent) and "?" in (name[-1:], path[-1:]):
                return []
            raise importer.refusal(at, f"{name[:200]}: {error}") from None
        if (path := str(file.relative_to(self._root))) in chain:
            raise importer.refusal(at, f"these import each other: {' > '.join([*chain, path])}; remove one import")
        is_new = path not in self._given
        if self._given.setdefault(path, given) != given:
            raise importer.refusal(at, f"{path} is imported twice, with different inputs; import it once")
        if not self._sections.isdisjoint({(path, section), (path, "")}):
            return []
        self._sections.add((path, section))
        if len(self._sections) > MAX_IMPORTS or len(chain) > MAX_DEPTH:
            raise importer.refusal(at, f"a workflow may have {MAX_IMPORTS} imports, {MAX_DEPTH} deep; join some")
        source = (_from_actions if file.suffix in (".yml", ".yaml") else load)(file, self._root)
        declared = source.keys.pop("import-schema", None) or source.keys.pop("inputs", None)
        if not isinstance(declared, dict | None):
            raise source.refusal(("import-schema",), "expected the name of each input, with its type below it")
        key = "inputs" if (*at, "inputs") in importer.lines else "with"
        try:
            values = given if declared is None else import_inputs.values_for(declared, given, (*at, key))
        except Invalid as error:
            raise importer.refusal(error.location, error.problem) from None
        if section and source.body:
            if not (found := _section(source.body[0], section)):
                raise importer.refusal(at, f"{path} has no heading {section[:80]!r}; name one that it has")
            source.body = [found]
        import_inputs.substitute(source, values)
        if "/.github/agents/" in f"/{origin.path if origin else path}":  # its keys are another format's
            source.keys = {}
        self.direct += [source] * is_new
        passages = self._expand(source, origin, [*chain, path])
        self.sources += [source] * is_new
        return passages

    def _find(self, importer: Source, origin: remote.Remote | None, name: str) -> tuple[Path, remote.Remote | None]:
        if not name.isprintable() or "${{" in name or len(name.encode()) > 255:
            raise Refusal("expected a path of up to 255 bytes, with no expression")
        if re.fullmatch(r"[\w-]+/[\w.-]+(?<!\.md)@[\w./+-]+", name):
            raise Refusal("a whole repository is not imported; name each file, as OWNER/NAME/PATH@REF")
        is_rooted = name.startswith(("/", *(f"{each}/" for each in _TRUSTED)))
        if wanted := remote.Remote.parse(name):
            origin = wanted
        elif origin:  # a remote file's own imports are in its repository, at its commit
            origin = origin._replace(path=posixpath.join("" if is_rooted else posixpath.dirname(origin.path), name))
        if origin:
            if (path := posixpath.normpath(origin.path.lstrip("/"))).startswith("../"):
                raise Refusal("it is outside its repository; correct the path")
            origin = remote.keep(origin._replace(path=path), self._root, self._may_fetch)
            candidates = [origin.file(self._root)]
        elif is_rooted:
            candidates = [self._root / name.lstrip("/")]
        else:  # a nested import is often written from the workflow's own directory
            candidates = [(self._root / importer.path).parent / name, self._places[-1] / name]
        try:
            file = next((each for each in candidates if each.is_file()), candidates[0]).resolve()
            if not any(file.is_relative_to(each) for each in self._places):
                raise Refusal("an import must be in .github, .agents or the workflow's own directory; move it there")
            if not file.is_file():
                hint = "; for another repository's, write OWNER/NAME/PATH@REF" * (name.count("/") > 1)
                raise remote.Absent(
                    f"there is no such file; correct the path, or end it with ? if it may be absent{hint}"
                )
        except (OSError, RuntimeError):
            raise Refusal("it cannot be opened; check its links and permissions") from None
        return file, origin


def _from_actions(file: Path, root: Path) -> Source:
    """A workflow of Actions gives its jobs, and Copilot's set-up gives its steps."""
    source = load_yaml(file, root)
    if file.name.endswith(".lock.yml") or not isinstance(jobs := source.keys.get("jobs"), dict):
        raise source.refusal((), "YAML can be imported only from a workflow that has `jobs`; import a .md file")
    source.keys = {"jobs": jobs}
    if file.stem == _SET_UP and isinstance(jobs.get(_SET_UP), dict):
        source.keys = {"steps": jobs[_SET_UP].get("steps")}
        source.move(("jobs", _SET_UP, "steps"), ("steps",))
    return source


def _entries(source: Source) -> list[tuple[Location, str, Json]]:
    listed: Any = source.keys.get("imports") or []
    top: Location = ("imports",)
    if isinstance(listed, dict) and listed.keys() == {"aw"}:
        listed, top = listed["aw"], ("imports", "aw")
    entries = []
    for index, entry in enumerate(listed if isinstance(listed, list) else [listed]):
        keys = entry if isinstance(entry, dict) else {"uses": entry}
        names = [keys[key] for key in ("uses", "path") if key in keys]
        given = [keys[key] or {} for key in ("with", "inputs") if key in keys]
        if [*map(type, names + given)] not in ([str], [str, dict]) or len(names + given) < len(keys):
            raise source.refusal((*top, index), "expected a path, or `uses: PATH` with its inputs under `with`")
        entries.append(((*top, index), names[0], given[0] if given else {}))
    return entries


def _section(body: Passage, title: str) -> Passage | None:
    """From that heading to the next of its level or above."""
    lines, start, level, is_code = body.text.split("\n"), None, 0, False
    for number, line in enumerate([*lines, ""]):
        is_code ^= line.lstrip().startswith(("```", "~~~"))
        heading = None if is_code else re.fullmatch("(#{1,6}) +(.*)", line)
        if start is not None and (number == len(lines) or (heading and len(heading[1]) <= level)):
            return Passage(body.file, body.line + start, "\n".join(lines[start:number]))
        if start is None and heading and heading[2] == title:
            start, level = number, len(heading[1])
    return None
