"""The credentials that the firewall adds, and the placeholders that stand for them in the jail."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from firewall import policy as firewall
from firewall.names import parse_authority
from firewall.rules import TLS_PORT
from sandboxd.policy.canaries import Canaries
from sandboxd.policy.environment import MIN_SECRET_LENGTH
from sandboxd.policy.model import Invalid, Policy
from sandboxd.policy.network_model import Credential

MAX_SECRET_LENGTH = 8192

_GITHUB_HOST = re.compile(r"(.*\.)?(github\.com|githubusercontent\.com|ghcr\.io|ghe\.com)")
_GITHUB_TOKEN = re.compile(r"gh[pousr]_|github_pat_")
_GITHUB_VARIABLE = re.compile(r"(GH|GITHUB)(_ENTERPRISE)?_TOKEN")
# Clients check the shape of a token. These beginnings are their issuers', and no part of the secret.
_PREFIXES = "ghp_ gho_ ghu_ ghs_ github_pat_ glpat- npm_ pypi- hf_ xoxb- xoxp- dckr_pat_ sk-".split()


def injected(policy: Policy, environment: Mapping[str, str]) -> list[firewall.Credential]:
    chosen: dict[tuple[str, int, str], firewall.Credential] = {}
    for number, entry in enumerate(policy.credentials):
        try:
            credential = _resolve(entry, environment)
            place = credential.host, credential.port, credential.header.lower()
            if chosen.setdefault(place, credential) != credential:
                raise ValueError(f"{credential.host} already has a credential in its {credential.header} header")
        except ValueError as error:
            raise Invalid(("policy", "credentials", number), str(error)) from None
    return list(chosen.values())


def _resolve(entry: Credential, environment: Mapping[str, str]) -> firewall.Credential:
    variable = str(entry.variable)
    secret = environment.get(variable, "").strip()  # a pasted secret often ends in a newline
    if not secret:
        raise ValueError(f"{variable} is not set (under sudo, add --preserve-env=HOME,{variable})")
    if not re.fullmatch(rf"(\w{{1,20}} )?[!-~]{{{MIN_SECRET_LENGTH},{MAX_SECRET_LENGTH}}}", secret, re.ASCII):
        raise ValueError(f"{variable} must be {MIN_SECRET_LENGTH} to {MAX_SECRET_LENGTH} plain characters")
    host, port = parse_authority(entry.host)
    if entry.writes and _is_for_github(host, variable, secret, environment):
        raise ValueError("a credential for GitHub only ever reads; drop `writes`")
    details = (str(entry.header), entry.scheme and str(entry.scheme), entry.user and str(entry.user), entry.writes)
    return firewall.Credential(host, port or TLS_PORT, variable, secret, *details)


def _is_for_github(host: str, variable: str, secret: str, environment: Mapping[str, str]) -> bool:
    servers = (environment.get(name, "").lower() for name in ("GITHUB_SERVER_URL", "GITHUB_API_URL", "GH_HOST"))
    own = (urlsplit(server if "://" in server else f"//{server}").hostname for server in servers)
    return bool(
        _GITHUB_HOST.fullmatch(host)
        or any(server and f".{host}".endswith(f".{server}") for server in own)
        or _GITHUB_TOKEN.search(secret)
        or _GITHUB_VARIABLE.fullmatch(variable)
    )


def placeholders(credentials: list[firewall.Credential], canaries: Canaries) -> dict[str, str]:
    def stand_in(credential: firewall.Credential) -> str:
        prefix = next((prefix for prefix in _PREFIXES if credential.secret.startswith(prefix)), "")
        return f"{prefix}sandboxdplaceholder0{canaries.mint(credential.canary)}"  # after ghp_ or npm_, the usual 36

    return {credential.variable: stand_in(credential) for credential in credentials}
