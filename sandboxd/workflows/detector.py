"""Who examines a workflow's run: its own provider and model, unless `threat-detection` names others."""

from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from proxy.llm.providers import PROVIDERS
from sandboxd.outputs.detection.settings import ENGINES
from sandboxd.outputs.settings import KEY, Settings
from sandboxd.policy.values import Label
from sandboxd.workflows.agent.settings import LATE, MODEL_VARIABLES, Engine, choose_model
from sandboxd.workflows.basics import Json
from sandboxd.workflows.model import Workflow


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
    if not (asked := settings.detection):
        return settings, variables
    provider = _provider(engine, asked.llm and asked.llm.name, asked.chosen.id)
    is_the_engines = provider == engine.provider and not (asked.llm and asked.llm.base_url)
    catalogue = engine.catalogue if is_the_engines else None if asked.llm and asked.llm.base_url else provider
    model = asked.chosen.model and Label(choose_model("", asked.chosen.model, catalogue, (KEY, "threat-detection"))[0])
    if not model and is_the_engines and (usual := _model_of(engine, environment)):
        variables |= dict.fromkeys(MODEL_VARIABLES.values(), usual)
    named = None if asked.chosen.id == engine.id else asked.chosen.id  # which need not be on its usual provider
    detection = structs.replace(asked, engine=named or True, model=model)
    return replace(settings, general=structs.replace(settings.general, threat_detection=detection)), variables


def _model_of(engine: Engine, environment: Mapping[str, str]) -> str | None:
    if not (engine.model and engine.model.startswith(LATE)):
        return engine.model
    written = environment.get(engine.model, "").strip()
    return choose_model(engine.id, written, engine.catalogue)[0] if written else None
