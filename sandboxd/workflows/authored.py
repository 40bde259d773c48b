"""The author's steps and jobs, made fit for a lock."""

import re
from typing import Any

from sandboxd.workflows.basics import SHARED, Json
from sandboxd.workflows.inert import EXPRESSION, Fault, defuse, outside_expressions
from sandboxd.workflows.pins import pin

ACTIVATED = "needs.activation.outputs.activated == 'true'"
TEMPORARY = "${{ runner.temp }}"
TOKEN = "${{ github.token }}"

_SHARED = re.compile(rf"(?<![\w.}}]){SHARED}(?![\w-])")
_HEAD = re.compile(r"github\.head_ref|pull_request\.(head|merge_commit_sha)|workflow_run\.head_|refs/pull/")
_OWN_COMMIT = re.compile(r"\$\{\{\s*(github\.(?:sha|ref|ref_name))\s*\}\}")  # on a pull request, its merge
_BASE = "github.event.pull_request.base.sha"  # empty on other events, which to a checkout means their own commit
_IN_CONDITION = re.compile(rf"'(?>{EXPRESSION.pattern})'|{EXPRESSION.pattern}")
_CALLS_GH = re.compile(r"(?m)(?:^|[\s(;&|`])gh [a-z]")
# Each language's action, its input for the version, and other inputs. None keeps a cache, which a run could poison.
_RUNTIMES: dict[str, tuple[str, str, Json]] = {
    "bun": ("oven-sh/setup-bun", "bun-version", {"no-cache": True}),
    "deno": ("denoland/setup-deno", "deno-version", {}),
    "dotnet": ("actions/setup-dotnet", "dotnet-version", {}),
    "elixir": ("erlef/setup-beam", "elixir-version", {"otp-version": "27", "elixir-version": "1.17"}),
    "go": ("actions/setup-go", "go-version", {"cache": False}),
    "haskell": ("haskell-actions/setup", "ghc-version", {}),
    "java": ("actions/setup-java", "java-version", {"distribution": "temurin", "java-version": "21"}),
    "node": ("actions/setup-node", "node-version", {"package-manager-cache": False}),
    "python": ("actions/setup-python", "python-version", {}),
    "ruby": ("ruby/setup-ruby", "ruby-version", {}),
    "uv": ("astral-sh/setup-uv", "version", {"enable-cache": False}),
}


def bare(condition: object) -> str:
    """An `if` without its braces. With any left in it, Actions would take it for a string, which is always true."""
    text = str(condition).lower() if isinstance(condition, bool) else str(condition).strip()
    if (whole := EXPRESSION.match(text)) and whole.end() == len(text):
        return whole[1].strip()
    return _IN_CONDITION.sub(lambda found: f"({(found[1] or found[2] or '').strip()})", text)


def all_of(*conditions: object) -> str | None:
    parts = [bare(each) for each in conditions if each not in (None, "")]
    return " && ".join(f"({part})" if "||" in part and len(parts) > 1 else part for part in parts) or None


def steps(written: list[Json], variables: Json, job: Json | None = None) -> list[Json]:
    """`variables` are those that the steps inherit, and `job` is the one that they are in."""
    job = job or {}
    shell = ((job.get("defaults") or {}).get("run") or {}).get("shell", "bash")
    # Only a step's own variables can name the runner's directory.
    moved = {name: value for name, value in variables.items() if _SHARED.search(str(value))}
    scripts = [step.get("run") or str(step.get("with")) for step in job.get("steps") or ()]
    exporting = [script for script in scripts if "GITHUB_ENV" in script or "exportVariable" in script]
    exported = set(re.findall(r"\w+", " ".join(exporting)))
    kept = {name: value for name, value in variables.items() if name not in exported}
    made = []
    for step in written:
        fixed = [] if "${{" in str(job.get("strategy")) else ["matrix"]
        if isinstance(own := step.get("env", {}), dict):
            step = step | {"env": moved | own} if moved else step
            fixed += [f"env.{name.lower()}" for name, value in (kept | own).items() if "${{" not in str(value)]
        step = defuse(step, shell, fixed)
        step = {key: value if key in ("if", "name") else _relocated(value) for key, value in step.items()}
        made.append(step | {"uses": pin(step["uses"])} if "uses" in step else step)
    return made


def job(written: Json, variables: Json, runs_on: object) -> Json:
    if "uses" in written:  # a reusable workflow
        return {"permissions": {"contents": "read"}} | written
    inherited = variables | own if isinstance(own := written.get("env", {}), dict) else {}
    made = steps(written.get("steps") or [], inherited, written)
    return {"runs-on": runs_on, "permissions": {"contents": "read"}} | written | {"steps": made}


def with_token_for_gh(step: Json, variables: Json) -> Json:
    """For jobs whose token only reads. Files in the field call gh with none."""
    own = step.get("env", {})
    if not isinstance(own, dict) or {"GH_TOKEN", "GITHUB_TOKEN"} & {*own, *variables}:
        return step
    return step | {"env": own | {"GH_TOKEN": TOKEN}} if _CALLS_GH.search(str(step.get("run", ""))) else step


def is_checkout(step: Json) -> bool:
    return str(step.get("uses")).lower().partition("@")[0] == "actions/checkout"


def is_head_in_workspace(inputs: Json) -> bool:
    """Of a checkout."""
    return not str(inputs.get("path") or "").strip("/.") and bool(_HEAD.search(str(inputs.get("ref"))))


def at_base(step: Json) -> Json:
    """A checkout of this repository takes a pull request's base, unless it names another commit."""
    inputs = step.get("with") or {}
    if not is_checkout(step) or inputs.get("repository") not in (None, "${{ github.repository }}"):
        return step
    if own := _OWN_COMMIT.fullmatch(ref := str(inputs.get("ref") or "")):
        return step | {"with": inputs | {"ref": f"${{{{ {_BASE} || {own[1]} }}}}"}}
    return step if ref else step | {"with": inputs | {"ref": f"${{{{ {_BASE} }}}}"}}


def fetches_head(step: Json) -> bool:
    """Whether it plainly brings a pull request's code to the runner."""
    if is_checkout(step):
        return bool(_HEAD.search(str(step.get("with"))))
    script = str(step.get("run"))
    moves = re.search(r"\bgit\b.*\b(checkout|switch|merge|pull|reset|worktree)\s", script)
    return "gh pr checkout" in script or bool(moves and (_HEAD.search(str(step)) or "FETCH_HEAD" in script))


def runtime(name: str, settings: Json) -> Json:
    action, version_input, inputs = _RUNTIMES.get(name, ("", "version", {}))
    if not (action := settings.get("action-repo", action)):
        raise Fault(f"{name}:", f"runtimes.{name} is not known; give its action-repo, or use {', '.join(_RUNTIMES)}")
    uses = pin(f"{action}@{settings['action-version']}" if "action-version" in settings else action)
    if "@" not in uses:
        raise Fault(action, f"runtimes.{name} names no version of {action}; add action-version, with a commit")
    if "version" in settings:
        inputs = inputs | {version_input: str(settings["version"])}
    step = {"name": f"Set up {name}", "if": all_of(settings.get("if")), "uses": uses, "with": inputs}
    return {key: value for key, value in step.items() if value}


def _relocated(node: Any) -> Any:
    """Jobs that run at once on one machine must not share a directory."""
    if isinstance(node, dict):
        return {key: _relocated(value) for key, value in node.items()}
    if isinstance(node, str) and SHARED in node:
        return outside_expressions(node, lambda text: _SHARED.sub(f"{TEMPORARY}/gh-aw", text))
    return node
