"""The top-level keys: those that are honoured, those that are ignored or refused, and their older names."""

from typing import Annotated, Any

from msgspec import Meta, field, structs

from sandboxd.policy.model import Invalid, Location, convert
from sandboxd.policy.nearest import nearest
from sandboxd.policy.values import Strict
from sandboxd.workflows.basics import Json, Warn, listed
from sandboxd.workflows.source import Source

_Steps = Annotated[list[Json], Meta(max_length=200)]
_Runner = str | list[str] | Json
_COMMITTED = (".github/skills/", ".agents/skills/", ".claude/skills/")
_NO_APPS = "an app serves only tools.github and safe-outputs; keep a token in a secret, and name it as `github-token`"


class Frontmatter(Strict, frozen=True):
    """Only their shapes. What is below each is checked by the module that reads it."""

    on: Annotated[Any, Meta(description="The events that start a run, and who may cause them.")] = None
    name: Annotated[str | int | None, Meta(description="Default: the first heading, or else the file's name.")] = None
    description: str | None = None
    run_name: str | None = None
    condition: Annotated[str | bool | None, Meta(description="Run only if this holds.")] = field(
        default=None, name="if"
    )
    imports: Annotated[Any, Meta(description="Files whose keys and prompt are added.")] = None
    import_schema: Annotated[Json | None, Meta(description="The inputs that this file takes as an import.")] = None
    permissions: Annotated[Any, Meta(description="What the agent's job may read.")] = None
    strict: Annotated[bool, Meta(description="Refuse settings that are seldom safe.")] = True
    engine: Annotated[str | Json | None, Meta(description="The agent that runs. Default: copilot.")] = None
    model: Any = None
    models: Annotated[Json | None, Meta(description="Models that are allowed or blocked, and aliases.")] = None
    tools: Json | None = None
    mcp_servers: Json | None = None
    mcp_scripts: Json | None = None
    enclaves: list[Any] | Json | None = None
    safe_outputs: Annotated[Json | None, Meta(description="The writes that the agent may propose.")] = None
    tracker_id: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{8,128}$")] | None = None
    network: Annotated[str | Json | None, Meta(description="What the agent may reach. Default: defaults.")] = None
    sandbox: str | bool | Json | None = None
    timeout_minutes: Annotated[int | str | None, Meta(description="For the engine. Default: 20.")] = None
    max_turns: Annotated[int | str | None, Meta(description="Calls to the model. Default: 500.")] = None
    max_ai_credits: Annotated[Any, Meta(description="US cents for a run. Default: 1000. -1 is no limit.")] = None
    max_daily_ai_credits: Annotated[Any, Meta(description="US cents for 24 hours. Default: 5000.")] = None
    env: Annotated[dict[str, Any] | None, Meta(description="For every job, and the agent.")] = None
    excluded_env: Annotated[list[str] | None, Meta(description="Those of `env` that the agent does not get.")] = None
    github_token: Annotated[str | None, Meta(description="For GitHub's tools and for writes.")] = None
    github_app: Annotated[Json | None, Meta(description="An app whose token is used in its place.")] = None
    runs_on: Annotated[_Runner | None, Meta(description="Default: self-hosted.")] = None
    runs_on_slim: Annotated[_Runner | None, Meta(description="For the jobs that start no jail.")] = None
    concurrency: str | Json | None = None
    lease: Annotated[bool | str | Json | None, Meta(description="For agents that must not run at once.")] = None
    environment: str | Json | None = None
    services: Json | None = None
    runtimes: Json | None = None
    checkout: bool | Json | list[Json] | None = None
    cache: Annotated[Json | list[Json] | None, Meta(description="Restored before `steps`, and never saved.")] = None
    pre_steps: Annotated[_Steps | None, Meta(description="Before the checkout.")] = None
    steps: Annotated[_Steps | None, Meta(description="Before the agent, outside its jail.")] = None
    pre_agent_steps: Annotated[_Steps | None, Meta(description="After `steps`.")] = None
    post_steps: Annotated[_Steps | None, Meta(description="After the agent, outside its jail.")] = None
    jobs: Annotated[Json | None, Meta(description="Jobs of your own.")] = None
    features: Json | None = None
    user_rate_limit: Json | None = None
    check_for_updates: bool = True


