"""What the two stages of the agent's job share."""

import json

from msgspec.structs import replace

from sandboxd.cli.output import say
from sandboxd.workflows.agent.installing import Programs
from sandboxd.workflows.agent.settings import CODEX_SEARCHER, LATE, Engine, choose_model, why_no_search
from sandboxd.workflows.basics import Json
from sandboxd.workflows.job import POLICY, Job


def policy_of(job: Job) -> Json:
    return dict(json.loads((job.activation / POLICY).read_bytes()))


def programs_of(job: Job) -> Programs:
    secrets = [*job.workflow.engine.secrets, *job.workflow.secrets.get("agent", {})]
    return Programs(job.environment, job.workspace, secrets)


def engine_of(job: Job) -> Engine:
    """With the values that its expressions came to. One that came to nothing leaves the default."""
    engine = job.workflow.engine

    def value(text: str | None) -> str:
        return job.environment.get(text, "") if text and text.startswith(LATE) else text or ""

    model, effort = value(engine.model), engine.effort
    if model and model != engine.model:
        model, effort = choose_model(engine.id, model, engine.catalogue)
    if why := engine.web_search and why_no_search(engine.id, engine.provider, model):
        say(f"web-search is ignored, since {why}")
    elif engine.web_search and engine.id == "codex":
        model = model or CODEX_SEARCHER
    return replace(
        engine,
        model=model or None,
        effort=effort,
        web_search=engine.web_search and not why,
        version=value(engine.version).strip().removeprefix("v") or None,
        command=value(engine.command) or None,
        args=[*map(value, engine.args)],
        env={name: value(text) for name, text in engine.env.items()},
    )
