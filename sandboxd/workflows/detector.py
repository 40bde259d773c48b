"""Who examines a workflow's run: its own provider and model, unless `threat-detection` names others."""

from collections.abc import Mapping

from msgspec import structs

from proxy.llm.providers import PROVIDERS
from sandboxd.outputs.checks.settings import Check, Checks
from sandboxd.outputs.detection.settings import ENGINES
from sandboxd.outputs.settings import KEY, Settings
from sandboxd.policy.values import Label, ModelProvider
from sandboxd.workflows.agent.settings import LATE, MODEL_VARIABLES, Engine, choose_model
from sandboxd.workflows.basics import Json
from sandboxd.workflows.model import Workflow

_GRADER = "small"


def secrets_of(workflow: Workflow) -> dict[str, str]:
    """The variables that the stage `detect` needs, with their expressions."""
    asked = (workflow.policy.get(KEY) or {}).get("threat-detection")
    keys: Json = asked if isinstance(asked, dict) else {}
    named = keys["engine"].get("id") if isinstance(keys.get("engine"), dict) else keys.get("engine")
    provider = PROVIDERS.get(_provider(workflow.engine, str(keys.get("llm") or "").partition("=")[0].lower(), named))
    if provider is None or provider is PROVIDERS[workflow.engine.provider]:
        return workflow.engine.secrets
    # The engine's stay, since the secret gate looks for them.
    return {provider.usual_key: f"${{{{ secrets.{provider.usual_key} }}}}"} | workflow.engine.secrets


def _provider(engine: Engine, llm: str | None, named: object) -> str:
    if llm:
        return llm
    providers = ENGINES.get(str(named), (engine.provider,))
    return engine.provider if named == engine.id or engine.provider in providers else providers[0]


def chosen(engine: Engine, settings: Settings, environment: Mapping[str, str]) -> tuple[Settings, dict[str, str]]:
    """With the aliases of models worked out. Raises Invalid."""
    variables = {name: value for name, value in environment.items() if name not in MODEL_VARIABLES.values()}
    settings = settings.changed(checks=graders(engine, settings.general.checks, environment))
    if not (asked := settings.detection):
        return settings, variables
    provider = _provider(engine, asked.llm and asked.llm.name, asked.chosen.id)
    is_the_engines = provider == engine.provider and not (asked.llm and asked.llm.base_url)
    catalogue = _catalogue(engine, provider, asked.llm)
    model = asked.chosen.model and Label(choose_model("", asked.chosen.model, catalogue, (KEY, "threat-detection"))[0])
    if not model and is_the_engines and (usual := _model_of(engine, environment)):
        variables |= dict.fromkeys(MODEL_VARIABLES.values(), usual)
    named = None if asked.chosen.id == engine.id else asked.chosen.id  # which need not be on its usual provider
    detection = structs.replace(asked, engine=named or True, model=model)
    return settings.changed(threat_detection=detection), variables


def graders(engine: Engine, checks: Checks, environment: Mapping[str, str]) -> Checks:
    """Each rubric with its provider and model. If the provider has aliases, the default is not the agent's own."""

    def graded(name: str, check: Check) -> Check:
        llm = check.llm or ModelProvider(engine.provider)
        model: str | None
        model, _ = choose_model("", check.model or _GRADER, _catalogue(engine, llm.name, llm), (KEY, "checks", name))
        if model == _GRADER:
            model = _model_of(engine, environment) if llm == engine.provider else None
        return structs.replace(check, llm=llm, model=Label(model) if model else None)

    return {name: graded(name, check) if check.rubric else check for name, check in checks.items()}


def _catalogue(engine: Engine, provider: str, llm: ModelProvider | None) -> str | None:
    return None if llm and llm.base_url else engine.catalogue if provider == engine.provider else provider


def _model_of(engine: Engine, environment: Mapping[str, str]) -> str | None:
    if not (engine.model and engine.model.startswith(LATE)):
        return engine.model
    written = environment.get(engine.model, "").strip()
    return choose_model(engine.id, written, engine.catalogue)[0] if written else None
