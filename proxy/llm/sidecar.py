"""The proxy as AWF's steps know it: a port for each provider, /health, /reflect, and its words for a limit."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from proxy.llm import catalogue
from proxy.llm.budget import Budget
from proxy.llm.money import to_credits
from proxy.llm.policy import SIDECAR_NAME, SIDECAR_PORTS, ProxyPolicy
from proxy.llm.providers import Provider
from proxy.llm.refusal import Refused

PROVIDER_AT = {port: name for name, port in SIDECAR_PORTS.items()}
_WHEN_ABSENT = {"openai": HTTPStatus.NOT_FOUND, "anthropic": HTTPStatus.FORBIDDEN, "copilot": HTTPStatus.FORBIDDEN}
_SERVICE = "awf-api-proxy"


def full_path(provider: Provider, method: str, path: str) -> str:
    """AWF's base URLs have no path, so clients leave out what their own would end in."""
    paths = (prefix + path for prefix in ("", "/v1", "/openai/v1", "/openai"))
    known = (each for each in paths for end in provider.endpoints if end.pattern.fullmatch(f"{method} {each}"))
    return next(known, path)


def upstream_behind(name: str, policy: ProxyPolicy) -> str | None:
    """Azure has no port, and takes OpenAI's and Copilot's if they are free."""
    wanted = (name, "azure") if name in ("openai", "copilot") else (name,)
    return next((each for each in wanted if any(upstream.name == each for upstream in policy.upstreams)), None)


def absent(name: str) -> Refused:
    refusal = Refused(_WHEN_ABSENT.get(name, HTTPStatus.SERVICE_UNAVAILABLE), f"this run has no key for {name}")
    refusal.kind = "provider_not_configured"
    return refusal


def reword(refusal: Refused, policy: ProxyPolicy, budget: Budget) -> None:
    """gh-aw looks for these words in an agent's output, and then does not start it again."""
    limits, spent = policy.budgets, f"{to_credits(budget.spent):.6f}"
    match refusal.budget:
        case "max-ai-credits" | "max-daily-ai-credits":
            most = limits.credits if refusal.budget == "max-ai-credits" else limits.daily_credits
            kind, words = "ai_credits_limit_exceeded", f"AI credits exceeded ({spent} / {most:.10g})"
        case "max-turns":
            kind, words = "max_runs_exceeded", f"LLM invocations exceeded ({budget.turns} / {limits.turns})"
        case "max-cache-misses":
            kind = "max_cache_misses_exceeded"
            words = f"consecutive cache misses exceeded ({budget.cache_misses} / {limits.cache_misses})"
        case "max-permission-denied":
            kind = "permission_denied_limit_exceeded"
            words = f"permission denials exceeded ({budget.denials} / {limits.denials})"
        case None:
            return
    refusal.kind, refusal.reason = kind, f"{refusal.reason}. Maximum {words}."


def health(name: str, policy: ProxyPolicy) -> tuple[HTTPStatus, dict[str, Any]]:
    """The first port speaks for all."""
    configured = _configured(policy)
    if name == "openai":
        checks = {"key_validation": {"complete": True, "results": {}}, "models_fetch_complete": True}
        return HTTPStatus.OK, {"status": "healthy", "service": _SERVICE, "providers": configured, **checks}
    if not configured[name]:
        return HTTPStatus.SERVICE_UNAVAILABLE, {"status": "not_configured", "service": f"{_SERVICE}-{name}"}
    return HTTPStatus.OK, {"status": "healthy", "service": f"{_SERVICE}-{name}"}


def reflect(policy: ProxyPolicy, budget: Budget, models: Mapping[str, list[str]]) -> dict[str, Any]:
    """`models` has those that each provider lists and the policy allows."""
    limits, configured = policy.budgets, _configured(policy)
    endpoints = [
        {
            "provider": name,
            "port": port,
            "base_url": f"http://{SIDECAR_NAME}:{port}",
            "configured": configured[name],
            "models": models.get(name) or None,
            "models_url": f"http://{SIDECAR_NAME}:{port}{catalogue.PATHS[name]}" if name in catalogue.PATHS else None,
        }
        for name, port in SIDECAR_PORTS.items()
    ]
    return {
        "endpoints": endpoints,
        "models_fetch_complete": True,
        "model_aliases": {"models": policy.models.aliases} if policy.models.aliases else None,
        "model_fallback": {"enabled": False},
        "ai_credits": {
            "total": to_credits(budget.spent),
            "by_model": {model: {"total": to_credits(cost)} for model, cost in budget.spent_on.items()},
        },
        "runs": {
            "enabled": limits.turns is not None,
            "max_runs": limits.turns,
            "invocation_count": budget.turns,
            "remaining_runs": None if limits.turns is None else limits.turns - budget.turns,
        },
        "cache_misses": {
            "enabled": limits.cache_misses is not None,
            "max_cache_misses": limits.cache_misses,
            "consecutive_cache_misses": budget.cache_misses,
        },
        "permission_denied": {
            "enabled": limits.denials is not None,
            "max_permission_denied": limits.denials,
            "denied_count": budget.denials,
        },
    }


def _configured(policy: ProxyPolicy) -> dict[str, bool]:
    return {name: bool(upstream_behind(name, policy)) for name in SIDECAR_PORTS}
