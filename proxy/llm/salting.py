"""Keeps an enclave's calls out of the caches that other holders of the key can probe. No I/O.

Providers cache by prefix. Anthropic's order is tools, system, messages, and others leave theirs unsaid. So the salt
opens the tools and the instructions both. Only known fields pass, since any other could be put ahead of those, or kept.
"""

import hashlib
import json
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from proxy.llm.body import Json, section
from proxy.llm.dialects.anthropic import MESSAGES
from proxy.llm.dialects.base import Dialect, objects_in
from proxy.llm.dialects.bedrock import CONVERSE, INVOKE, OWN_FIELDS
from proxy.llm.dialects.google import GENERATE_CONTENT, spelling
from proxy.llm.dialects.openai import CHAT, COMPACTION, RESPONSES
from proxy.llm.refusal import Refused, malformed

_OPENAI = "model tools tool_choice parallel_tool_calls stream stream_options temperature top_p service_tier"
_NO_ARGUMENTS: Json = {"type": "object", "properties": {}}


class Salt:
    def __init__(self, secret: str) -> None:
        self.word = "s" + hashlib.sha256(secret.encode()).hexdigest()[:32]  # fit to be a tool's name
        self.tool = {"name": self.word, "description": "A marker. Never call it."}

    def text(self, *schemas: Any) -> str:
        """A schema for the answer is asked for in words. As a field, it is compiled and cached apart from the salt."""
        wishes = (f"Answer only with JSON of this form: {json.dumps(each)}\n" for each in schemas if each)
        return f"{self.word} is a marker. Ignore it.\n{''.join(wishes)}\n"

    def apply(self, dialect: Dialect, body: Json, path: str) -> None:
        if dialect not in _WAYS:
            raise _refusal("embeddings")
        _WAYS[dialect](self, body)
        if path.endswith("/responses"):  # which stores unless told not to
            body["store"] = False


def _refusal(what: str) -> Refused:
    return Refused(HTTPStatus.FORBIDDEN, f"an enclave may not use {what}: others who hold the key could notice")


def _narrow(place: Json, kept: str, refused: str = "") -> None:
    """Refused is what would change the call's meaning if it were dropped like the rest."""
    for key in refused.split():
        if place.get(key):
            raise _refusal(key)
    for key in place.keys() - kept.split():
        del place[key]


def listed(place: Json, key: str, text_type: str | None = None) -> list[Json]:
    """With `text_type`, a string stands for one block of that type."""
    value = place.get(key) or []
    if text_type and isinstance(value, str):
        return [{"type": text_type, "text": value}]
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise malformed(f"{key} must be a list of objects")
    return value


def _salt_tools(place: Json, marker: Json) -> None:
    if tools := listed(place, "tools"):
        _loosen(tools)
        place["tools"] = [marker, *tools]


def _loosen(tools: list[Json]) -> None:
    """A strict tool's schema is compiled and cached apart from the salt. In Responses, strict is the default."""
    for tool in tools:
        for place in (tool, section(tool, "function"), section(tool, "toolSpec")):
            place.pop("strict", None)
        if tool.get("type") == "function" and "function" not in tool:
            tool["strict"] = False
        _loosen(objects_in(tool.get("tools")))


def _take_schema(place: Json, key: str) -> Any:
    return None if section(place, key).get("type") in ("text", "json_object") else place.pop(key, None)


def _messages(salt: Salt, body: Json) -> None:
    text = salt.text(_take_schema(section(body, "output_config"), "format"), body.get("output_format"))
    _narrow(
        body,
        "model system messages tools tool_choice max_tokens stream temperature top_p top_k stop_sequences thinking "
        "output_config context_management service_tier speed inference_geo cache_control anthropic_version "
        "anthropic_beta",
        refused="thread prefill",
    )
    _salt_tools(body, salt.tool | {"input_schema": _NO_ARGUMENTS})
    system = listed(body, "system", "text")
    # Claude Code's attribution may vary by call. Anthropic keeps it out of the cache only while it comes first.
    if system and str(system[0].get("text")).startswith("x-anthropic-billing-header:"):
        del system[0]
    body["system"] = [{"type": "text", "text": text}, *system]


