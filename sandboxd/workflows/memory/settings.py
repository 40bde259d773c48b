"""The keys `tools.cache-memory` and `tools.repo-memory`."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, field

from sandboxd.policy.model import Invalid, Location, convert_at
from sandboxd.policy.values import Strict
from sandboxd.workflows.basics import Json, Warn

MAX_MEMORIES = 10  # of each kind
MAX_BYTES, MAX_FILES = 32 << 20, 10_000  # of each memory
MAX_PATCH_BYTES = 1 << 20
MAX_SCHEMA_DEPTH = 32

_Type = Literal["object", "array", "string", "number", "integer", "boolean", "null"]
ID = r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}"
EXTENSION = r"\.[A-Za-z0-9][A-Za-z0-9_.+-]{0,30}"
PREFIX = r"[A-Za-z0-9_][A-Za-z0-9_-]{3,31}"
_BRANCH = r"(?=.{1,200}$)(?!-|refs/|HEAD$|.*\.lock(/|$))[A-Za-z0-9_-]+([/.][A-Za-z0-9_-]+)*"
_REPOSITORY = r"[A-Za-z0-9_-]{1,100}/(?!\.+$)[A-Za-z0-9_.-]{1,100}"
_EXPRESSION = re.compile(r"\$\{\{(.*?)\}\}")
_SAME_IN_EVERY_JOB = re.compile(r"\s*(?!github\.(token|job)\b)(github|inputs|vars|env)(\.[\w-]+)+\s*", re.IGNORECASE)
_RUN = re.compile(r"-?\$\{\{\s*github\.run_(id|attempt)\s*\}\}")
# What a run may read of GitHub. One that may read more must not leave notes for one that may read less.
_GUARDS = "min-integrity lockdown allowed-repos repos trusted-users blocked-users approval-labels".split()


class FileSchema(Strict, frozen=True):
    schema: Json
    file: Annotated[str, Meta(min_length=1, max_length=200)] | None = None  # a pattern. Default: all JSON and JSONL
    format: Literal["json", "jsonl"] | None = None


class Validation(Strict, frozen=True):
    script: Annotated[str, Meta(max_length=100_000)] = ""
    timeout_minutes: Annotated[int, Meta(ge=1, le=5)] = 1
    json_schemas: Annotated[tuple[FileSchema, ...], Meta(max_length=100)] = ()


class Memory(Struct, frozen=True, kw_only=True):
    kind: Literal["cache", "repo"]
    id: str = "default"
    directory: str  # its path in the shared directory, such as cache-memory or repo-memory/default
    description: str | None = None
    key: str = ""  # of a cache: what each run's key starts with. It may hold expressions
    is_saved: bool = True
    extensions: list[str] = []  # none allows all
    globs: list[str] = []  # likewise
    max_file_bytes: int = MAX_BYTES
    max_files: int = MAX_FILES  # that one run changes
    max_patch_bytes: int = MAX_BYTES  # that one run adds
    branch: str = ""
    repository: str | None = None  # if not the workflow's own
    creates_branch: bool = True
    formats_json: bool = False
    validation: Validation = field(default_factory=Validation)

    @property
    def name(self) -> str:
        """Unique in a workflow, and fit for a file or a step's output."""
        return self.directory.replace("/", "-")

    @property
    def advice(self) -> str:
        """For the agent, who would otherwise lose its notes to a limit."""
        if not self.is_saved:
            return "Changes to it are not kept."
        kinds = [f"end in {' or '.join(self.extensions)}"] * bool(self.extensions)
        kinds += [f"match {' or '.join(self.globs)}"] * bool(self.globs)
        sizes = (
            f" A file may have {self.max_file_bytes:,} bytes. A run may change {self.max_files:,} files"
            f" and add {self.max_patch_bytes:,} bytes, or none of its changes is kept."
        )
        kept = f"Only files that {' and '.join(kinds)} are kept." if kinds else "Its files are kept."
        return kept + sizes * (self.kind == "repo")


