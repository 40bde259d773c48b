"""Domains, URL rules and the host's ports."""

import re

from sandboxd.awf.call import Call
from sandboxd.awf.files import read_document, read_text
from sandboxd.errors import Refusal

HOST = "host.docker.internal"
DANGEROUS_PORTS = (
    *(22, 23, 25, 110, 143, 445, 1433, 1521, 3306, 3389, 5432, 5984, 6379, 6984, 8086, 8088, 9200, 9300),
    *(27017, 27018, 28017),
)
_DEVELOPMENT_PORTS = [3000, 3001, 4000, 4200, 5000, 5173, 8000, 8080, 8081, 8888, 9000, 9090]
_PORTS, _SERVICE_PORTS = "security.allowHostPorts", "security.allowHostServicePorts"
_LOOPBACK = ("127.0.0.1", "[::1]", "0.0.0.0")  # gh-aw lists these, and in a jail they are its own
_CERTIFICATES = "/run/awf/certs"


def translate(call: Call) -> None:
    settings = call.settings
    allowed = [*settings.get("network.allowDomains", ()), *_listed(settings.get("--allow-domains-file"))]
    allowed += (domain for path in settings.get("--ruleset-file", ()) for domain in _rule_set(path))
    blocked = [*settings.get("network.blockDomains", ()), *_listed(settings.get("--block-domains-file"))]
    rules = [*map(_rule, allowed)]
    local = [rule for rule in rules if _host(rule) == "localhost"]
    rules = [rule for rule in rules if _host(rule) not in ("localhost", HOST) and rule not in _LOOPBACK]
    blocks = [_rule(domain.rpartition("://")[2]) for domain in blocked]
    call.put("network.allowed", _with_inspection(call, rules))
    call.put("network.blocked", blocks)
    if ports := _host_ports(call, local):
        call.put("network.host-gateway-ports", ports)
    _lead_gh_to_its_proxy(call)


def _listed(path: str | None) -> list[str]:
    lines = read_text(path).splitlines() if path else ()
    return [part for line in lines for part in map(str.strip, line.partition("#")[0].split(",")) if part]


def _rule_set(path: str) -> list[str]:
    document = read_document(path)
    if not isinstance(document, dict) or document.get("version") != 1 or not isinstance(document.get("rules"), list):
        raise Refusal(f"{path}: a rule set has `version: 1` and a list of `rules`")
    domains = []
    for number, rule in enumerate(document["rules"], 1):
        domain, subdomains = (rule.get("domain"), rule.get("subdomains", True)) if isinstance(rule, dict) else (0, 0)
        if not isinstance(domain, str) or not isinstance(subdomains, bool):
            raise Refusal(f"{path}: rule {number} needs `domain: NAME`, and may have `subdomains: true` or `false`")
        scheme, mark, host = domain.strip().rpartition("://")
        domains.append(domain if subdomains or "*" in host else f"{scheme}{mark}={host.removeprefix('.')}")
    return domains


def _rule(domain: str) -> str:
    """The daemon checks the rest."""
    scheme, mark, host = domain.strip().lower().removesuffix("/").rpartition("://")
    host = host.removeprefix(".")
    if host.count(":") > 1 and "[" not in host:
        host = f"[{host}]"
    if "*" in host and (not host.strip("*.") or re.fullmatch(r"(\*\.){2,}[^.]*", host)):
        raise Refusal(f"{domain[:80]!r} would match nearly every host; name a domain, as in *.example.com")
    is_one_label = "." not in host and not host.startswith(("=", "[")) and "*" not in host  # and so no ecosystem
    return f"{scheme}{mark}{'=' * is_one_label}{host}"


def _host(rule: str) -> str:
    return rule.rpartition("://")[2].removeprefix("=").partition(":")[0]


