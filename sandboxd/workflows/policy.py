"""A workflow's keys, as the policy that `sandboxd run` and `sandboxd outputs` take."""

import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, NamedTuple

from proxy.llm.providers import PROVIDERS
from sandboxd.outputs import settings as outputs
from sandboxd.outputs.detection.settings import ENGINES
from sandboxd.policy import tool_file
from sandboxd.policy.enclave_model import SPOKEN
from sandboxd.policy.file import respell
from sandboxd.policy.github import TOKEN_VARIABLES
from sandboxd.policy.model import NO_CAP, Invalid, Policy, convert
from sandboxd.workflows import lease, reach, tools, variables
from sandboxd.workflows.agent.settings import Engine
from sandboxd.workflows.basics import Json, Warn, listed
from sandboxd.workflows.keys import check_known, drop, mapping
from sandboxd.workflows.source import texts

DEFAULTS = {"max-ai-credits": 1000, "max-daily-ai-credits": 5000, "max-turns": 500}
TIMEOUT_MINUTES = 20
_LATER = object()
_FROM_SANDBOX = {"mount": "mounts", "memory": "memory"}


def make(keys: Json, engine: Engine, for_tools: variables.Variables, warn: Warn) -> Json:
    """All but its safe-outputs. Raises Invalid."""
    jail = reach.sandbox(keys.get("sandbox"), warn)
    network = reach.network(keys.get("network"), engine.hosts, warn)
    if ports := [*jail.pop("ports", ()), *reach.service_ports(mapping(keys, "services"), warn)]:
        network["allow-host-ports"] = [*network.get("allow-host-ports", ()), *ports]
    made = {
        "llm": [engine.provider],
        "models": _models(keys, warn),
        **_budgets({"max-turns": engine.max_turns} | {key: keys[key] for key in keys if keys[key] is not None}, warn),
        "timeout": f"{timeout_minutes(keys)}m",
        "network": network | {"allowed": [*dict.fromkeys([*network["allowed"], *reach.browser_hosts(keys, warn)])]},
        **jail,
        "tools": tools.tools(keys, for_tools, warn),
        **{
            key: tools.entries(keys, key, network["allowed"], for_tools, warn) for key in ("mcp-servers", "mcp-scripts")
        },
        "enclaves": keys.get("enclaves"),
        lease.KEY: lease.read(keys.get(lease.KEY)),
    }
    for at, _ in texts(made["enclaves"], ("enclaves",)):
        if at[2:4] == ("agent", "github"):
            raise Invalid(at[:4], "an enclave's agent reads only its repositories' files; remove this")
    if made["enclaves"] and "GH_TOKEN" not in mapping(keys, "env"):  # the job's own reads no other private repository
        for_tools.named["GH_TOKEN"] = f"${{{{ secrets.{TOKEN_VARIABLES[0]} }}}}"
    excluded, taken = keys.get("excluded-env") or [], [*engine.secrets, *for_tools.named]
    taken += (provider.usual_key for provider in PROVIDERS.values())
    made["env"] = variables.for_the_agent(mapping(keys, "env"), excluded, taken, keys.get("strict", True), warn)
    return {key: value for key, value in made.items() if value or value == 0}


def timeout_minutes(keys: Json) -> int | str:
    given = TIMEOUT_MINUTES if keys.get("timeout-minutes") is None else keys["timeout-minutes"]
    if _is_expression(given):
        return str(given)
    if not re.fullmatch("[0-9]{1,5}", str(given)) or not 0 < int(given) <= 7200:
        raise Invalid(("timeout-minutes",), "expected a whole number from 1 to 7200, or an expression")
    return int(given)


def _is_expression(value: object) -> bool:
    return isinstance(value, str) and value.startswith("${{") and value.endswith("}}")