class _Schema(Struct, frozen=True, forbid_unknown_fields=True):
    type: _Type | list[_Type] = []
    enum: list[str | int | float | bool | None] = []
    required: list[str] = []
    properties: Json = {}
    additionalProperties: bool = True
    items: Any = UNSET
    oneOf: list[Any] = []
    anyOf: list[Any] = []
    description: str = ""


class _Entry(Strict, frozen=True):
    id: str = "default"
    description: Annotated[str, Meta(max_length=2000)] | None = None
    allowed_extensions: Annotated[list[str], Meta(max_length=100)] | None = None
    validation: Validation = field(default_factory=Validation)


class _Cache(_Entry, frozen=True):
    key: Annotated[str, Meta(min_length=1, max_length=300)] | None = None
    retention_days: Annotated[int, Meta(ge=1, le=90)] | None = None
    scope: Literal["workflow", "repo"] = "workflow"
    restore_only: bool = False


class _Repo(_Entry, frozen=True):
    branch_name: str | None = None
    branch_prefix: str = "memory"
    file_glob: str | Annotated[list[str], Meta(max_length=100)] | None = None
    max_file_size: Annotated[int, Meta(ge=1, le=100 << 20)] = 100 << 10
    max_file_count: Annotated[int, Meta(ge=1, le=MAX_FILES)] = 100
    max_patch_size: Annotated[int, Meta(ge=1, le=MAX_PATCH_BYTES)] = 10 << 10
    target_repo: str | None = None
    create_orphan: bool = True
    format_json: bool = False
    wiki: bool = False


TOOLS: dict[str, type[_Entry]] = {"cache-memory": _Cache, "repo-memory": _Repo}


def read(tools: Json, workflow_id: str, warn: Warn, is_strict: bool = True) -> list[Memory]:
    """Raises Invalid, with a location from the top of the frontmatter."""
    github = tools["github"] if isinstance(tools.get("github"), dict) else {}
    guards = {key: github[key] for key in _GUARDS if key in github}
    memories: list[Memory] = []
    for kind, model in TOOLS.items():
        for at, given in _entries(tools, kind):
            entry = convert_at(at, given, model)
            _check_entry(at, entry)
            if isinstance(entry, _Cache):
                memory = _cache(at, entry, workflow_id, guards, warn, is_strict)
            else:
                assert isinstance(entry, _Repo)
                memory = _repo(at, entry, workflow_id)
            if any(each.directory.lower() == memory.directory.lower() for each in memories):
                raise Invalid(at, f"two memories have the id {entry.id}; give each an `id` of its own")
            if memory.branch and any((e.repository, e.branch) == (memory.repository, memory.branch) for e in memories):
                raise Invalid(at, f"two memories are on the branch {memory.branch}; give each its own `branch-name`")
            memories.append(memory)
    return memories


def _entries(tools: Json, kind: str) -> Iterator[tuple[Location, Json]]:
    at, value = ("tools", kind), tools.get(kind, False)
    if isinstance(value, list) and len(value) > MAX_MEMORIES:
        raise Invalid(at, f"a workflow may have {MAX_MEMORIES} of them; use directories inside one")
    listed = [((*at, n), each) for n, each in enumerate(value)] if isinstance(value, list) else [(at, value)]
    for place, each in listed:
        if isinstance(each, dict):
            yield place, {key: setting for key, setting in each.items() if setting is not None}
        elif each is None or each is True:
            yield place, {}
        elif each is not False:
            raise Invalid(place, "expected true, a mapping of settings, or a list of mappings that each have an `id`")


def _expect(at: Location, pattern: str, text: str, what: str) -> None:
    if not re.fullmatch(pattern, text):
        raise Invalid(at, f"{text[:80]!r} is not {what}")


def _check_entry(at: Location, entry: _Entry) -> None:
    _expect((*at, "id"), ID, entry.id, "1 to 64 letters, digits, - or _; choose another")
    for index, each in enumerate(entry.allowed_extensions or ()):
        _expect((*at, "allowed-extensions", index), EXTENSION, each, "an extension; write it with its dot, as .json")
    for index, rule in enumerate(entry.validation.json_schemas):
        _check_schema((*at, "validation", "json-schemas", index, "schema"), rule.schema, MAX_SCHEMA_DEPTH)


