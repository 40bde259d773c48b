"""Runs programs that write SARIF on the changed code, each in a jail, and rejects what they find in added lines."""

import bisect
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from sandboxd.errors import Refusal, explain
from sandboxd.outputs.changes import Changes
from sandboxd.outputs.checks.apart import Apart, apart
from sandboxd.outputs.gates.lines import shown
from sandboxd.outputs.gates.sarif import LEVELS, Finding, Place, complaint_in, findings_in
from sandboxd.outputs.gates.scratch import Copy, copies_of
from sandboxd.outputs.gates.settings import CodeQL, Command, Gates, Scanner, Semgrep
from sandboxd.outputs.inner_runs import GRACE_SECONDS
from sandboxd.outputs.item import Rejected
from sandboxd.outputs.policy_file import OutputsPolicy
from sandboxd.paths import is_within
from sandboxd.policy.credentials import mask_credentials
from sandboxd.policy.environment import is_public

MAX_SARIF_BYTES = 256 << 20

# It skips no file for its size or its slowness, and fails on one that it cannot parse.
_SEMGREP = """semgrep scan --sarif --output={sarif} --strict --disable-nosem --no-git-ignore --max-target-bytes=0
    --timeout=0 --metrics=off --disable-version-check --no-rewrite-rule-ids""".split()
_SEMGREPS_REGISTRY = "=semgrep.dev"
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
_SARIF, _OUTPUT = "/tmp/sarif", "/tmp/output"
# It runs beside the files and not among them, so no relative path leads to one.
_SCRIPT = """cd && {{ {commands}; }} >{output} 2>/tmp/errors
status=$?; cat {written} 2>/dev/null; echo "$(grep -a . /tmp/errors | tail -n 1)" >&2; exit $status"""


@dataclass(frozen=True)
class _Job:
    name: str
    settings: Scanner
    commands: list[list[str]]
    files: list[Copy]
    exit_codes: Sequence[int] = (0,)
    hosts: Sequence[str] = ()  # that its rules come from


def scan(changes: Changes, gates: Gates, policy: OutputsPolicy, environment: Mapping[str, str]) -> None:
    """Raises Rejected."""
    for job in _jobs(gates, copies_of(changes)):
        if not job.files:
            continue
        try:
            with apart(policy, environment) as jail:
                findings = findings_in(_run(job, jail))
        except (OSError, Refusal, ValueError) as error:
            passed = filter(None, map(environment.get, job.settings.env))
            problem = mask_credentials(explain(error) if isinstance(error, OSError) else str(error), [*passed])
            raise Rejected(
                f"the scanner {job.name} could not check the change: {shown(problem)}; mend that, or switch it off"
            ) from None
        _judge(job, findings)


def _jobs(gates: Gates, files: list[Copy]) -> Iterator[_Job]:
    if gates.semgrep:
        semgrep = gates.semgrep if isinstance(gates.semgrep, Semgrep) else Semgrep()
        command = [*_SEMGREP, *(f"--config={each}" for each in semgrep.config), "{source}"]
        remote = (urlsplit(each).netloc for each in semgrep.config if not each.startswith("/"))
        hosts = [f"={host}" if host else _SEMGREPS_REGISTRY for host in remote]
        yield _Job("semgrep", semgrep, [command], files, hosts=hosts)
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


def _run(job: _Job, jail: Apart) -> bytes:
    for file in job.files:
        file.write(jail.workspace)
    (jail.workspace / ".semgrepignore").touch()  # in place of Semgrep's own list, which leaves out tests/ and more
    timeout = job.settings.timeout
    # Into files, since what goes down a pipe on Actions is changed.
    with open(jail.top / "sarif", "w+b") as stdout, open(jail.top / "errors", "w+b") as stderr:
        try:
            status = subprocess.call(
                _command(job, jail),
                env=jail.environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                timeout=timeout.seconds + GRACE_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise Refusal("the daemon did not answer; see `sandboxd doctor`") from None
        stdout.seek(0)
        stderr.seek(0)
        log, said = stdout.read(MAX_SARIF_BYTES + 1), stderr.readline(1 << 16).decode(errors="replace").strip()
    result = jail.result(said)
    if result["reason"] == "timeout":
        raise ValueError(f"it took over its timeout of {timeout}")
    if result["reason"] != "exited":  # then the status is not its own
        raise ValueError(result["message"])
    if status not in job.exit_codes:
        refused = [f"add {each['what']} to its `allowed-domains`" for each in result["network"]["refusals"]]
        raise ValueError(f"it exited with {status}: {'; '.join([*refused[:1], complaint_in(log) or said])}".strip(": "))
    if len(log) > MAX_SARIF_BYTES:
        raise ValueError(f"its SARIF is over {MAX_SARIF_BYTES >> 20} MiB")
    return log


def _command(job: _Job, jail: Apart) -> list[str]:
    settings, source = job.settings, str(jail.workspace)
    commands = " && ".join(
        shlex.join(word.replace("{source}", source).replace("{sarif}", _SARIF) for word in command)
        for command in job.commands
    )
    written = _SARIF if any("{sarif}" in word for word in job.commands[-1]) else _OUTPUT
    # The firewall goes by way of the step's proxy, which the jail cannot reach.
    passed = [name for name in settings.env if name in jail.environment and not name.upper().endswith("_PROXY")]
    return jail.command(
        ["/bin/sh", "-c", _SCRIPT.format(commands=commands, output=_OUTPUT, written=written)],
        [*settings.allowed_domains, *job.hosts],
        timeout=settings.timeout,
        env=[*(f"{name}={value}" for name, value in _VARIABLES.items() if name not in passed), *passed],
        mount=sorted({*settings.reads, *_named_paths(job, jail.environment)}),
    )


def _named_paths(job: _Job, environment: Mapping[str, str]) -> Iterator[str]:
    """Its program and its rules may lie in a home, and of a virtual environment on PATH a jail shows only `bin`."""
    words = [word for command in job.commands for word in command]
    if (program := shutil.which(words[0], path=environment["PATH"])) and program.startswith("/"):
        tops = {os.path.dirname(os.path.dirname(each)) for each in (program, os.path.realpath(program))}
        words += (top for top in tops if os.path.exists(f"{top}/pyvenv.cfg"))
    for word in words:
        if (path := word.rpartition("=")[2]).startswith("/") and ":" not in path and os.path.exists(path):
            real = os.path.realpath(path)
            is_the_jails_own = any(is_within(each, top) for each in (path, real) for top in ("/dev", "/proc", "/sys"))
            if not (is_the_jails_own or real in ("/", "/tmp") or is_public(real, environment)):
                yield path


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
