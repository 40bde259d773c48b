"""`sandboxd compile`: each workflow's lock, written, checked or explained."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from sandboxd.cli.output import say, write_lines
from sandboxd.errors import EXIT_FAILED, Refusal
from sandboxd.errors import explain as explain_error
from sandboxd.files import write_whole
from sandboxd.workflows import advice, lock, reading
from sandboxd.workflows.basics import Json
from sandboxd.workflows.inert import Fault
from sandboxd.workflows.lock_text import render
from sandboxd.workflows.model import Workflow
from sandboxd.workflows.pins import is_pinned

MAX_LOCK_BYTES = 500_000  # Actions runs no larger file
_MARK = "Made by `sandboxd compile`"
_SUFFIX = ".lock.yml"


def compile_files(files: tuple[str, ...], check: bool, explain: bool) -> int:
    """One file's mistake does not hold up the others."""
    status, directories = 0, [Path(name) for name in files if os.path.isdir(name)] if files else [_default_directory()]
    paths = [Path(name) for name in files if not os.path.isdir(name)]
    paths += [path for directory in directories for path in sorted(directory.glob("*.md"))]
    for path in dict.fromkeys(paths):
        try:
            status = max(status, _compile(path, check, explain))
        except (Refusal, OSError) as error:
            say(explain_error(error))
            status = EXIT_FAILED
    for target in (each for directory in directories for each in sorted(directory.glob(f"*{_SUFFIX}"))):
        if not target.with_name(target.name.removesuffix(_SUFFIX) + ".md").exists():
            status = max(status, _report_orphan(target, check))
    if not paths and not status:
        raise Refusal(f"{directories[0]} holds no workflow; start one with `sandboxd workflow new NAME`")
    return status


def _default_directory() -> Path:
    return Path(os.path.relpath(reading.root_of(Path.cwd() / "any.md") / ".github" / "workflows"))


def _root(path: Path, workflow: Workflow) -> Path:
    return Path(os.path.realpath(path.parent), path.name).parents[workflow.path.count("/")]


def _compile(path: Path, check: bool, explain: bool) -> int:
    if path.suffix != ".md":
        raise Refusal(f"{path}: a workflow's name ends in .md; name the Markdown file")
    target = path.with_suffix(_SUFFIX)
    workflow = reading.read(str(path), may_fetch=not (check or explain))
    if not isinstance(workflow, Workflow):
        say(f"{path}: not compiled: {workflow.why}")
        return _report_orphan(target, check)
    existing = _existing(target)
    header = [f"{_MARK} from {workflow.path}. Edit that file, and compile again."]
    compiled = None
    if workflow.on.stop_after:
        header.append(f"stop-after: {workflow.on.stop_after}")
        if f"\n# {header[-1]}\n" in existing and (kept := re.search(r'SANDBOXD_COMPILED: ("[0-9TZ:-]+")', existing)):
            compiled = json.loads(kept[1])
    try:
        made = lock.build(workflow, compiled)
    except Fault as fault:
        raise Refusal(f"{_place(path, workflow, fault.text)}: {fault}") from None
    content = (text := render(made, header)).encode()
    if len(content) > MAX_LOCK_BYTES:
        raise Refusal(f"{path}:1: a lock may have at most {MAX_LOCK_BYTES:,} bytes; move long steps into scripts")
    advised = advice.about_prompt(workflow.prompt, _root(path, workflow))
    say(*workflow.warnings, *dict.fromkeys(advised), *_unpinned(path, workflow, made))
    if explain:
        from sandboxd.workflows.explain import explain as describe

        write_lines(1, list(describe(workflow, made)))
    if check and text != existing:
        say(f"{target} is {'stale' if existing else 'missing'}; run `sandboxd compile {path}`")
        return 1
    if not check and not explain:
        if text != existing:
            try:
                write_whole(target, content)
            except OSError as error:
                raise Refusal(f"cannot write {target}: {error.strerror}") from None
        write_lines(1, [f"{target}: {'unchanged' if text == existing else 'written'}, {len(content):,} bytes"])
    return 0


def _existing(target: Path) -> str:
    """Git may have checked it out with CRLF."""
    try:
        with open(target, encoding="utf-8-sig", errors="replace") as file:
            return file.read(MAX_LOCK_BYTES + 1)
    except FileNotFoundError:
        return ""


def _report_orphan(target: Path, check: bool) -> int:
    if not _existing(target).startswith(f"# {_MARK}"):
        return 0
    say(f"{target} has no workflow any more, and Actions would still start it; delete it")
    return int(check)


def _unpinned(path: Path, workflow: Workflow, made: Json) -> Iterator[str]:
    used = [each["uses"] for job in made["jobs"].values() for each in (job, *job.get("steps", ())) if "uses" in each]
    for uses in dict.fromkeys(used):
        if not is_pinned(uses):
            yield f"{_place(path, workflow, uses)}: warning: no commit is known for {uses}; put one in place of the tag"


def _place(path: Path, workflow: Workflow, text: str) -> str:
    """The first line that holds `text`, in the workflow or else in one of its imports."""
    root = _root(path, workflow)
    for file in (path, *(Path(os.path.relpath(root / passage.file)) for passage in workflow.prompt)):
        for number, line in enumerate(_existing(file).split("\n"), 1):
            if text.partition("\n")[0] in line and not line.lstrip().startswith("#"):
                return f"{file}:{number}"
    return f"{path}:1"