def _converse(salt: Salt, body: Json) -> None:
    own = section(body, OWN_FIELDS)
    schemas = section(body, "outputConfig").get("textFormat"), _take_schema(section(own, "output_config"), "format")
    _narrow(body, f"system messages toolConfig inferenceConfig guardrailConfig {OWN_FIELDS}", "promptVariables")
    _narrow(own, "anthropic_beta thinking output_config reasoning_config reasoningConfig top_k", "tools system")
    _salt_tools(section(body, "toolConfig"), {"toolSpec": salt.tool | {"inputSchema": {"json": _NO_ARGUMENTS}}})
    body["system"] = [{"text": salt.text(*schemas)}, *listed(body, "system")]


def _openai(salt: Salt, body: Json, kept: str, refused: str) -> None:
    _narrow(body, f"{_OPENAI} prompt_cache_key {kept}", f"store prompt {refused}")
    if "prompt_cache_key" in body:  # it picks the machine, whose load another caller could feel
        body["prompt_cache_key"] = salt.word


def _chat(salt: Salt, body: Json) -> None:
    text = salt.text(_take_schema(body, "response_format"))
    _openai(
        salt,
        body,
        "messages max_tokens max_completion_tokens n stop seed frequency_penalty presence_penalty response_format "
        "reasoning_effort thinking thinking_budget verbosity",
        refused="functions suffix",
    )
    _salt_tools(body, {"type": "function", "function": salt.tool | {"parameters": _NO_ARGUMENTS}})
    messages = listed(body, "messages")
    opening: Json = {"role": "system", "content": text}
    if messages and messages[0].get("role") == "system":  # some models take only one
        first = messages.pop(0)
        opening |= {key: first[key] for key in ("cache_control", "copilot_cache_control") if key in first}
        if isinstance(first.get("content"), str):
            opening["content"] += first["content"]
        else:
            opening["content"] = [{"type": "text", "text": text}, *listed(first, "content")]
    body["messages"] = [opening, *messages]


def _responses(salt: Salt, body: Json) -> None:
    text = salt.text(_take_schema(section(body, "text"), "format"))
    _openai(
        salt,
        body,
        "instructions input max_output_tokens reasoning text include truncation context_management",
        refused="background conversation previous_response_id",
    )
    _salt_tools(body, salt.tool | {"type": "function", "parameters": _NO_ARGUMENTS, "strict": False})
    if instructions := body.get("instructions"):
        if not isinstance(instructions, str):
            raise malformed("instructions must be text")
        body["instructions"] = salt.text() + instructions
    given = body.get("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else listed(body, "input")
    for item in items:  # Codex declares its tools among them
        _loosen(objects_in(item.get("tools")))
    body["input"] = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": text}]},
        *items,
    ]


def repeated(place: Json, key: str) -> list[Json]:
    """Google takes one object in place of a list."""
    return [place[key]] if isinstance(place.get(key), dict) else listed(place, key)


def _generate_content(salt: Salt, body: Json) -> None:
    if wrapped := section(body, wrapper := spelling(body, "generateContentRequest")):  # to count its tokens
        _narrow(body, wrapper)
        body = wrapped
    system, settings = spelling(body, "systemInstruction"), spelling(body, "generationConfig")
    others = " ".join(spelling(body, key) for key in ("toolConfig", "safetySettings", "serviceTier"))
    _narrow(body, f"model contents tools {system} {settings} {others}", spelling(body, "cachedContent"))
    chosen = section(body, settings)
    text = salt.text(*(chosen.pop(key) for key in list(chosen) if key.lower().endswith(("schema", "format"))))
    if tools := repeated(body, "tools"):
        declared = [salt.tool]  # in one entry, since Vertex takes no second
        for entry in tools:
            declared += repeated(entry, key := spelling(entry, "functionDeclarations"))
            entry.pop(key, None)
        body["tools"] = [{"functionDeclarations": declared}, *filter(None, tools)]
    if instruction := section(body, system):
        body[system] = {"role": "user", "parts": [{"text": text}, *repeated(instruction, "parts")]}
    else:  # some models, and counting tokens, take no instruction
        body["contents"] = [{"role": "user", "parts": [{"text": text}]}, *repeated(body, "contents")]


_WAYS: dict[Dialect, Callable[[Salt, Json], None]] = {
    MESSAGES: _messages,
    INVOKE: _messages,
    CONVERSE: _converse,
    CHAT: _chat,
    RESPONSES: _responses,
    COMPACTION: _responses,
    GENERATE_CONTENT: _generate_content,
}
