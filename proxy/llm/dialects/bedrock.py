"""Bedrock's Converse, and its InvokeModel for Anthropic's models."""

import base64
from contextlib import suppress
from http import HTTPStatus

import msgspec

from proxy.llm.body import Json, count, section, whole_number
from proxy.llm.dialects.anthropic import MESSAGES, Messages, fit_thinking
from proxy.llm.dialects.base import Dialect, Report, objects_in
from proxy.llm.events import Usage
from proxy.llm.policy import ProviderTool
from proxy.llm.refusal import Refused
from proxy.llm.vetting import Vetting

_SYSTEM_TOOLS: dict[str, ProviderTool] = {"nova_grounding": "web-search", "nova_code_interpreter": "code"}
OWN_FIELDS = "additionalModelRequestFields"


class Invoke(Messages):
    def vet(self, body: Json, vetting: Vetting) -> None:
        if "anthropic_version" not in body:
            raise Refused(HTTPStatus.FORBIDDEN, "InvokeModel is metered only for Anthropic's models; use Converse")
        super().vet(body, vetting)

    def read(self, document: Json, report: Report) -> None:
        if isinstance(wrapped := document.get("bytes"), str):  # an event of a stream
            with suppress(ValueError, RecursionError):
                if b'"usage"' in (inner := base64.b64decode(wrapped)):
                    super().read(msgspec.json.decode(inner, type=dict), report)
        else:
            super().read(document, report)


class Converse(Dialect):
    guarded_keys = frozenset({"messages", "system"})

    def classify(self, tool: Json) -> tuple[str, ProviderTool | None]:
        if "type" in tool:  # the model's own kind, among the additional fields
            return MESSAGES.classify(tool)
        if tool.keys() <= {"toolSpec", "cachePoint"}:
            return "toolSpec", None
        name = str(section(tool, "systemTool").get("name", next(iter(tool))))
        return name, _SYSTEM_TOOLS.get(name, "other")

    def vet(self, body: Json, vetting: Vetting) -> None:
        if vetting.filter_tools(tools := section(body, "toolConfig")) and not tools["tools"]:
            del body["toolConfig"]
        MESSAGES.vet(own := section(body, OWN_FIELDS), vetting)
        if any("max" in key.lower() for key in (*own, *section(own, "inferenceConfig"))):
            raise Refused(HTTPStatus.FORBIDDEN, f"give the output limit in inferenceConfig, not in {OWN_FIELDS}")
        vetting.check_content([body.get("system"), body.get("messages")])

    def output_limit(self, body: Json) -> int | None:
        return whole_number(section(body, "inferenceConfig"), "maxTokens") or None

    def limit_output(self, body: Json, tokens: int) -> bool:
        body["inferenceConfig"] = section(body, "inferenceConfig") | {"maxTokens": tokens}
        return fit_thinking(section(body, OWN_FIELDS), tokens)

    def read(self, document: Json, report: Report) -> None:
        report.is_final |= report.update(document.get("usage"))

    def usage(self, counts: Json) -> tuple[Usage, dict[str, int]]:
        usage = Usage(
            input=count(counts, "inputTokens"),
            cache_read=count(counts, "cacheReadInputTokens"),
            cache_write=count(counts, "cacheWriteInputTokens"),
            output=count(counts, "outputTokens"),
        )
        hourly = (detail for detail in objects_in(counts.get("cacheDetails")) if detail.get("ttl") == "1h")
        return usage, {"cache_write_1h_tokens": sum(count(detail, "inputTokens") for detail in hourly)}


INVOKE, CONVERSE = Invoke(), Converse()
