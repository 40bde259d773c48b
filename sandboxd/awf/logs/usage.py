"""A record's model calls as lines of token-usage.jsonl, and the limits that they met as gh-aw looks for them."""

from __future__ import annotations

from sandboxd.awf.logs.access import json_line, seconds_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandboxd.awf.logs.access import Event

# AWF's schema knows four providers, and serves the others on their ports.
_PROVIDERS = {"vertex": "gemini", "azure": "openai", "bedrock": "unknown"}
GUARDS = {"max-cache-misses": "max_cache_misses_exceeded", "max-permission-denied": "permission_denied_limit_exceeded"}


class Usage:
    def __init__(self, started: Event) -> None:
        self._run_id, self._policy, self._credits = started.get("run"), started.get("policy", {}), 0.0

    def call_line(self, call: Event) -> str | None:
        """None for a call that was neither counted nor charged, such as an error or a list of models."""
        if not call["usage"] and not call["credits"]:
            return None
        self._credits += call["credits"]
        tokens = call["usage"] or {}
        return json_line(
            "token-usage",
            seconds_of(call["time"]),
            "token_usage",
            request_id=f"{self._run_id}-{call['call']}",  # gh-aw drops a line whose id it has seen
            provider=_PROVIDERS.get(call["provider"], call["provider"]),
            model=call["model"] or "unknown",
            path=call["endpoint"].rpartition(" ")[2],
            status=call["status"] or 502,
            streaming=call.get("streamed", False),
            **{f"{kind}_tokens": tokens.get(kind, 0) for kind in ("input", "output", "cache_read", "cache_write")},
            reasoning_tokens=tokens.get("reasoning", 0),
            input_tokens_include_cache=False,  # or gh-aw would guess, by the provider
            duration_ms=round(call["seconds"] * 1000),
            **{key: call[key] for key in ("response_bytes",) if key in call},
            ai_credits_this_response=round(call["credits"], 6),
            ai_credits_total=round(self._credits, 6),
            ai_credits_fallback_pricing_used=call.get("unpriced", False),
        )

    def exhaustion_line(self, refusal: Event) -> str:
        """gh-aw otherwise waits for the total to pass the limit, which a hard budget does not let it do."""
        return json_line(
            "budget",
            seconds_of(refusal["time"]),
            "budget_exceeded",
            max_ai_credits_exceeded=True,
            ai_credits=round(self._credits, 6),
            max_ai_credits=self._policy.get("max-ai-credits"),
        )

    def guard_line(self, refusal: Event) -> str:
        """By this gh-aw tells a limit from a bad key, and does not retry."""
        limit = {refusal["budget"].replace("-", "_"): self._policy.get(refusal["budget"])}
        return json_line("budget", seconds_of(refusal["time"]), GUARDS[refusal["budget"]], **limit)
