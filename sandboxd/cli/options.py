"""The options of `run`: one table for the quick parser, for click, and for the policy that they spell."""

from sandboxd.errors import Refusal

Settings = dict[str, list[str]]  # each option given, with its values in order


class Option:
    """`kind` is "flag", "value", "many" (repeatable) or "commas" (repeatable, and split at commas)."""

    def __init__(self, name: str, kind: str, metavar: str, help: str, key: str | None = None) -> None:
        self.name, self.kind, self.metavar, self.help = name, kind, metavar, help
        self.key = name if key is None else key  # in the policy; empty if it is no part of that


SECTIONS = {
    "General": (
        Option(
            "policy", "value", "FILE", "Read a policy from YAML. Flags add to its lists and replace its values.", ""
        ),
        Option("dry-run", "flag", "", "Print the mounts, rules and variables; run nothing.", ""),
        Option("audit-dir", "value", "DIR", "Copy the record here: events.jsonl, result.json and any proposals."),
    ),
    "Files": (
        Option("workspace", "value", "DIR", "The directory to work on. Default: the current one."),
        Option("workdir", "value", "DIR", "Start the command here. Default: the current directory, or the workspace."),
        Option("stage", "flag", "", "Keep the changes for `sandboxd apply`. Default: apply them at the end."),
        Option("live", "flag", "", "Write to the workspace directly, not to a copy."),
        Option(
            "mount",
            "many",
            "SRC[:DST][:ro|rw|copy]",
            "Show a host path. Read-only unless :rw, or :copy, whose writes are lost.",
        ),
        Option("hide", "many", "PATH", "Hide a host path, in the workspace too."),
        Option("device", "many", "PATH", "Grant a device, such as /dev/nvidia*, if the operator allows.", "devices"),
    ),
    "Variables": (
        Option("env", "many", "NAME[=VALUE]", "Pass or set a variable."),
        Option("env-all", "flag", "", "Pass every variable but credentials."),
        Option("exclude-env", "commas", "A,B", "Keep these variables out, whatever passes them."),
    ),
    "Network (nothing is reachable unless allowed)": (
        Option(
            "allow-domains",
            "commas",
            "A,B",
            "Allow a.com, *.a.com, =a.com, a.com:PORT, or an ecosystem such as python.",
            "network.allowed",
        ),
        Option("block-domains", "commas", "A,B", "Refuse these, whatever is allowed.", "network.blocked"),
        Option(
            "allow-urls",
            "commas",
            "A,B",
            "Allow only these requests to their hosts, as in 'READ https://github.com/org/repo.git/*'.",
            "network.allow-urls",
        ),
        Option(
            "credential",
            "many",
            "VARIABLE@HOST[,KEY=VALUE]",
            "Add this variable to reads from that host; the jail gets a placeholder.",
            "credentials",
        ),
        Option(
            "allow-addresses",
            "commas",
            "CIDR,...",
            "Let allowed names lead to these private addresses.",
            "network.allow-addresses",
        ),
        Option(
            "dns-servers", "commas", "IP,...", "Resolve with these. Default: as the host does.", "network.dns-servers"
        ),
        Option(
            "allow-host-ports",
            "commas",
            "N,...",
            "Reach these ports of the host's localhost.",
            "network.allow-host-ports",
        ),
        Option(
            "host-gateway-ports",
            "commas",
            "N,N-M",
            "Reach these ports of the host, as host.docker.internal only.",
            "network.host-gateway-ports",
        ),
        Option(
            "allow-containers", "commas", "A,B", "Reach these running Docker containers by name.", "network.containers"
        ),
        Option(
            "upstream-proxy",
            "value",
            "URL",
            "Leave through this proxy. Default: HTTPS_PROXY.",
            "network.upstream-proxy",
        ),
    ),
    "Models": (
        Option(
            "llm",
            "many",
            "PROVIDER[=BASE_URL]",
            "Offer a provider, such as anthropic, openai, gemini or copilot. Its key is read from the usual variable, "
            "such as ANTHROPIC_API_KEY, and stays outside the jail.",
        ),
        Option("llm-auth-header", "many", "PROVIDER=HEADER", "Send the bare key in this header.", "llm-auth-headers"),
        Option("max-ai-credits", "value", "N", "Cap the run's spend, in US cents. Default: 10000."),
        Option("max-daily-ai-credits", "value", "N", "Cap the spend of all runs with this budget key, over 24 hours."),
        Option("budget-key", "value", "KEY", "Whose daily budget this is. Default: the workflow's."),
        Option("max-turns", "value", "N", "Cap the run's model calls."),
        Option("max-cache-misses", "value", "N", "Stop after this many replies in a row that read no cached prompt."),
        Option("max-permission-denied", "value", "N", "Stop after the provider has answered 401 or 403 this often."),
        Option("budget-warnings", "flag", "", "Tell the model when the run's time or credits are nearly used up."),
        Option("rate-limit-rpm", "value", "N", "Bound model requests a minute."),
        Option("rate-limit-rph", "value", "N", "Bound model requests an hour."),
        Option("rate-limit-bytes-pm", "value", "50M", "Bound the bytes of model requests a minute."),
        Option("allow-models", "commas", "A,B", "Allow only these models. * matches anything.", "models.allowed"),
        Option("block-models", "commas", "A,B", "Refuse these models.", "models.blocked"),
        Option("model-alias", "many", "NAME=MODEL", "Use MODEL when the agent asks for NAME.", "models.aliases"),
        Option("allow-provider-tools", "commas", "A,B", "Grant web-search, web-fetch, mcp, code, urls or other."),
        Option("transcripts", "flag", "", "Record whole model requests and replies."),
    ),
    "Taking turns": (
        Option("lease", "value", "NAME", "Run only while holding this lease, such as acme/app#12.", "lease.name"),
        Option(
            "if-held",
            "value",
            "wait|skip",
            "When another run holds the lease. Default: wait. A skipped run exits 75.",
            "lease.if-held",
        ),
        Option("max-wait", "value", "TIME", "How long to wait for the lease. Default: 1h.", "lease.max-wait"),
    ),
    "Limits": (
        Option("timeout", "value", "10m", "End the run after this long. Default: 6h."),
        Option("memory", "value", "2G", "Bound memory. Default: 80% of the machine's."),
        Option("cpus", "value", "1.5", "Bound CPU time, in cores. Default: no bound."),
        Option("pids", "value", "N", "Bound processes and threads. Default: 8192."),
        Option("disk", "value", "20G", "Bound what the jail writes. Default: 20G."),
    ),
}
OPTIONS = {option.name: option for section in SECTIONS.values() for option in section}