def _check_schema(at: Location, given: object, depth: int) -> None:
    """gh-aw's part of JSON Schema, in which nothing is fetched and no pattern is run."""
    if not depth:
        raise Invalid(at, f"a schema nests at most {MAX_SCHEMA_DEPTH} deep")
    schema = convert_at(at, given, _Schema)
    inner: dict[Location, object] = {("properties", name): each for name, each in schema.properties.items()}
    inner |= {(key, n): each for key in ("oneOf", "anyOf") for n, each in enumerate(getattr(schema, key))}
    for place, each in (inner | ({} if schema.items is UNSET else {("items",): schema.items})).items():
        _check_schema((*at, *place), each, depth - 1)


def _cache(at: Location, entry: _Cache, workflow_id: str, guards: Json, warn: Warn, is_strict: bool) -> Memory:
    if entry.retention_days:
        warn((*at, "retention-days"), "it is ignored: GitHub keeps a cache until it has gone unused for 7 days")
    if entry.scope == "repo" and is_strict:
        raise Invalid((*at, "scope"), "every workflow could then write to this one's memory; remove the key")
    stem = _RUN.sub("", entry.key or "").strip()
    if not all(map(_SAME_IN_EVERY_JOB.fullmatch, _EXPRESSION.findall(stem))):
        raise Invalid((*at, "key"), "an expression in a key is one value of github, inputs, vars or env, and no secret")
    if not stem.isprintable() or re.search(r",|\$\{\{", _EXPRESSION.sub("", stem)):
        raise Invalid((*at, "key"), "a key is one line, with no comma and no open expression")
    owner = "" if stem or entry.scope == "repo" else workflow_id
    # A cache is found by its key's beginning. With the digest there, `ci` does not find the cache of `ci-doctor`.
    digest = hashlib.sha256(json.dumps([owner, entry.id, guards], sort_keys=True, default=str).encode()).hexdigest()
    return Memory(
        kind="cache",
        id=entry.id,
        validation=entry.validation,
        directory="cache-memory" if entry.id == "default" else f"cache-memory-{entry.id}",
        description=entry.description,
        key=f"memory-{stem or _plain(owner) or 'repo'}-{digest[:12]}-",
        is_saved=not entry.restore_only,
        extensions=entry.allowed_extensions or [],
    )


def _repo(at: Location, entry: _Repo, workflow_id: str) -> Memory:
    if entry.wiki:
        raise Invalid((*at, "wiki"), "memory is kept on a branch, never in the wiki; remove the key")
    prefix = "4 to 32 letters, digits, - or _, other than `copilot`; choose another"
    _expect((*at, "branch-prefix"), f"(?!(?i:copilot)$){PREFIX}", entry.branch_prefix, prefix)
    leaf = (entry.id == "default" and _plain(workflow_id)) or entry.id
    branch = entry.branch_name or f"{entry.branch_prefix}/{leaf}"
    _expect(
        (*at, "branch-name"), _BRANCH, branch, "a branch's name; write one such as memory/notes, with no expression"
    )
    if repository := re.sub(r"\A\$\{\{\s*github\.repository\s*\}\}\Z", "", entry.target_repo or "") or None:
        _expect((*at, "target-repo"), _REPOSITORY, repository, "a repository; write OWNER/NAME, with no expression")
    globs = [entry.file_glob] if isinstance(entry.file_glob, str) else entry.file_glob or []
    for each in globs:
        _expect(
            (*at, "file-glob"), r"(?!/)[^\n?\[{]{1,200}", each, "a relative pattern; use only * and **, as in *.json"
        )
    return Memory(
        kind="repo",
        id=entry.id,
        validation=entry.validation,
        directory=f"repo-memory/{entry.id}",
        description=entry.description,
        extensions=entry.allowed_extensions or [],
        globs=[each.removeprefix(f"{branch}/") for each in globs],  # as older files have them
        max_file_bytes=min(entry.max_file_size, MAX_BYTES),
        max_files=entry.max_file_count,
        max_patch_bytes=entry.max_patch_size,
        branch=branch,
        repository=repository,
        creates_branch=entry.create_orphan,
        formats_json=entry.format_json,
    )


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[:100]