# For people and catalogues. They change nothing in gh-aw either.
DESCRIPTIVE = "emoji labels metadata intent source source-sha redirect private resources inlined-imports".split()
IGNORED = {
    "secrets": "a secret is passed only where it is named, as in a server's `env`",
    "observability": "traces go where the daemon's operator sends them",
    "max-turn-cache-misses": "cache misses are not counted; `max-ai-credits` bounds what they cost",
    "max-effective-tokens": "tokens are not capped; `max-ai-credits` bounds what they cost",
    "max-daily-effective-tokens": "tokens are not capped; `max-daily-ai-credits` bounds what they cost",
    "max-tool-denials": "refused calls are not capped; `max-turns` bounds them",
    "threat-detection-suppress": "the detector has no numbered rules",
    "evals": "proposals are graded by `safe-outputs.checks`",
    "graders": "proposals are graded by `safe-outputs.checks`",
    "infer": "it is for Copilot's own agents",
    "disable-model-invocation": "it is for Copilot's own agents",
    "run-install-scripts": "engines are installed without running their scripts",
    "runner": "a jail is made the same way on every runner",
    "docker-image-pull-policy": "an image is pulled only if the runner lacks it",
}
REFUSED = {
    "container": "the agent runs in a jail on the runner, with its tools; remove the key, and install what you need",
    "token-broker": "no token is brokered; give the engine's key as a secret",
    "secret-masking": "no step runs before the agent's record is uploaded; remove the key, as no secret is in the jail",
    "skills": "nothing is installed from other repositories; commit the skill to .github/skills, and remove the key",
    "plugins": "plugins are not installed; commit their skills, or name their servers under `mcp-servers`",
    "dependencies": "packages are not installed; install them in `steps`",
    "ambient-folders": "no folder is carried from the first job; make it in `steps`",
    "experiments": "variants are not drawn; choose one in a job, and use its output in the prompt",
    "max-tool-calls": "calls are not capped across tools; use `max-turns`, or `max-calls` in tools.github.allowed",
    "lsp": "language servers are not set up; name one under `mcp-servers`",
}
RENAMED: dict[str, Location] = {
    "timeout_minutes": ("timeout-minutes",),
    "max-runs": ("max-turns",),
    "safe-inputs": ("mcp-scripts",),
    "rate-limit": ("user-rate-limit",),
    "roles": ("on", "roles"),
    "bots": ("on", "bots"),
    "command": ("on", "slash_command"),
}


def check(source: Source, warn: Warn) -> None:
    """Leaves only the keys of Frontmatter. Raises Invalid."""
    keys = source.keys
    for old, new in RENAMED.items():
        if old in keys:
            _rename(source, old, new)
            warn((old,), f"this is an older name; write {'.'.join(map(str, new))}")
    for key in [key for key in keys if key in IGNORED or key in DESCRIPTIVE]:
        del keys[key]
        if key in IGNORED:
            warn((key,), f"ignored, since {IGNORED[key]}")
    if (skills := listed(keys.get("skills"))) and all(str(each).startswith(_COMMITTED) for each in skills):
        del keys["skills"]
        warn(("skills",), "these are not copied; the engine finds those that are in its own directory of the checkout")
    for key, why in REFUSED.items():
        if keys.pop(key, None):
            raise Invalid((key,), why)
    checked = convert(keys, Frontmatter)
    for key in keys.keys() & {"strict", "checkout"}:  # 0 and "false" are taken for false
        keys[key] = getattr(checked, key)


def _rename(source: Source, old: str, new: Location) -> None:
    holder = source.keys
    if new[0] == "on":
        on = holder.get("on") or {}
        names = on if isinstance(on, list) else [on]
        if not isinstance(on, dict):
            if not all(isinstance(each, str) and each.isidentifier() and each != "daily" for each in names):
                raise Invalid((old,), "this belongs under `on`; write that as a mapping, and move it there")
            on = dict.fromkeys(names)
        holder["on"] = holder = on
    if new[-1] in holder:
        raise Invalid((old,), f"this is the older name of {new[-1]}; keep one")
    holder[str(new[-1])] = source.keys.pop(old)
    source.move((old,), new)


def drop(section: Json, at: Location, warn: Warn, ignored: dict[str, str], refused: dict[str, str]) -> None:
    """Takes out the keys that cannot be honoured. Raises Invalid for one of `refused`, unless it is off."""
    refused = {"github-app": _NO_APPS, "app": _NO_APPS} | refused
    for key in [key for key in section if key in ignored or key in refused]:
        if (value := section.pop(key)) and key in refused:
            raise Invalid((*at, key), refused[key])
        if key in ignored and value is not False:
            warn((*at, key), f"ignored, since {ignored[key]}")


def check_known(section: Json, at: Location, *known: str) -> None:
    for key in section:
        if key not in known:
            raise Invalid((*at, key[:80]), f"unknown key; the nearest is {nearest(key, known)}")


def names_of(model: type[Strict]) -> list[str]:
    return [each.encode_name for each in structs.fields(model)]


def result_of(name: object, keys: Json, at: Location) -> str:
    """Of one of the author's jobs, as an expression."""
    if not isinstance(name, str) or name not in mapping(keys, "jobs"):
        raise Invalid(at, f"no job is named {str(name)[:100]}; add it under `jobs`")
    return f"needs.{name}.result"


def mapping(section: Json, key: str, at: Location = ()) -> Json:
    """A copy. One with nothing below its key is empty."""
    if not isinstance(value := section.get(key), dict | None):
        raise Invalid((*at, key), "expected keys below this one, each followed by a colon")
    return dict(value or {})
