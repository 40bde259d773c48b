"""OpenAI's Chat Completions, Responses and embeddings, and every server that imitates them."""

import re

from proxy.llm.body import Json, count, section, whole_number
from proxy.llm.dialects.base import Dialect, Report, mend_tool_choice, objects_in
from proxy.llm.events import Usage
from proxy.llm.policy import ProviderTool
from proxy.llm.vetting import GATEWAY_FIELDS, Vetting, kind_by_prefix

_ON_THE_CLIENT = ("apply_patch", "clock", "computer", "custom", "function", "local_shell", "namespace", "tool_search")
_TOOLS: dict[str, ProviderTool | None] = {
    **dict.fromkeys(_ON_THE_CLIENT),
    **dict.fromkeys(("code_interpreter", "programmatic_tool_calling", "shell"), "code"),
    "web_search": "web-search",
    "mcp": "mcp",
}
_FUNCTION_KEYS = {"cache_control", "description", "function", "input_schema", "name", "parameters", "strict"}
_OPENAIS_OWN = re.compile(r"gpt-(?!oss)|o\d|chatgpt", re.IGNORECASE)
_CHAT_LIMITS = ("max_tokens", "max_completion_tokens")


class _OpenAi(Dialect):
    guarded_keys = frozenset(
        {*GATEWAY_FIELDS, *_CHAT_LIMITS, "max_output_tokens", "best_of", "input", "messages", "model", "n", "prompt"}
        | {"service_tier", "stream", "stream_options", "tools"}
    )

    def classify(self, tool: Json) -> tuple[str, ProviderTool | None]:
        # Gateways pass another provider's tools through, such as {"googleSearch": {}}.
        name = str(tool.get("type") or min(tool.keys() - _FUNCTION_KEYS, default="function"))
        is_local_shell = name == "shell" and section(tool, "environment").get("type", "local") == "local"
        return name, None if is_local_shell else kind_by_prefix(name, _TOOLS)

    def vet(self, body: Json, vetting: Vetting) -> None:
        vetting.check_gateway_switches(body)
        if vetting.filter_tools(body):
            mend_tool_choice(body, vetting)
        vetting.check_content([body.get("messages"), body.get("input"), body.get("instructions")])

    def read(self, document: Json, report: Report) -> None:
        reply = document.get("response", document)
        if isinstance(reply, dict) and report.update(reply.get("usage")):
            report.note(reply)
            # Some servers put a running count in every chunk.
            is_open = any(map(_is_still_writing, objects_in(reply.get("choices"))))
            searches = sum(item.get("type") == "web_search_call" for item in objects_in(reply.get("output")))
            report.counts["web_searches"] = searches
            report.counts["copilot_cache_writes"] = _copilot_cache_writes(document, reply)
            report.is_final = not is_open and reply.get("status") not in ("queued", "in_progress")

    def usage(self, counts: Json) -> tuple[Usage, dict[str, int]]:
        """The two APIs differ only in names. Both count cached tokens as input too."""
        sent, made = ("prompt", "completion") if "prompt_tokens" in counts else ("input", "output")
        read, written = count(counts, f"{sent}_tokens"), count(counts, f"{made}_tokens")
        cache_read = count(counts, f"{sent}_tokens_details", "cached_tokens")
        cache_write = count(counts, f"{sent}_tokens_details", "cache_write_tokens") or count(
            counts, "copilot_cache_writes"
        )
        usage = Usage(
            input=max(0, read - cache_read - cache_write),
            cache_read=cache_read,
            cache_write=cache_write,
            output=max(written, count(counts, "total_tokens") - read),  # some leave reasoning out of the output
            reasoning=count(counts, f"{made}_tokens_details", "reasoning_tokens"),
        )
        return usage, {
            "web_searches": count(counts, "web_searches"),
            "input_audio_tokens": count(counts, f"{sent}_tokens_details", "audio_tokens"),
            "output_audio_tokens": count(counts, f"{made}_tokens_details", "audio_tokens"),
        }


def _copilot_cache_writes(*places: Json) -> int:
    """Its usage has them among the input, though they cost more."""
    for place in places:
        if isinstance(own := place.get("copilot_usage"), dict):
            details = objects_in(own.get("token_details"))
            return sum(count(each, "token_count") for each in details if each.get("token_type") == "cache_write")
    return 0


def _is_still_writing(choice: Json) -> bool:
    delta = choice.get("delta")
    has_news = isinstance(delta, dict) and any(value for key, value in delta.items() if key != "role")
    return has_news and not choice.get("finish_reason")


def _is_kept_by_the_server(item: Json) -> bool:
    is_bare = item.get("type") == "reasoning" and not item.get("encrypted_content")
    return is_bare or item.get("type") == "item_reference" or item.keys() == {"id"}


def _limit_key(body: Json) -> str:
    """OpenAI's reasoning models reject the older name, and many other servers ignore the newer."""
    return _CHAT_LIMITS["messages" in body and bool(_OPENAIS_OWN.match(str(body.get("model") or "gpt-")))]


class Chat(_OpenAi):
    """Also the older Completions, where a list of prompts gets an answer each."""

    def output_limit(self, body: Json) -> int | None:
        stated = {key: whole_number(body, key) for key in _CHAT_LIMITS if body.get(key) is not None}
        is_obeyed = "max_tokens" in stated or _limit_key(body) in stated
        return max(filter(None, stated.values())) if is_obeyed and all(stated.values()) else None

    def limit_output(self, body: Json, tokens: int) -> bool:
        stated = {key: body[key] for key in _CHAT_LIMITS if body.get(key) is not None}
        keys = stated if "max_tokens" in stated else {*stated, _limit_key(body)}
        body.update(dict.fromkeys(keys, min([tokens, *filter(None, stated.values())])))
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
        is_continued = bool(body.get("previous_response_id") or body.get("conversation"))
        vetting.has_unseen_input |= is_continued or any(map(_is_kept_by_the_server, objects_in(body.get("input"))))
        vetting.is_open_ended |= bool(body.get("context_management"))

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
