"""OpenAI's Chat Completions, Responses and embeddings, and every server that imitates them."""

import re

from proxy.llm.body import Json, count, section, whole_number
from proxy.llm.dialects.base import Dialect, Report, mend_tool_choice
from proxy.llm.events import Usage
from proxy.llm.policy import ProviderTool
from proxy.llm.vetting import Vetting, kind_by_prefix

_ON_THE_CLIENT = ("apply_patch", "clock", "computer", "custom", "function", "local_shell", "namespace", "tool_search")
_TOOLS: dict[str, ProviderTool | None] = {
    **dict.fromkeys(_ON_THE_CLIENT),
    **dict.fromkeys(("code_interpreter", "programmatic_tool_calling", "shell"), "code"),
    "web_search": "web-search",
    "mcp": "mcp",
}
# OpenAI's own switch, then those of Azure, OpenRouter, xAI, Alibaba and LiteLLM.
_FIELDS: dict[str, ProviderTool] = {
    **dict.fromkeys(("web_search_options", "search_parameters", "enable_search"), "web-search"),
    **dict.fromkeys(("data_sources", "plugins", "models", "fallbacks", "api_base", "base_url", "extra_body"), "other"),
}
_SEARCHING_MODEL = re.compile(r"search|sonar|compound|:online", re.IGNORECASE)
_OPENAIS_OWN = re.compile(r"gpt-(?!oss)|o\d|chatgpt", re.IGNORECASE)
_CHAT_LIMITS = ("max_tokens", "max_completion_tokens")


class _OpenAi(Dialect):
    guarded_keys = frozenset(
        {*_FIELDS, *_CHAT_LIMITS, "max_output_tokens", "best_of", "input", "messages", "model", "n", "prompt"}
        | {"service_tier", "stream", "stream_options", "tools"}
    )

    def classify(self, tool: Json) -> tuple[str, ProviderTool | None]:
        name = str(tool.get("type") or "function")
        is_local_shell = name == "shell" and section(tool, "environment").get("type", "local") == "local"
        return name, None if is_local_shell else kind_by_prefix(name, _TOOLS)

    def vet(self, body: Json, vetting: Vetting) -> None:
        if _SEARCHING_MODEL.search(str(body.get("model"))):
            vetting.require("a model that searches the web", "web-search")
        vetting.drop_fields(body, _FIELDS)
        if vetting.filter_tools(body):
            mend_tool_choice(body, vetting)
        vetting.check_content([body.get("messages"), body.get("input"), body.get("instructions")])

    def read(self, document: Json, report: Report) -> None:
        reply = document.get("response", document)
        if isinstance(reply, dict) and report.update(reply.get("usage")):
            report.note(reply)
            # Some servers put a running count in every chunk.
            choices = reply.get("choices")
            is_open = (
                reply.get("object") == "chat.completion.chunk"
                and isinstance(choices, list)
                and any(
                    isinstance(choice, dict) and choice.get("delta") and not choice.get("finish_reason")
                    for choice in choices
                )
            )
            report.is_final = not is_open and reply.get("status") not in ("queued", "in_progress")

    def usage(self, counts: Json) -> tuple[Usage, dict[str, int]]:
        """The two APIs differ only in names. Both count cached tokens as input too."""
        sent, made = ("prompt", "completion") if "prompt_tokens" in counts else ("input", "output")
        read, written = count(counts, f"{sent}_tokens"), count(counts, f"{made}_tokens")
        cache_read = count(counts, f"{sent}_tokens_details", "cached_tokens")
        cache_write = count(counts, f"{sent}_tokens_details", "cache_write_tokens")
        usage = Usage(
            input=max(0, read - cache_read - cache_write),
            cache_read=cache_read,
            cache_write=cache_write,
            output=max(written, count(counts, "total_tokens") - read),  # some leave reasoning out of the output
            reasoning=count(counts, f"{made}_tokens_details", "reasoning_tokens"),
        )
        return usage, {
            "input_audio_tokens": count(counts, f"{sent}_tokens_details", "audio_tokens"),
            "output_audio_tokens": count(counts, f"{made}_tokens_details", "audio_tokens"),
        }


class Chat(_OpenAi):
    """Also the older Completions, where a list of prompts gets an answer each."""

    def output_limit(self, body: Json) -> int | None:
        stated = [whole_number(body, key) for key in _CHAT_LIMITS if body.get(key) is not None]
        return max(filter(None, stated)) if stated and all(stated) else None

    def limit_output(self, body: Json, tokens: int) -> bool:
        # OpenAI's reasoning models reject the older name, and many other servers ignore the newer.
        is_newer = "messages" in body and bool(_OPENAIS_OWN.match(str(body.get("model"))))
        for key in [key for key in _CHAT_LIMITS if body.get(key) is not None] or [_CHAT_LIMITS[is_newer]]:
            body[key] = min(tokens, body.get(key) or tokens)
        return True

    def answers(self, body: Json) -> int:
        prompts = body.get("prompt")
        is_batch = isinstance(prompts, list) and prompts and not isinstance(prompts[0], int)
        each = max(whole_number(body, "n") or 1, whole_number(body, "best_of") or 1)
        return each * (len(body["prompt"]) if is_batch else 1)

    def ask_for_usage(self, body: Json) -> bool:
        options = section(body, "stream_options")
        if not body.get("stream") or options.get("include_usage") is True:
            return False
        body["stream_options"] = options | {"include_usage": True}
        return True


class Responses(_OpenAi):
    def vet(self, body: Json, vetting: Vetting) -> None:
        if body.get("prompt"):
            vetting.require("a stored prompt, which can bring its own tools,", "other")
        super().vet(body, vetting)
        items = body.get("input")
        is_by_reference = isinstance(items, list) and any(
            isinstance(i, dict) and len(i) < 3 and "id" in i for i in items
        )
        vetting.has_unseen_input |= is_by_reference or bool(
            body.get("previous_response_id") or body.get("conversation")
        )

    def output_limit(self, body: Json) -> int | None:
        return whole_number(body, "max_output_tokens") or None

    def limit_output(self, body: Json, tokens: int) -> bool:
        body["max_output_tokens"] = tokens
        return True


class Compaction(Responses):
    def limit_output(self, body: Json, tokens: int) -> bool:
        return False  # the endpoint takes no limit


class Embeddings(_OpenAi):
    def vet(self, body: Json, vetting: Vetting) -> None:
        vetting.check_content([body.get("input"), body.get("messages")])

    def output_limit(self, body: Json) -> int | None:
        return 0

    def limit_output(self, body: Json, tokens: int) -> bool:
        return True


CHAT, RESPONSES, COMPACTION, EMBEDDINGS = Chat(), Responses(), Compaction(), Embeddings()
