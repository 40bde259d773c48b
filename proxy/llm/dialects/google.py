"""Gemini's generateContent, on the Gemini API and on Vertex. Every key has two spellings there."""

import re

from proxy.llm.body import Json, count, section, whole_number
from proxy.llm.dialects.base import Dialect, Report, objects_in
from proxy.llm.events import Usage
from proxy.llm.policy import ProviderTool
from proxy.llm.refusal import malformed
from proxy.llm.vetting import Vetting, kind_by_prefix

_TOOLS: dict[str, ProviderTool | None] = {
    **dict.fromkeys(("functiondeclarations", "computeruse")),
    **dict.fromkeys(
        ("googlesearch", "googlemaps", "enterprisewebsearch", "parallelaisearch", "exaaisearch"), "web-search"
    ),
    "urlcontext": "web-fetch",
    "codeexecution": "code",
    "mcpservers": "mcp",
}


def spelling(place: Json, key: str) -> str:
    """The one that the request uses."""
    snake = re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", key)
    if snake != key and snake in place and key in place:
        raise malformed(f"the body has both {key} and {snake}")
    return snake if snake in place else key


def _settings(body: Json) -> Json:
    return section(body, spelling(body, "generationConfig"))


def _modality(counts: Json, details: str, modality: str) -> int:
    return sum(
        count(each, "tokenCount") for each in objects_in(counts.get(details)) if each.get("modality") == modality
    )


class GenerateContent(Dialect):
    guarded_keys = frozenset({"contents", "model", "tools"})
    usage_key = b'"usageMetadata"'

    def classify(self, tool: Json) -> tuple[str, ProviderTool | None]:
        name = next(iter(tool), "functionDeclarations")
        return name, kind_by_prefix(name.lower().replace("_", ""), _TOOLS)

    def vet(self, body: Json, vetting: Vetting) -> None:
        # One entry may hold several tools, and stand alone in place of a list.
        tools = body.get("tools") or []
        entries = [tools] if isinstance(tools, dict) else tools
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise malformed("tools must be a list of objects")
        kept = [
            {k: v for k, v in entry.items() if v is None or vetting.keeps(*self.classify({k: v}))} for entry in entries
        ]
        if kept != entries:
            body["tools"] = [entry for entry in kept if entry]
            if not body["tools"]:
                del body["tools"]
                body.pop(spelling(body, "toolConfig"), None)
        vetting.check_content([value for key, value in body.items() if key != "tools" and "onfig" not in key])
        vetting.has_unseen_input |= spelling(body, "cachedContent") in body

    def output_limit(self, body: Json) -> int | None:
        return whole_number(settings := _settings(body), spelling(settings, "maxOutputTokens")) or None

    def limit_output(self, body: Json, tokens: int) -> bool:
        settings = body[spelling(body, "generationConfig")] = _settings(body)
        settings[spelling(settings, "maxOutputTokens")] = tokens
        return True

    def answers(self, body: Json) -> int:
        return whole_number(settings := _settings(body), spelling(settings, "candidateCount")) or 1

    def read(self, document: Json, report: Report) -> None:
        if report.update(counts := document.get("usageMetadata")):
            report.note(document, "modelVersion")
            report.note(counts or {})
            # Every chunk has the count so far.
            candidates = objects_in(document.get("candidates"))
            report.is_final = all(candidate.get("finishReason") for candidate in candidates)
            for grounding in objects_in([candidate.get("groundingMetadata") for candidate in candidates]):
                if isinstance(queries := grounding.get("webSearchQueries"), list):
                    report.counts["web_searches"] = len(queries)

    def usage(self, counts: Json) -> tuple[Usage, dict[str, int]]:
        """The prompt's count includes the cache. Thoughts are counted apart from the answer, and cost as it does."""
        cached, thoughts = count(counts, "cachedContentTokenCount"), count(counts, "thoughtsTokenCount")
        usage = Usage(
            input=max(0, count(counts, "promptTokenCount") - cached) + count(counts, "toolUsePromptTokenCount"),
            cache_read=cached,
            output=count(counts, "candidatesTokenCount") + thoughts,
            reasoning=thoughts,
        )
        return usage, {
            "web_searches": count(counts, "web_searches"),
            "input_audio_tokens": _modality(counts, "promptTokensDetails", "AUDIO"),
            "cache_audio_read_tokens": _modality(counts, "cacheTokensDetails", "AUDIO"),
            "output_audio_tokens": _modality(counts, "candidatesTokensDetails", "AUDIO"),
            "output_image_tokens": _modality(counts, "candidatesTokensDetails", "IMAGE"),
        }


class EmbedContent(GenerateContent):
    def output_limit(self, body: Json) -> int | None:
        return 0

    def limit_output(self, body: Json, tokens: int) -> bool:
        return True


GENERATE_CONTENT, EMBED_CONTENT = GenerateContent(), EmbedContent()
