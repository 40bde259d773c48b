"""What the commands that need no daemon take from a policy."""

from collections.abc import Mapping
from dataclasses import dataclass

from sandboxd.errors import Refusal
from sandboxd.outputs.context import read_trigger
from sandboxd.outputs.settings import KEY, Settings, parse
from sandboxd.policy.domains import Domains
from sandboxd.policy.ecosystem_hosts import HOSTS
from sandboxd.policy.file import line_in, read_policy
from sandboxd.policy.model import Invalid, Policy, convert, plain
from sandboxd.policy.network_model import Network


@dataclass(frozen=True)
class OutputsPolicy:
    path: str
    run: Policy
    settings: Settings
    hosts: list[str]


def link_hosts(network: Network, settings: Settings) -> list[str]:
    """The same on every machine, so with none of its registries, and none of its operator's lists. Raises Invalid."""
    try:
        own = Domains(Network(allowed=settings.general.allowed_domains), {}, {}).allowed
    except Invalid as error:
        raise Invalid((KEY, "allowed-domains", *error.location[3:]), error.problem) from None
    known = [rule for rule in network.allowed if "." in rule or rule.lower() in HOSTS]
    return [*own, *Domains(Network(allowed=known), {}, {}).allowed]


def read_outputs_policy(path: str) -> OutputsPolicy:
    run = convert(read_policy(path), Policy)
    if run.safe_outputs is None:
        raise Refusal(f"{path} has no `{KEY}`, so it allows no output; add that key")
    try:
        settings = parse(run.safe_outputs)
        return OutputsPolicy(path, run, settings, link_hosts(run.network, settings))
    except Invalid as error:
        location = error.location[error.location[:1] == ("policy",) :]
        raise Refusal(f"{path}:{line_in(path, location)}: {Invalid(location, error.problem)}") from None


def describe_trigger(environment: Mapping[str, str]) -> object:
    """For a run's request, since the daemon opens no file of the caller's."""
    return plain(read_trigger(environment))
