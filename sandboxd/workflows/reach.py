"""The keys `network`, `sandbox` and `services`: what the agent's jail can reach."""

import re
from typing import Any

from sandboxd.policy.domains import Domains
from sandboxd.policy.model import Invalid, Location, convert_at
from sandboxd.policy.network_model import Network
from sandboxd.workflows.agent.settings import BROWSER_HOSTS
from sandboxd.workflows.basics import Json, Warn, listed
from sandboxd.workflows.keys import check_known, drop, mapping

_ALWAYS = "the agent always runs in a jail, behind the firewall; remove this, and list its hosts in network.allowed"
_OURS = "the jail and its firewall are sandboxd's own"
_ENGINES = ("copilot", "claude", "codex", "gemini")
_THE_HOST = ("localhost", "127.0.0.1", "::1", "host.docker.internal")
_LOOPBACK = re.compile(r"(https?://)?(localhost|127\.0\.0\.1|\[::1\])(:([0-9]+|\*))?/?")
_BY_PORT = (("network", "allowed"), ("network", "blocked"), ("tools", "playwright"))  # where a scheme narrows a rule
_REFUSED = {
    "allowed-input": "a caller cannot add hosts; list them in network.allowed",
    "hosted-web": "a provider's own search cannot be narrowed; remove this, and turn it on or off in tools.web-search",
}
_JAILS = ("awf", "default", "srt", "sandbox-runtime")


def network(given: Any, engine_hosts: list[str], warn: Warn) -> Json:
    if given == {}:
        return {"allowed": []}
    if isinstance(given, str) and given != "defaults":
        raise Invalid(("network",), "expected `defaults`, `{}` for nothing, or a list under `allowed`")
    keys = dict(given) if isinstance(given, dict) else {}
    drop(keys, ("network",), warn, {}, _REFUSED)
    urls = _firewall(keys.pop("firewall", True), warn)
    keys.setdefault("allowed", ["defaults"])
    made: Json = {key: value if key == "upstream-proxy" else listed(value) for key, value in keys.items()}
    made |= {"allow-urls": [*made.get("allow-urls", ()), *urls]} if urls else {}
    convert_at(("network",), made, Network)
    for key in made.keys() & {"allowed", "blocked"}:
        made[key] = rules(made[key], ("network", key), warn)
    made["allowed"] = [*dict.fromkeys([*made["allowed"], *engine_hosts])]
    return made


def browser_hosts(keys: Json, warn: Warn) -> list[str]:
    """The browser is in the agent's jail, so what it may reach, the agent may."""
    given: Any = mapping(keys, "tools").get("playwright")
    made = []
    for key in (key for key in BROWSER_HOSTS if isinstance(given, dict) and key in given):
        at, entries = ("tools", "playwright", key), listed(given[key])
        hosts = rules(["localhost" if _LOOPBACK.fullmatch(str(each)) else each for each in entries], at, warn)
        if hosts and keys.get("network") == {}:
            raise Invalid(at, "the browser shares the jail's network, and `network: {}` allows none; remove one")
        warn(at, "the browser and the agent share one allowlist, which these join; list them under network.allowed")
        made += hosts
    return made


def rules(entries: list[Any], at: Location, warn: Warn) -> list[str]:
    """In the firewall's spelling."""
    made = []
    for index, entry in enumerate(entries):
        if not isinstance(entry, str):
            raise Invalid((*at, index), "expected a domain, or an ecosystem such as python")
        if entry == "*":
            raise Invalid((*at, index), "no rule covers every host; name each, or an ecosystem such as python")
        if "${{" in entry:
            made.append(entry)
        elif entry in _ENGINES and at[-1] != "blocked":  # its provider is reached through the proxy
            continue
        elif entry in _THE_HOST:
            if entry == _THE_HOST[-1]:
                warn((*at, index), "ignored; a port in network.allow-host-ports is at localhost in the jail")
        else:
            made.append(_rule(entry, (*at, index)))
    return made


def _rule(entry: str, at: Location) -> str:
    if found := re.fullmatch(r"http(s?)://([^/]+?)(:[0-9]+)?/?", entry):
        entry = found[2] + (found[3] or (":443" if found[1] else ":80") * (at[:2] in _BY_PORT))
    try:
        Domains(Network(allowed=[entry]), {}, {})
    except Invalid as error:
        raise Invalid(at, error.problem.replace("--allow-urls", "network.allow-urls")) from None
    return entry


def _firewall(given: object, warn: Warn) -> list[Any]:
    """The URLs that it allows."""
    at = ("network", "firewall")
    if given is False or given == "disable":
        raise Invalid(at, _ALWAYS)
    keys = dict(given) if isinstance(given, dict) else {}
    ignored = dict.fromkeys(("version", "log-level", "log_level", "cleanup-script"), _OURS)
    drop(keys, at, warn, ignored, {"args": "no option is passed on; use the keys of `network`"})
    check_known(keys, at, "allow-urls", "ssl-bump")
    return listed(keys.get("allow-urls"))


def sandbox(given: Any, warn: Warn) -> Json:
    """The keys of a policy that it stands for."""
    keys = dict(given) if isinstance(given, dict) else {"agent": given}
    refused = dict.fromkeys(("config", "args", "command", "env"), f"{_OURS}; remove this key")
    drop(keys, ("sandbox",), warn, {"mcp": "the gateway is sandboxd's own"}, refused)
    check_known(keys, ("sandbox",), "agent", "type")
    at, agent = ("sandbox", "agent"), keys.get("agent", keys.get("type"))
    if agent is False:
        raise Invalid(at, _ALWAYS)
    agent = dict(agent) if isinstance(agent, dict) else {"id": None if agent is True else agent}
    ignored = dict.fromkeys(("version", "sudo", "network-isolation", "legacy-security", "images", "platform"), _OURS)
    ignored |= dict.fromkeys(("model-fallback", "token-steering"), "the proxy changes no model and adds no text")
    drop(agent, at, warn, ignored, refused | {"targets": "name the provider's address in engine.api-target"})
    check_known(agent, at, "id", "type", "runtime", "mounts", "memory", "allow-host-ports")
    if agent.get("id", agent.get("type")) not in (None, *_JAILS):
        raise Invalid(at, "expected awf, which means sandboxd's jail")
    if agent.get("runtime") not in (None, "docker", "docker-sudo-iptables"):
        raise Invalid((*at, "runtime"), "a jail shares the runner's kernel; remove this, and use a runner that is a VM")
    made = {"mount": listed(agent.get("mounts")), "memory": agent.get("memory")}
    return {key: value for key, value in (made | {"ports": listed(agent.get("allow-host-ports"))}).items() if value}


def service_ports(services: Json, warn: Warn) -> list[int]:
    """Those of the host that service containers publish."""
    ports = []
    for name, service in services.items():
        if not isinstance(service, str) and not (isinstance(service, dict) and "image" in service):
            raise Invalid(("services", name), "a service needs an `image`")
        for index, entry in enumerate(listed(service.get("ports")) if isinstance(service, dict) else ()):
            if found := re.fullmatch(r"(?:[0-9.]+:)?([0-9]{1,5}):[0-9]+(?:/tcp)?", str(entry)):
                ports.append(int(found[1]))
            else:
                warn(("services", name, "ports", index), "the agent reaches only a fixed TCP port, as in 5432:5432")
    return ports
