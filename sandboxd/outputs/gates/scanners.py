"""Runs programs that write SARIF on the changed code, and rejects what they find in added lines."""

import bisect
import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sandboxd.errors import explain
from sandboxd.outputs.changes import Changes
from sandboxd.outputs.gates.lines import shown
from sandboxd.outputs.gates.sarif import LEVELS, Finding, Place, complaint_in, findings_in
from sandboxd.outputs.gates.scratch import Copy, copies_of
from sandboxd.outputs.gates.settings import CodeQL, Command, Gates, Scanner, Semgrep
from sandboxd.outputs.item import Rejected
from sandboxd.policy.credentials import mask_credentials

# It skips no file for its size or its slowness, and fails on one that it cannot parse.
_SEMGREP = """semgrep scan --sarif --output={sarif} --strict --disable-nosem --no-git-ignore --max-target-bytes=0
    --timeout=0 --metrics=off --disable-version-check --no-rewrite-rule-ids""".split()
_CODEQL_FILES = {
    "actions": r"\.github/workflows/[^/]+\.ya?ml",
    "c-cpp": r".*\.(c|cc|cpp|cxx|h|hh|hpp)",
    "csharp": r".*\.cs",
    "java": r".*\.java",
    "javascript-typescript": r".*\.([cm]?[jt]s|[jt]sx|vue)",
    "python": r".*\.py",
    "ruby": r".*\.e?rb",
}
_NEEDS_A_BUILD = (".go", ".kt", ".rs", ".swift")
# Without the second, CodeQL passes over JavaScript with long lines.
_VARIABLES = {"LANG": "C.UTF-8", "CODEQL_EXTRACTOR_JAVASCRIPT_ALLOW_MINIFIED_FILES": "true"}


@dataclass(frozen=True)
class _Job:
    name: str
    settings: Scanner
    commands: list[list[str]]
    files: list[Copy]
    exit_codes: Sequence[int] = (0,)


def scan(changes: Changes, gates: Gates, environment: Mapping[str, str]) -> None:
    """Raises Rejected."""
    for job in _jobs(gates, copies_of(changes)):
        if not job.files:
            continue
        try:
            with tempfile.TemporaryDirectory(prefix="sandboxd-scan-", ignore_cleanup_errors=True) as top:
                findings = findings_in(_run(job, Path(top), environment))
        except (OSError, ValueError) as error:
            passed = filter(None, map(environment.get, job.settings.env))
            problem = mask_credentials(explain(error) if isinstance(error, OSError) else str(error), [*passed])
            raise Rejected(
                f"the scanner {job.name} could not check the change: {shown(problem)}; mend that, or switch it off"
            ) from None
        _judge(job, findings)


def _jobs(gates: Gates, files: list[Copy]) -> Iterator[_Job]:
    if gates.semgrep:
        semgrep = gates.semgrep if isinstance(gates.semgrep, Semgrep) else Semgrep()
        yield _Job(
            "semgrep", semgrep, [[*_SEMGREP, *(f"--config={each}" for each in semgrep.config), "{source}"]], files
        )
    if gates.codeql:
        yield from _codeql_jobs(gates.codeql if isinstance(gates.codeql, CodeQL) else CodeQL(), files)
    for name, scanner in gates.scanners.items():
        if isinstance(scanner, Command):
            yield _Job(name, scanner, [list(scanner.command)], files, scanner.exit_codes)


def _codeql_jobs(codeql: CodeQL, files: list[Copy]) -> Iterator[_Job]:
    """It gets source files alone, since it would run a project file even with no build."""
    if not codeql.languages and (built := next((f.path for f in files if f.path.endswith(_NEEDS_A_BUILD)), None)):
        raise Rejected(
            f"{shown(built)}: codeql would have to build this, which runs the proposal's code;"
            " list the others in `gates.codeql.languages`"
        )
    for language in codeql.languages or _CODEQL_FILES:
        commands = [
            f"codeql database create db --language={language} --build-mode=none --source-root={{source}}".split(),
            "codeql database analyze db --format=sarifv2.1.0 --output={sarif}".split(),
        ]
        own = [file for file in files if re.fullmatch(f"(?is){_CODEQL_FILES[language]}", file.path)]
        yield _Job("codeql", codeql, commands, own)


def _run(job: _Job, top: Path, environment: Mapping[str, str]) -> bytes:
    """It runs beside the files and not among them, so no relative path leads to one."""
    source, home, sarif, output, errors = (top / name for name in ("source", "home", "sarif", "output", "errors"))
    home.mkdir()
    for file in job.files:
        file.write(source)
    (source / ".semgrepignore").touch()  # in place of Semgrep's own list, which leaves out tests/ and more
    passed = {str(name): environment[name] for name in job.settings.env if name in environment}
    variables = {"PATH": environment.get("PATH", os.defpath), "HOME": str(home), "TMPDIR": str(home), **_VARIABLES}
    written = sarif if any("{sarif}" in word for word in job.commands[-1]) else output
    deadline = time.monotonic() + job.settings.timeout.seconds
    for command in job.commands:
        words = [word.replace("{source}", str(source)).replace("{sarif}", str(sarif)) for word in command]
        with output.open("wb") as stdout, errors.open("wb") as stderr:
            process = subprocess.Popen(
                words,
                cwd=home,
                env=variables | passed,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        try:
            status = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            raise ValueError(f"it took over its timeout of {job.settings.timeout}") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log = written.read_bytes() if written.exists() else b""
        if status not in job.exit_codes:
            last = errors.read_text(errors="replace").strip().rpartition("\n")[2]
            raise ValueError(f"it exited with {status}: {complaint_in(log) or last}".strip(": "))
    return log


def _judge(job: _Job, findings: list[Finding]) -> None:
    files = {file.name: file for file in job.files}
    for finding in findings:
        if finding.level < LEVELS.index(job.settings.level):
            continue
        for number, place in enumerate(finding.places):
            file = files.get(place.name)
            # A finding with no place in the copy counts. A step of a flow that lies elsewhere does not.
            if _is_added(place, file) if file else number == 0:
                where = shown(file.path) + f", line {place.first}" * bool(place.first) if file else "the change"
                raise Rejected(
                    f"{where}: {job.name} reports {shown(finding.rule)} ({LEVELS[finding.level]}); correct it"
                )


def _is_added(place: Place, file: Copy) -> bool:
    if file.added is None or place.first is None or place.last is None:
        return True
    return bisect.bisect_left(file.added, place.first) < bisect.bisect_right(file.added, max(place.first, place.last))