def _budgets(keys: Json, warn: Warn) -> Json:
    made = {}
    for key, default in DEFAULTS.items():
        if isinstance(given := keys.get(key), dict):
            given, why = dict(given), "spend is counted on the runner, not through GitHub"
            drop(given, (key,), warn, dict.fromkeys(("continue-on-error", "backend"), why), {})
            check_known(given, (key,), "value")
            given = given.get("value")
        amount = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,6})?)([km]?)", str(given).lower().replace("_", ""))
        if given is None or _is_expression(given):
            made[key] = default if given is None else given
        elif amount and (number := float(amount[1]) * {"": 1, "k": 1000, "m": 1_000_000}[amount[2]]):
            made[key] = int(number) if number.is_integer() else number
        elif not re.fullmatch("-[1-9][0-9]*", str(given)):
            raise Invalid((key,), "expected a positive number such as 500 or 2K, or -1 for no limit")
        elif key == "max-ai-credits":  # or the run would get sandboxd's own default
            made[key] = NO_CAP
    return made


def _models(keys: Json, warn: Warn) -> Json:
    models = mapping(keys, "models")
    priced = dict.fromkeys(("providers", "default-ai-credits-pricing"), "prices are the operator's to set")
    drop(models, ("models",), warn, priced, {})
    check_known(models, ("models",), "allowed", "blocked", "aliases")
    return {key: value if key == "aliases" else listed(value) for key, value in models.items()}


class Needs(NamedTuple):
    writing: dict[str, str]  # permissions
    jobs: set[str]
    keys: dict[str, str]  # of providers other than the engine's, each variable with its expression


def check(policy: Json) -> Needs:
    """As far as its expressions allow. Raises Invalid."""
    named = set()
    for at, text in texts(policy):
        at = ("timeout-minutes",) if at == ("timeout",) else at
        variables.check_early(text, at)
        named |= {path.split(".")[1] for path in variables.paths_in(text, at) if path.startswith("needs.")}
    # A tool's settings are mostly free text, in which an expression passes as it is.
    known = {key: deepcopy(each) if key.startswith("mcp-") else _known(each) for key, each in policy.items()}
    if lease.KEY in known:  # whose name may be an expression
        known[lease.KEY] = {"name": "later"} | known[lease.KEY]
    try:
        settings = respell({key: each for key, each in known.items() if each is not _LATER})
        run = convert(settings, Policy)
    except Invalid as error:
        if key := _FROM_SANDBOX.get(str(error.location[0]) if error.location else ""):
            raise Invalid(("sandbox", "agent", key, *error.location[1:]), error.problem) from None
        raise
    for key in ("mcp-servers", "mcp-scripts"):
        for name, entry in settings.get(key, {}).items():
            if tool_file.spells_out_a_secret({key: {name: entry}}):
                fix = "keep it in a secret, and write ${{ secrets.NAME }}"
                raise Invalid((key, name), f"the agent can read this file, and this holds a credential; {fix}")
    writes = None if run.safe_outputs is None else outputs.parse(run.safe_outputs)
    others = {*_providers(run, writes)} - {run.llm[0].name}
    keys = {key: f"${{{{ secrets.{key} }}}}" for key in sorted(PROVIDERS[name].usual_key for name in others)}
    return Needs(dict.fromkeys(writes.permissions if writes else (), "write"), named - {"activation"}, keys)


def _providers(run: Policy, writes: outputs.Settings | None) -> Iterator[str]:
    """Those of the detector, of rubrics and of enclaves. Each uses the engine's if it can."""
    choices = [
        [agent.llm.name] if agent.llm else [agent.profile] if agent.profile else [*SPOKEN[agent.engine]]
        for agent in (each.agent for each in run.enclaves)
        if agent
    ]
    choices += [[each.llm.name] for each in writes.general.checks.values() if each.llm] if writes else []
    if (detection := writes and writes.detection) and (detection.llm or detection.chosen.id):
        choices.append([detection.llm.name] if detection.llm else [*ENGINES[detection.chosen.id or ""]])
    return (names[0] for names in choices if run.llm[0].name not in names)


def _known(value: Any) -> Any:
    """Without what only a run can work out. That is checked when it starts."""
    if isinstance(value, dict):
        return {key: known for key, each in value.items() if (known := _known(each)) is not _LATER}
    if isinstance(value, list):
        items = [known for each in value if (known := _known(each)) is not _LATER]
        return _LATER if value and not items else items
    return _LATER if isinstance(value, str) and "${{" in value else value