def _with_inspection(call: Call, rules: list[str]) -> list[str]:
    """Adds the URL rules, and returns the rules for hosts that still stand."""
    urls: list[str] = call.settings.get("--allow-urls", [])
    if urls:
        hosts = {url.rpartition("://")[2].partition("/")[0].lower() for url in urls}
        if closed := [rule for rule in rules if "*" not in rule and _host(rule) not in hosts]:
            call.warn("--allow-urls", f"closes {', '.join(closed[:10])} but for those URLs, as in AWF")
        rules = [rule for rule in rules if "*" in rule]
    if call.settings.get("security.enableDlp"):
        urls = [*urls, *(url for rule in rules for url in _every_url(call, rule))]
        rules = []
    if urls:
        call.put("network.allow-urls", urls)
    return rules


def _every_url(call: Call, rule: str) -> list[str]:
    """A host that has a URL rule is searched for credentials."""
    scheme, _, host = rule.rpartition("://")
    if "*" in host.removeprefix("*."):
        raise call.settings.refusal("security.enableDlp", f"{rule} cannot be inspected; use only a leading `*.`")
    is_exact = host.startswith(("=", "*", "[")) or _host(rule).replace(".", "").isdigit()
    hosts = [host.removeprefix("=")] if is_exact else [host, f"*.{host}"]
    return [f"{each}://{name}/*" for each in ([scheme] if scheme else ["https", "http"]) for name in hosts]


def _host_ports(call: Call, local: list[str]) -> list[int | str]:
    """`local` are the rules that name localhost."""
    settings = call.settings
    is_legacy = settings.get("security.legacySecurity") or settings.get("security.securityMode") == "compat"
    services = settings.get(_SERVICE_PORTS, [])
    if services and not is_legacy:
        call.warn(_SERVICE_PORTS, "opens nothing without --legacy-security, as in AWF")
        services = []
    named = [port for rule in local if (port := rule.rpartition("://")[2].partition(":")[2])]
    is_open = settings.get("security.enableHostAccess") or len(named) < len(local) or services
    if settings.get(_PORTS) and not is_open and not local:
        raise settings.refusal(_PORTS, "this needs --enable-host-access")
    ports: list[int | str] = [80, 443] if is_open else []
    if len(named) < len(local) and not settings.get(_PORTS):
        ports += _DEVELOPMENT_PORTS
    ports += (_ports(text, settings.origins[_PORTS], DANGEROUS_PORTS) for text in settings.get(_PORTS, ()))
    ports += (_ports(text, "localhost", DANGEROUS_PORTS) for text in named)
    return [*ports, *(_ports(text, settings.origins[_SERVICE_PORTS]) for text in services)]


def _ports(text: str, origin: str, refused: tuple[int, ...] = ()) -> int | str:
    ends = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", text)
    first, last = (int(ends[1]), int(ends[2] or ends[1])) if ends else (0, 0)
    if not 0 < first <= last <= 65535:
        raise Refusal(f"{origin}: {text[:30]!r} is not a port, or a range such as 8000-8090")
    for port in refused:
        if first <= port <= last:
            fix = "name it in --allow-host-service-ports, with --legacy-security"
            raise Refusal(f"{origin}: port {port} is that of a database or a login; {fix}")
    return first if first == last else f"{first}-{last}"


def _lead_gh_to_its_proxy(call: Call) -> None:
    """gh-aw's proxy listens on the host's localhost, has a certificate for that name, and holds a token.

    It uses that token only for a client that sends none, so gh gets no placeholder.
    """
    name = "security.difcProxy.host"
    if not (address := call.settings.get(name)):
        return
    port = _ports(address.rpartition(":")[2] if ":" in address else "18443", call.settings.origins[name])
    call.put("network.allow-host-ports", [port])
    call.variables["GH_HOST"] = f"localhost:{port}"
    if repository := call.environment.get("GH_REPO") or call.environment.get("GITHUB_REPOSITORY"):
        call.variables["GH_REPO"] = repository
    if certificate := call.settings.get("security.difcProxy.caCert"):
        call.put("mount", [f"{certificate}:{_CERTIFICATES}/difc-proxy.crt:ro"])
        call.variables["SSL_CERT_DIR"] = f"{call.environment.get('SSL_CERT_DIR') or '/etc/ssl/certs'}:{_CERTIFICATES}"
