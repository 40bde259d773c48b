"""The author's own checks of a whole memory: JSON Schemas, and a script, which runs in a jail with no network."""

import json
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from sandboxd.outputs.code import paths
from sandboxd.outputs.inner_runs import GRACE_SECONDS, own_command
from sandboxd.outputs.item import Rejected
from sandboxd.workflows.memory.files import Files, lay
from sandboxd.workflows.memory.settings import FileSchema, Memory

_EXIT_TIMEOUT, _EXIT_NOT_FOUND = 124, 127
_MAX_COMPLAINT = 300
# fs and path are globals, so a script may declare them again. Its first line of output is the reason.
_HARNESS = """
const given = require("./given.json"), memoryRoot = `${__dirname}/memory`, log = console.log;
Object.assign(globalThis, { require, fs: require("fs"), path: require("path"), memoryRoot, memoryDir: memoryRoot });
Object.assign(globalThis, { memoryId: given.id, memoryKind: given.kind });
for (const [name, value] of Object.entries({ ROOT: memoryRoot, DIR: memoryRoot, ID: given.id, KIND: given.kind }))
  process.env[`GH_AW_MEMORY_${name}`] = value;
process.chdir(memoryRoot);
console.log = console.info = console.warn = console.error = () => {};
const fail = (why) => { log(why); process.exit(1); };
(async () => (async () => {}).constructor(given.script)())().then(
  (result) => result === false && fail("it returned false"), (error) => fail(String(error?.message ?? error)));
"""


def validate(memory: Memory, files: Files, environment: Mapping[str, str]) -> None:
    """Raises Rejected."""
    for rule in memory.validation.json_schemas:
        _check_schema(rule, files)
    if memory.validation.script:
        _run_script(memory, files, environment)


def _check_schema(rule: FileSchema, files: Files) -> None:
    if not rule.file:
        chosen = [path for path in files if path.lower().endswith((".json", ".jsonl"))]
    elif not (chosen := [path for path in files if paths.matches(path, [rule.file])]):
        raise Rejected(f"validation.json-schemas: no file matches {rule.file}")
    validator = Draft202012Validator(rule.schema)
    for path in chosen:
        for place, text in _documents(path, files[path], rule):
            try:
                error = best_match(validator.iter_errors(json.loads(text)))
            except (ValueError, RecursionError):
                raise Rejected(f"{place} is not JSON, as validation.json-schemas requires") from None
            if error:
                where = error.json_path[:_MAX_COMPLAINT]
                raise Rejected(f"{place}: {where} breaks `{error.validator}` in validation.json-schemas")


def _documents(path: str, content: bytes, rule: FileSchema) -> Iterator[tuple[str, bytes]]:
    if (rule.format or path.lower().rpartition(".")[2]) != "jsonl":
        yield repr(path), content
    elif content:
        for number, line in enumerate(content.removesuffix(b"\n").split(b"\n"), 1):
            yield f"{path!r}, line {number}", line


def _run_script(memory: Memory, files: Files, environment: Mapping[str, str]) -> None:
    minutes = memory.validation.timeout_minutes
    with tempfile.TemporaryDirectory(prefix="sandboxd-validation-", dir=environment.get("RUNNER_TEMP")) as top:
        lay((workspace := Path(top).resolve() / "workspace") / "memory", files)  # a copy, which it may change in vain
        given = {"id": memory.id, "kind": memory.kind, "script": memory.validation.script}
        (workspace / "given.json").write_text(json.dumps(given))
        (workspace / "harness.cjs").write_text(_HARNESS)
        flags = ("--workspace", str(workspace), "--timeout", f"{minutes}m")
        with open(Path(top, "output"), "w+b") as output:
            try:
                status = subprocess.call(
                    own_command("run", *flags, "--", "node", "harness.cjs"),
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    timeout=60 * minutes + GRACE_SECONDS,
                )
            except subprocess.TimeoutExpired:
                status = _EXIT_TIMEOUT
            output.seek(0)
            said = output.readline(_MAX_COMPLAINT).decode(errors="replace").strip()
    if status:
        known = {_EXIT_TIMEOUT: f"it took over timeout-minutes ({minutes})", _EXIT_NOT_FOUND: "install node for it"}
        raise Rejected(f"validation.script did not pass it: {known.get(status) or said or f'status {status}'}")
