"""Reads the dependencies out of manifests and lock files. Nothing in them is run, and no other file is opened."""

import configparser
import json
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree

Pairs = Iterator[tuple[str, str]]  # a name, and a version or a range

# The parsers of these two formats take quadratic time on hostile text, and tomllib as much memory.
_MAX_SETUP_CFG_LENGTH = 100_000
_LONG_TOML_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){30}""")


class Dependency(NamedTuple):
    ecosystem: str  # as GitHub calls it
    name: str
    spec: str


def _yaml(text: str) -> list[Any]:
    from sandboxd.policy.file import yaml_parser

    return [each for each in yaml_parser("base").load_all(text) if each]  # `base` leaves 1.10 as text


def _toml(text: str) -> dict[str, Any]:
    if _LONG_TOML_KEY.search(text):
        raise ValueError
    return tomllib.loads(text)


def _tables(document: Any, *names: str) -> Iterator[tuple[str, Any]]:
    for name in names:
        yield from (document.get(name) or {}).items()


def _series(spec: str) -> str:
    """For npm and Actions, 4 and 4.1 stand for the newest that begins so."""
    return f"{spec}.*" if re.fullmatch(r"[=v ]*[0-9]+(\.[0-9]+)?", spec) else spec


def _npm(name: str, spec: str) -> Pairs:
    if spec.startswith("patch:"):  # Yarn installs what it names, and then patches that
        name, spec = _npm_id(unquote(spec.removeprefix("patch:").partition("#")[0]))
    if alias := re.fullmatch("npm:(@?[^@0-9^~<>=*][^@]*|[^@]+(?=@))@?(.*)", spec):
        name, spec = alias.groups()
    if tarball := re.search(r"/((?:@[^/]+/)?([^/]+))/-/\2-([^/]+)\.tgz", spec[:1000]):
        name, spec = tarball[1], tarball[3]  # this is what gets installed, whatever it is called
    if not spec.startswith(("file:", "link:", "workspace:", "portal:", "patch:", ".", "/")):
        yield from ((name, _series(each.strip())) for each in spec.removeprefix("npm:").split("||"))


def _npm_id(text: str) -> tuple[str, str]:
    name, _, spec = text[1:].partition("@")
    return text[0] + name, spec


def _package_json(text: str) -> Pairs:
    document = json.loads(text)
    kinds = ("dependencies", "devDependencies", "optionalDependencies", "peerDependencies", "resolutions", "overrides")
    waiting = [*_tables(document, *kinds), *_tables(document.get("pnpm", {}), "overrides")]
    for key, spec in waiting:
        # An override's key may be a path, `a/b` or `a>b`, with ranges in it: `a@>=1 <2`.
        last = re.split("(?<=[^ |@])>", key[:1000])[-1]
        name = re.findall(r"((?:@[^/]+/)?[^/@]+)(?:@[a-z]+:.*|@[^/]*)?", last)[-1]
        if isinstance(spec, dict):
            waiting += [(key if inner == "." else inner, value) for inner, value in spec.items()]
        else:
            yield from _npm(name, spec)


def _package_lock(text: str) -> Pairs:
    document = json.loads(text)
    entries = [(path.rpartition("node_modules/"), entry) for path, entry in _tables(document, "packages")]
    waiting = [(name, entry) for (_, is_installed, name), entry in entries if is_installed and not entry.get("link")]
    oldest = list(_tables(document, "dependencies"))  # lockfileVersion 1 is a tree
    for _, entry in oldest:
        oldest += _tables(entry, "dependencies")
    for name, entry in waiting + oldest:
        yield from _npm(entry.get("name", name), entry.get("version", ""))
        if "/-/" in (entry.get("resolved") or ""):  # npm 5 and 6 write `false` for a bundled one
            yield from _npm(name, entry["resolved"])


def _yarn_lock(text: str) -> Pairs:
    if re.search("^__metadata:", text, re.MULTILINE):
        for key, entry in _yaml(text)[0].items():
            if key != "__metadata":
                yield from _npm(*_npm_id(entry["resolution"]))
        return
    name = ""
    for line in text.splitlines():
        if line[:1] not in ("", " ", "#"):
            if not line.rstrip().endswith(":"):
                raise ValueError
            name = next(_npm(*_npm_id(line.split(",")[0].strip('": '))), [""])[0]
        elif name and (field := re.fullmatch(r'  "?(version|resolved)"?:? +"?([^" ]+)"? *', line)):
            yield from _npm(name, field[2]) if field[1] == "version" or "/-/" in field[2] else ()


def _pnpm_lock(text: str) -> Pairs:
    for document in _yaml(text):
        for key, _ in _tables(document, "packages"):
            early = re.fullmatch(r"/((?:@[^/]+/)?[^/@]+)/([0-9][^_/]*).*", key)  # before version 6
            yield from _npm(*(early.groups() if early else _npm_id(key.lstrip("/").partition("(")[0])))


def _requirement_lines(lines: Iterable[str]) -> Pairs:
    for line in lines:
        line = re.split(r"(?:^|\s)(?:#|--?[a-zA-Z])|;", line, maxsplit=1)[0].strip()
        if not line or re.match(r"[./$]|file:|[\w+]+://|[\w.-]+/|\S+\.(whl|zip|tar\.gz)\Z", line):
            continue  # an option, a path or a URL: it names no package
        if not (found := re.fullmatch(r"([\w.-]++)\s*+(?:\[[^]]*\])?\s*+([(<>=!~@].*)?", line)):
            raise ValueError
        yield found[1], (found[2] or "").strip("() ")


def _requirements(text: str) -> Pairs:
    lines = ("" if line.lstrip().startswith("#") else line for line in text.splitlines())  # as pip parts them
    return _requirement_lines("\n".join(lines).replace("\\\n", "").splitlines())


def _python_table(entries: Iterable[tuple[str, Any]]) -> Pairs:
    for name, given in entries:
        for each in given if isinstance(given, list) else [given]:
            if name != "python" and (isinstance(each, str) or "path" not in each):
                yield name, each if isinstance(each, str) else each.get("version", "")


def _pyproject(text: str) -> Pairs:
    document = _toml(text)
    project, tools = document.get("project", {}), document.get("tool", {})
    poetry, uv = tools.get("poetry", {}), tools.get("uv", {})
    lists = [project.get("dependencies", []), document.get("build-system", {}).get("requires", [])]
    lists += [uv.get(f"{kind}-dependencies", []) for kind in ("dev", "override", "constraint")]
    lists += dict(_tables(project, "optional-dependencies")).values()
    lists += dict(_tables(document, "dependency-groups")).values()
    lists += dict(_tables(tools.get("pdm", {}), "dev-dependencies")).values()
    yield from _requirement_lines(line for each in lists for line in each if isinstance(line, str))
    for group in (poetry, *poetry.get("group", {}).values()):
        yield from _python_table(_tables(group, "dependencies", "dev-dependencies"))


def _setup_cfg(text: str) -> Pairs:
    if len(text) > _MAX_SETUP_CFG_LENGTH:
        raise ValueError
    (parser := configparser.ConfigParser(interpolation=None)).read_string(re.sub(r"(?<=\S)[^\S\n]+", " ", text))
    lists = [parser.get("options", key, fallback="") for key in ("install_requires", "setup_requires")]
    lists += parser["options.extras_require"].values() if "options.extras_require" in parser else ()
    return _requirement_lines("\n".join(lists).splitlines())


def _pipfile(text: str) -> Pairs:
    document = _toml(text)  # any other table is a category of packages
    return _python_table(_tables(document, *document.keys() - {"source", "requires", "scripts", "pipenv", "pipfile"}))


def _pipfile_lock(text: str) -> Pairs:
    document = json.loads(text)
    return _python_table(_tables(document, *document.keys() - {"_meta"}))


def _toml_lock(text: str) -> Pairs:
    document = _toml(text)
    for package in (*document.get("package", ()), *document.get("packages", ())):
        source = package.get("source")
        if not (isinstance(source, dict) and source.keys() & {"editable", "virtual", "directory"}):
            yield package["name"], package.get("version", "")


def _cargo_toml(text: str) -> Pairs:
    document = _toml(text)
    for part in (document, document.get("workspace", {}), *document.get("target", {}).values()):
        kinds = (f"{kind}dependencies" for kind in ("", "dev-", "dev_", "build-", "build_"))
        for name, given in _tables(part, *kinds):
            entry = {"version": given} if isinstance(given, str) else given
            if not entry.keys() & {"path", "workspace"}:
                spec = entry.get("version", "")
                yield entry.get("package", name), f"^{spec}" if spec[:1].isdigit() and "*" not in spec else spec


def _go_mod(text: str) -> Pairs:
    block = ""
    for line in text.splitlines():
        words = re.findall(r'[()]|[^\s()"]+', line.partition("//")[0])
        if words[-1:] in (["("], [")"]):
            block = words[0] if words[-1] == "(" else ""
        elif words:
            verb, *rest = [block, *words] if block else words
            rest = rest[rest.index("=>") + 1 :] if verb == "replace" else rest
            if verb == "require" or (verb == "replace" and len(rest) > 1):
                name, version = rest
                yield name, version.removesuffix("+incompatible")


def _gemfile(text: str) -> Pairs:
    call = r"""\b(?:gem|add_(?:\w{1,12}_)?dependency)[ (]{1,9}["']([\w.-]+)["']((?:, *["'][^"'\n]{1,50}["']){0,5})"""
    for name, specs in re.findall(call, re.sub(r"(?m)^[ \t]*#.*", "", text)):
        yield name, re.sub("[\"']", "", specs).strip(", ")


def _gemfile_lock(text: str) -> Pairs:
    yield from re.findall(r"(?m)^ {4}([\w.-]+) \(([^)\n-]+)", text)  # a platform follows the dash


def _xml(text: str) -> ElementTree.Element:
    if "<!ENTITY" in text:
        raise ValueError
    root = ElementTree.fromstring(text)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def _expand(text: str, values: dict[str, str]) -> str:
    for _ in range(3):  # a property may name another
        text = re.sub(r"\$[{(]([\w.-]+)[})]", lambda found: values.get(found[1], found[0])[:300], text.strip()[:300])
    return text


def _pom(text: str) -> Pairs:
    root = _xml(text)
    values = {each.tag: each.text or "" for each in root.iterfind(".//properties/*")}
    for each in root.iter():
        if each.tag in ("dependency", "plugin", "parent", "extension"):
            parts = (_expand(each.findtext(tag, ""), values) for tag in ("groupId", "artifactId", "version"))
            group, artifact, version = parts
            if artifact and "$" not in group + artifact:
                yield f"{group or 'org.apache.maven.plugins'}:{artifact}", version


def _gradle(text: str) -> Pairs:
    """A build script is a program, so only the coordinates that it spells out are found."""
    text = re.sub(r"""["'], *(?:name|version) *[:=] *["']""", ":", text)
    yield from re.findall(r"""(?m)(?:^|["'])([a-zA-Z][\w.-]*+:[a-zA-Z][\w.-]*+)(?::([^"':=@\n]++)|["'])""", text)


def _gradle_catalog(text: str) -> Pairs:
    document = _toml(text)
    for _, entry in _tables(document, "libraries"):
        if isinstance(entry, str):
            yield from _gradle(f'"{entry}"')
            continue
        version = entry.get("version", "")
        if isinstance(version, dict) and "ref" in version:
            version = document["versions"][version["ref"]]
        if isinstance(version, dict):
            version = version.get("strictly") or version.get("require") or version.get("prefer", "")
        yield entry.get("module") or f"{entry['group']}:{entry['name']}", version


def _msbuild(text: str) -> Pairs:
    root = _xml(text)
    values = {each.tag: each.text or "" for each in root.iterfind(".//PropertyGroup/*")}
    for each in root.iter():
        if each.tag.lower() in ("packagereference", "packageversion", "globalpackagereference", "package"):
            given = {key.lower(): value for key, value in (*each.items(), *((c.tag, c.text or "") for c in each))}
            version = _expand(given.get("versionoverride") or given.get("version", ""), values)
            lowest = re.match(r"\[ *([^], ]+)", version)  # NuGet takes the lowest that a range allows
            for name in _expand(given.get("include") or given.get("update") or given.get("id", ""), values).split(";"):
                if name and not re.search(r"[$@%]\(", name):
                    yield name.strip(), lowest[1] if lowest else version


def _nuget_lock(text: str) -> Pairs:
    for _, packages in _tables(json.loads(text), "dependencies"):
        yield from ((name, entry["resolved"]) for name, entry in packages.items() if "resolved" in entry)


def _composer_json(text: str) -> Pairs:
    for name, spec in _tables(json.loads(text), "require", "require-dev"):
        if "/" in name:  # the others are PHP and its extensions
            yield name, spec.replace("~", "~>")


def _composer_lock(text: str) -> Pairs:
    document = json.loads(text)
    for package in (*document.get("packages", ()), *(document.get("packages-dev") or ())):
        yield package["name"], package["version"]


def _workflow(text: str) -> Pairs:
    waiting, seen = _yaml(text), set()
    for node in waiting:
        if isinstance(node, dict | list) and id(node) not in seen:  # aliases can repeat a node without end
            seen.add(id(node))
            waiting += node.values() if isinstance(node, dict) else node
            uses = node.get("uses") if isinstance(node, dict) else None
            if isinstance(uses, str) and (used := re.fullmatch(r"(\w[\w-]*/[\w.-]+)(/[^@]*)?@(.+)", uses.strip())):
                version = _series(used[3]) if re.fullmatch(r"v?[0-9]{1,6}(\.[0-9]+)*", used[3]) else f"@{used[3]}"
                yield from ((name, version) for name in {used[1], used[1] + (used[2] or "")})


# By the end of a path, in any case.
_READERS: list[tuple[str, str, Callable[[str], Pairs]]] = [
    (r"package\.json", "npm", _package_json),
    (r"package-lock\.json|npm-shrinkwrap\.json", "npm", _package_lock),
    (r"yarn\.lock", "npm", _yarn_lock),
    (r"pnpm-lock\.yaml", "npm", _pnpm_lock),
    (r"([\w.-]*[_.-])?(requirements|constraints)([_.-][\w.-]*|/[^/]+)?\.(txt|in)", "pip", _requirements),
    (r"pyproject\.toml", "pip", _pyproject),
    (r"setup\.cfg", "pip", _setup_cfg),
    (r"Pipfile", "pip", _pipfile),
    (r"Pipfile\.lock", "pip", _pipfile_lock),
    (r"(uv|poetry|pdm)\.lock|pylock(\.[^/]+)?\.toml", "pip", _toml_lock),
    (r"go\.mod", "go", _go_mod),
    (r"Cargo\.toml", "rust", _cargo_toml),
    (r"Cargo\.lock", "rust", _toml_lock),
    (r"Gemfile|gems\.rb|[^/]+\.gemspec", "rubygems", _gemfile),
    (r"Gemfile\.lock|gems\.locked", "rubygems", _gemfile_lock),
    (r"pom\.xml", "maven", _pom),
    (r"[^/]+\.gradle(\.kts)?|gradle\.lockfile", "maven", _gradle),
    (r"[^/]+\.versions\.toml", "maven", _gradle_catalog),
    (r"[^/]+\.(cs|fs|vb)proj|Directory\.\w+\.(props|targets)|packages\.config", "nuget", _msbuild),
    (r"packages\.lock\.json", "nuget", _nuget_lock),
    (r"composer\.json", "composer", _composer_json),
    (r"composer\.lock", "composer", _composer_lock),
    (r"(\.github/workflows/[^/]+|action)\.ya?ml", "actions", _workflow),
]


def _reader(path: str) -> tuple[str, Callable[[str], Pairs]] | None:
    return next(((kind, read) for end, kind, read in _READERS if re.search(rf"(?i)(^|/)({end})\Z", path[-300:])), None)


def is_manifest(path: str) -> bool:
    return _reader(path) is not None


def dependencies_in(path: str, content: bytes | None) -> set[Dependency] | None:
    """None if it cannot be parsed."""
    if not content or not (reader := _reader(path)):
        return set()
    try:
        text = content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig", "replace")
        pairs = list(reader[1](text.replace("\r\n", "\n")))
        # A comma or an @ would change the question that GitHub is asked.
        if all(re.fullmatch(r"@?[\w./:+~-]{1,250}", name, re.ASCII) and len(spec) <= 1000 for name, spec in pairs):
            return {
                Dependency(reader[0], name, each.strip()) for name, spec in pairs for each in re.split(r"\|+", spec)
            }
    except Exception:  # each parser has errors of its own, and any value may be of the wrong type
        pass
    return None
