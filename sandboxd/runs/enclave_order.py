"""A policy's enclaves, turned into what their jails, their proxies and their depot are told. No I/O."""

import base64
import os
import secrets
from collections.abc import Mapping
from urllib.parse import quote, urlsplit

from msgspec.structs import replace

from firewall.names import Destination, parse_host
from proxy.llm.policy import ProxyPolicy, Upstream
from sandboxd.enclaves import layout
from sandboxd.errors import Refusal
from sandboxd.jail.protocol import LLM_PORT
from sandboxd.policy import github, services
from sandboxd.policy.canaries import Canaries
from sandboxd.policy.enclave_model import SPOKEN, Agent, Enclave, Repository, catalogue
from sandboxd.policy.engines import Engines
from sandboxd.policy.environment import DEFAULT_PATH
from sandboxd.policy.model import Policy
from sandboxd.policy.toolbox import about
from sandboxd.policy.upstreams import choose_upstreams
from sandboxd.policy.values import Duration, MemorySize, ModelProvider, Size
from sandboxd.runs.jail_order import Common

USUAL_CREDITS = 100  # for one question
# The time, memory, processes and scratch space of each kind.
_USUAL = {
    "script": (Duration("30"), MemorySize("512M"), 128, Size("64M")),
    "agent": (Duration("120"), MemorySize("2G"), 512, Size("1G")),
}


class EnclaveOrder:
    def __init__(self, common: Common, run: Policy, asked: Enclave) -> None:
        self.asked, self.agent, limit = asked, asked.agent, common.ceiling.limit
        timeout, memory, pids, scratch = _USUAL[asked.kind]
        self.seconds: float = (asked.timeout or timeout).seconds
        self.memory_bytes: int = limit("memory", asked.memory_limit, memory).bytes
        self.pids: int = limit("pids", asked.pids_limit, pids)
        self.cpus: float = limit("cpus", asked.cpu_limit, 1.0)
        self.scratch_bytes = (asked.tmpfs_limit or scratch).bytes
        self.variables, self.home_files = layout.VARIABLES, dict[str, str]()
        self.upstreams: list[Upstream] = []
        self.credits, self.max_calls = 0.0, asked.max_invocations
        if self.agent:
            self._order_models(common, run, self.agent)

    def _order_models(self, common: Common, run: Policy, agent: Agent) -> None:
        """Each question has a whole budget of its own, or what one spent would show in the next."""
        spoken = [agent.profile] if agent.profile else SPOKEN[agent.engine]
        limit, model = common.ceiling.limit, agent.model
        provider = agent.llm or next((each for each in run.llm if each.name in spoken), ModelProvider(spoken[0]))
        self.credits = limit("max_ai_credits", agent.max_ai_credits, USUAL_CREDITS)
        if (most := run.max_ai_credits) is not None:  # its own, or the operator's ceiling
            self.credits = min(self.credits, most)
            self.max_calls = min(self.max_calls, int(most / self.credits) if self.credits else 0)
        budgets = {"max_ai_credits": self.credits, "max_turns": limit("max_turns", agent.max_model_requests)}
        own = replace(run, llm=[provider], allow_provider_tools=[], max_daily_ai_credits=None, **budgets)
        self.upstreams = choose_upstreams(own, common.request.environment, common.operator, common.proxy)
        proxy = services.proxy_policy(own, self.upstreams, common.operator, None)
        capped = replace(proxy.budgets, tokens=agent.max_model_tokens)
        self._proxy = replace(proxy, budgets=capped, hides_key_usage=True)
        engines = Engines(self.upstreams, f"http://127.0.0.1:{LLM_PORT}", {"COPILOT_MODEL": str(model)}, Canaries(), {})
        self.variables, self.home_files = self.variables | engines.variables | {"HOME": layout.HOME}, engines.files

    def proxy(self) -> ProxyPolicy:
        return replace(self._proxy, salt=secrets.token_hex(16))


class EnclavesOrder:
    def __init__(self, common: Common, run: Policy) -> None:
        self.caller, self.repositories = common.caller.user, catalogue(run.enclaves)
        self._callers, self._proxy, self._cwd = common.request.environment, common.proxy, common.request.cwd
        entries = self._callers.get("PATH", DEFAULT_PATH).split(":")
        self.search_path = ":".join(os.path.join(self._cwd, each) for each in entries)  # it is searched from the depot
        with about("enclaves"):
            self.kinds = {each.kind: EnclaveOrder(common, run, each) for each in run.enclaves}
            self.token = self._choose_token(common, run)
        self.upstreams = [upstream for each in self.kinds.values() for upstream in each.upstreams]

    def url(self, repository: Repository) -> str:
        return f"{github.addresses(self._callers)[0]}/{repository.repo}.git"

    def git_variables(self, url: str) -> dict[str, str]:
        variables, parts = {"PATH": self.search_path}, urlsplit(url)
        if roots := self._callers.get("GIT_SSL_CAINFO"):
            variables["GIT_SSL_CAINFO"] = os.path.join(self._cwd, roots)
        elif roots := os.environ.get("SSL_CERT_FILE"):
            variables["GIT_SSL_CAINFO"] = os.path.abspath(roots)
        if (proxy := self._proxy) and proxy.carries(Destination(parse_host(parts.hostname or ""), parts.port or 443)):
            user = quote(base64.b64decode((proxy.authorization or "").removeprefix("Basic ")), safe=":")
            address = f"http{'s' * proxy.is_secure}://{user and user + '@'}{Destination(proxy.host, proxy.port)}"
            variables[f"{parts.scheme}_proxy"] = address
        return variables

    def _choose_token(self, common: Common, run: Policy) -> str | None:
        fetched = [each for each in self.repositories if not each.path and each.sensitivity != "sealed"]
        for repository in fetched:
            common.ceiling.check_remote(self.url(repository))
        if not (fetched and (name := _token_variable(self._callers))):
            return None
        token = self._callers[name].strip()
        common.held[token] = f"the value of {name}"
        if any(token in self._callers.get(str(each.variable), "") for each in run.credentials):
            raise Refusal(
                f"{name} fetches their repositories, so the agent could too; give `credentials` another token"
            )
        return token


def _token_variable(callers: Mapping[str, str]) -> str | None:
    return next((name for name in ("GH_TOKEN", "GITHUB_TOKEN") if callers.get(name, "").strip()), None)
