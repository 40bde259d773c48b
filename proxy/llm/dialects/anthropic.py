"""Anthropic's Messages, which Vertex, Bedrock and Copilot also serve."""

from proxy.llm.body import Json, count, section, whole_number
from proxy.llm.dialects.base import Dialect, Report, mend_tool_choice, objects_in, tier_of
from proxy.llm.events import Usage
from proxy.llm.policy import ProviderTool
from proxy.llm.vetting import GATEWAY_FIELDS, Vetting, kind_by_prefix

LEAST_THINKING = 1024

_TOOLS: dict[str, ProviderTool | None] = {
    **dict.fromkeys(("custom", "bash_", "browser_", "computer_", "memory_", "text_editor_", "tool_search_", "wait_")),
    "web_search": "web-search",
    "web_fetch": "web-fetch",
    "code_execution": "code",
    "mcp": "mcp",
}
_FIELDS: dict[str, ProviderTool] = {"mcp_servers": "mcp", "container": "code"}


def fit_thinking(place: Json, tokens: int) -> bool:
    """A fixed budget for thinking must stay below the output limit."""
    thinking = section(place, "thinking")
    if (whole_number(thinking, "budget_tokens") or 0) >= tokens:
        thinking["budget_tokens"] = max(LEAST_THINKING, tokens // 2)
        return tokens > LEAST_THINKING
    return True


class Messages(Dialect):
    guarded_keys = frozenset({"model", "max_tokens", "messages", "speed", "system", "tools", *_FIELDS, *GATEWAY_FIELDS})

    def classify(self, tool: Json) -> tuple[str, ProviderTool | None]:
        name = str(tool.get("type") or "custom")
        return name, kind_by_prefix(name, _TOOLS)

    def vet(self, body: Json, vetting: Vetting) -> None:
        vetting.check_gateway_switches(body)
        vetting.drop_fields(body, _FIELDS)
        if vetting.filter_tools(body):
            mend_tool_choice(body, vetting)
        vetting.check_content([body.get("system"), body.get("messages"), body.get("prefill")])
        vetting.has_unseen_input |= bool(section(body, "thread").get("previous_message_id"))
        edits = objects_in(section(body, "context_management").get("edits"))
        vetting.is_open_ended |= any(str(edit.get("type")).startswith("compact") for edit in edits)

    def output_limit(self, body: Json) -> int | None:
        return whole_number(body, "max_tokens")

    def limit_output(self, body: Json, tokens: int) -> bool:
        body["max_tokens"] = tokens
        return fit_thinking(body, tokens)

    def read(self, document: Json, report: Report) -> None:
        is_opening = document.get("type") == "message_start"
        message = document.get("message") if is_opening else document
        if isinstance(message, dict) and report.update(message.get("usage")):
            report.note(message)
            report.tier |= tier_of(message["usage"])
            report.is_final = not is_opening

    def usage(self, counts: Json) -> tuple[Usage, dict[str, int]]:
        # The totals leave out what the server spent on compacting.
        parts = [counts, *(step for step in objects_in(counts.get("iterations")) if step.get("type") == "compaction")]

        def total(*path: str) -> int:
            return sum(count(part, *path) for part in parts)

        usage = Usage(
            input=total("input_tokens"),
            cache_read=total("cache_read_input_tokens"),
            cache_write=total("cache_creation_input_tokens"),
            output=total("output_tokens"),
            reasoning=total("output_tokens_details", "thinking_tokens"),
        )
        return usage, {
            "cache_write_1h_tokens": total("cache_creation", "ephemeral_1h_input_tokens"),
            "web_searches": total("server_tool_use", "web_search_requests"),
        }

    def side_calls(self, counts: Json) -> list[tuple[str, Json]]:
        steps = objects_in(counts.get("iterations"))
        return [(str(step.get("model"))[:200], step) for step in steps if step.get("type") == "advisor_message"]


MESSAGES = Messages()
