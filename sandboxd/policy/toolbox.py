"""A policy's tools, turned into what the gateway serves and the jobs that the daemon confines for it. No I/O."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from firewall.names import parse_host
from proxy.mcp import launcher
from proxy.mcp.flow import Flow, output_sink
from proxy.mcp.github.rules import GitHubRules
from proxy.mcp.guard import Denied
from proxy.mcp.policy import ENCLAVE, GITHUB, OUTPUTS, SCRIPTS, Remote, Script, Server
from sandboxd.errors import Refusal
from sandboxd.policy import github
from sandboxd.policy.canaries import Canaries
from sandboxd.policy.enclave_model import withheld
from sandboxd.policy.model import Policy, convert, plain
from sandboxd.policy.network_model import Network
from sandboxd.policy.templates import Templates, named_words
from sandboxd.policy.tool_model import Confined, McpScript, McpServer
from sandboxd.policy.values import CappedTool, Mount, Text

GITHUB_KEY = "tools.github"
GH_PLACEHOLDER = "the placeholder for gh"


class Job(Struct, frozen=True):
    """With an image, the command is what follows the entry point."""

    asked: Confined
    command: list[str]
    env: dict[str, str]
    mounts: list[Mount]
    image: str | None = None
    entrypoint: str | None = None


class Outputs(Struct, frozen=True):
    """What the rest of a run needs to know of `safe-outputs`."""

    briefing: dict[str, Any]  # for its server
    commands: dict[str, list[str]]  # the jobs that it may have run in the agent's jail
    repositories: list[str]
    visibility: Literal["public", "private"] | None
    needs_transcripts: bool


@contextmanager
def about(key: str) -> Iterator[None]:
    """Says which tool a refusal is about."""
    try:
        yield
    except (Refusal, ValueError) as error:
        raise Refusal(f"{key}: {getattr(error, 'problem', error)}") from None


class Toolbox:
    def __init__(
        self,
        policy: Policy,
        callers: Mapping[str, str],
        canaries: Canaries,
        has_github_binary: bool,
        outputs: Outputs | None = None,
    ) -> None:
        self.servers: list[Server] = []
        self.jobs: dict[str, Job] = {}  # by the policy's key
        self.dialled: list[str] = []  # the URLs that the gateway itself reaches
        self.github: GitHubRules | None = None
        self.variables: dict[str, str] = {}  # for the agent's jail, as are the files
        self.home_files: dict[str, str] = {}
        self._policy, self._tools = policy, policy.tools
        self._templates = Templates(callers, {each.name for each in policy.env if each.value is None})
        self.secrets = self._templates.secrets
        for name, asked in policy.mcp_servers.items():
            with about(key := f"mcp-servers.{name}"):
                self._add_server(name, key, asked)
        if policy.mcp_scripts:
            self._add_scripts(policy.mcp_scripts)
        if policy.tools.github:
            with about(GITHUB_KEY):
                self._add_github(policy.tools.github, callers, canaries, has_github_binary)
        for name in [OUTPUTS] * bool(outputs) + [ENCLAVE] * bool(policy.enclaves):
            self.servers.append(Server(name=name, timeout=0, startup_timeout=0))  # it keeps its own time
        self.flow = self._flow(outputs)
        names, wanted = [server.name for server in self.servers], self._tools.cli_proxy
        self.commands = wanted if isinstance(wanted, list) else names * wanted
        _check_among(self.commands, names, "tools.cli-proxy")
        self.commands = [*self.commands, *[OUTPUTS] * bool(outputs)]

    def __bool__(self) -> bool:
        return bool(self.servers or self.github)

    def _add_server(self, name: str, key: str, asked: McpServer) -> None:
        fill, remote = self._templates.fill, None
        if asked.url:
            headers = {name: fill(name, text).strip() for name, text in asked.headers.items()}
            if not all(value.isascii() and value.isprintable() for value in headers.values()):
                raise Refusal("headers: a value must be one line of plain characters")
            transport = "sse" if asked.type == "sse" else "http" if asked.type else None
            remote = Remote(_checked_url(fill("url", asked.url)), headers, transport)  # type: ignore[arg-type]
            self.dialled.append(remote.url)
        else:
            program = [asked.command] if asked.command else []
            self._add_job(key, asked, [*program, *asked.args, *asked.entrypoint_args], asked.image, asked.entrypoint)
        tools = [each if isinstance(each, CappedTool) else CappedTool(each) for each in asked.allowed or ()]
        patterns = [each.name for each in tools]
        server = Server(
            name=name,
            job=None if remote else key,
            remote=remote,
            allowed=None if asked.allowed is None or "*" in patterns else patterns,
            max_calls=asked.max_calls,
            max_calls_by_tool={each.name: each.max_calls for each in tools if each.max_calls is not None},
            timeout=(asked.timeout or self._tools.timeout).seconds,
            startup_timeout=(asked.startup_timeout or self._tools.startup_timeout).seconds,
            required=asked.required,
        )
        self.servers.append(server)

    def _add_job(
        self, key: str, asked: Confined, words: list[Text], image: str | None = None, entrypoint: str | None = None
    ) -> None:
        fill = self._templates.fill
        env = {name: fill(name, text) for name, text in asked.env.items()}
        command = [fill(name, word, env) for name, word in named_words(words)]
        mounts = [Mount.parse(fill("mounts", text)) for text in asked.mounts]
        self.jobs[key] = Job(asked, command, env, mounts, plain(image), plain(entrypoint))

    def _add_scripts(self, asked: Mapping[str, McpScript]) -> None:
        scripts = []
        for name, each in asked.items():
            with about(key := f"mcp-scripts.{name}"):
                self._add_job(key, each, [])
                self.jobs[key].command.extend(launcher.COMMAND)
                source, seconds = getattr(each, each.language), (each.timeout or self._tools.timeout).seconds
                self._templates.note_literals("script", source)
                if re.search(r"\$\{\{\s*(secrets|inputs|github|env|vars|steps|needs)\.", source):
                    raise Refusal("an expression in a script would become its text; set a variable in `env` instead")
                scripts.append(Script(name, key, each.description, each.schema, each.language, source, seconds))
        server = Server(
            name=SCRIPTS,
            scripts=scripts,
            max_calls_by_tool={name: each.max_calls for name, each in asked.items() if each.max_calls is not None},
            timeout=max(each.timeout for each in scripts),
            startup_timeout=self._tools.startup_timeout.seconds,
        )
        self.servers.append(server)

    def _add_github(
        self, asked: github.GitHubTools, callers: Mapping[str, str], canaries: Canaries, has_binary: bool
    ) -> None:
        usual = next((f"${{{name}}}" for name in github.TOKEN_VARIABLES if callers.get(name, "").strip()), None)
        if not (template := asked.github_token or usual):
            raise Refusal("it needs a token: set GITHUB_TOKEN (under sudo, add --preserve-env=HOME,GITHUB_TOKEN)")
        token = self._templates.fill("github-token", template).strip()
        placeholder = f"ghs_sandboxdplaceholder0{canaries.mint(GH_PLACEHOLDER)}"
        setup = github.set_up(asked, callers, token, placeholder, has_binary)
        self.github = replace(setup.rules, withheld_repos=tuple(withheld(self._policy.enclaves)))
        self.variables, self.home_files = setup.variables, setup.home_files
        self.dialled += (f"https://{host.lstrip('=*.')}" for host in setup.hosts)
        if setup.server:
            self._add_server(GITHUB, GITHUB_KEY, convert(setup.server | {"allowed": plain(asked.allowed)}, McpServer))

    def _is_like_agent(self, key: str) -> bool:
        """With the agent's own rules and no secret, a tool can send nothing that the agent could not."""
        if not (job := self.jobs.get(key)) or job.asked.credentials or job.mounts:
            return False
        given = " ".join([*job.command, *job.env.values(), str(plain(job.asked))])
        has_secret = any(secret in given for secret in self.secrets)
        return not has_secret and job.asked.network == Network(allowed=self._policy.network.allowed)

    def _flow(self, outputs: Outputs | None) -> Flow:
        policy = self._policy
        tools = [(name, f"mcp-servers.{name}", each) for name, each in policy.mcp_servers.items()]
        labelled: list[tuple[str, str, Confined]] = [
            *tools,
            *((SCRIPTS, f"mcp-scripts.{name}", each) for name, each in policy.mcp_scripts.items()),
        ]
        sinks = [
            f"{key}, which " + ("is public" if each.visibility else "is public unless it says `visibility: private`")
            for _, key, each in labelled
            if each.visibility == "public"
            or (each.reaches_out and not each.visibility and not self._is_like_agent(key))
        ]
        sinks += (f"{each.host}, with the credential {each.variable}" for each in policy.credentials if each.writes)
        repositories = outputs.repositories if outputs and outputs.visibility != "private" else []
        if outputs and (outputs.visibility or not self.github):  # or else the gateway asks GitHub
            sinks, repositories = [*sinks, *map(output_sink, repositories)], []
        names = [GITHUB, *(server.name for server in self.servers)]
        lifted = names if policy.private_to_public_flows == "allow" else policy.private_to_public_flows
        _check_among(lifted, names, "private-to-public-flows")
        sources = [name for name, _, each in labelled if each.visibility == "private" and name not in lifted]
        try:
            (flow := Flow(sinks, sources, GITHUB in lifted, repositories)).check()
        except Denied as denial:
            raise Refusal(str(denial)) from None
        return flow


def _check_among(asked: list[str], names: list[str], key: str) -> None:
    for name in asked:
        if name not in names:
            raise Refusal(f"{key}: this run has no server {name[:40]!r}; it has {', '.join(names) or 'none'}")


def _checked_url(text: str) -> str:
    url = urlsplit(text)
    is_plain = re.fullmatch(r"[!-~]{1,8192}", text) and "@" not in url.netloc
    if not is_plain or url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise Refusal("url: expected http(s)://HOST[:PORT][/PATH]; a password goes in `headers`")
    parse_host(url.hostname)
    return text