def parse_run(words: list[str]) -> tuple[Settings, list[str]] | None:
    """The settings and the command. None leaves help and every mistake to click."""
    settings: Settings = {}
    at = 0
    while at < len(words) and words[at].startswith("-"):
        word, at = words[at], at + 1
        if word == "--":
            break
        name, equals, value = word.partition("=")
        option = OPTIONS.get(name[2:]) if name.startswith("--") else None
        if not option or (option.kind == "flag" and equals):
            return None
        if option.kind != "flag" and not equals:
            if at == len(words):
                return None
            value, at = words[at], at + 1
        settings.setdefault(option.name, []).append(value)
    return (settings, words[at:]) if words[at:] else None


def add_to_policy(policy: dict[str, object], settings: Settings) -> None:
    for name, values in settings.items():
        option = OPTIONS[name]
        if not option.key:
            continue
        section, _, key = option.key.rpartition(".")
        place = policy.setdefault(section, {}) if section else policy
        assert isinstance(place, dict)
        if option.kind == "commas":
            values = [part.strip() for value in values for part in value.split(",") if part.strip()]
        if option.kind in ("many", "commas"):
            place[key] = [*place.get(key, ()), *(map(_credential, values) if name == "credential" else values)]
        else:
            place[key] = option.kind == "flag" or values[-1]


def hides_a_value(settings: Settings, policy: dict[str, object]) -> bool:
    """Whether a flag would do more to what the policy has than add to a list."""
    for option in map(OPTIONS.__getitem__, settings):
        section, _, key = option.key.rpartition(".")
        if not isinstance(place := policy.get(section, {}) if section else policy, dict):
            return True
        if key in place and not (isinstance(place[key], list) and option.kind in ("many", "commas")):
            return True
    return False


def _credential(text: str) -> dict[str, str]:
    first, *others = text.split(",")
    variable, _, host = first.partition("@")
    if not host:
        raise Refusal("--credential takes VARIABLE@HOST, as in GH_TOKEN@github.com")
    details = (other.strip().partition("=") for other in others)
    return {"variable": variable, "host": host} | {key: value if equals else "true" for key, equals, value in details}


def flag_for(location: list[str | int]) -> str | None:
    """The flag that sets the value at this place in a request."""
    key = ".".join(part for part in location[1:] if isinstance(part, str))
    return next(
        (f"--{option.name}" for option in OPTIONS.values() if option.key and f"{key}.".startswith(f"{option.key}.")),
        None,
    )
