"""Finds what would make a provider fetch, search or run things for an agent. No I/O."""

import re
from collections.abc import Callable, Collection
from http import HTTPStatus
from typing import Any

from proxy.llm.body import Json
from proxy.llm.policy import ProviderTool
from proxy.llm.refusal import Refused, malformed

# For a tool's definition: its name, and the grant that it needs, or None if the client runs it.
Classifier = Callable[[Json], tuple[str, ProviderTool | None]]

MAX_NAMED = 20
MAX_NAMESPACE_DEPTH = 8

# Switches of OpenAI, Azure, OpenRouter, xAI, Alibaba and LiteLLM. A fallback is a model at a price not reserved for.
GATEWAY_FIELDS: dict[str, ProviderTool] = {
    **dict.fromkeys(("web_search_options", "search_parameters", "enable_search"), "web-search"),
    **dict.fromkeys(("data_sources", "plugins", "models", "fallbacks", "api_base", "base_url", "extra_body"), "other"),
}
_SEARCHING_MODEL = re.compile(r"(search|sonar|compound|:online)[^/]*\Z", re.IGNORECASE)

# Under these lies the client's own data, which a provider never follows.
_DATA = frozenset(
    "input args arguments response json parameters input_schema inputSchema annotations citations".split()
)
_LINKS = frozenset("image_url file_url video_url audio_url document_url file_data fileData s3Location".split())
# Content whose size in bytes says nothing of its size in tokens.
_MEDIA = frozenset("source inlineData inline_data input_audio file_id".split())
_NOTABLE = _LINKS | _MEDIA | {"tools", "tool", "definition"}


def kind_by_prefix(name: str, prefixes: dict[str, ProviderTool | None]) -> ProviderTool | None:
    """A tool that is not known to run on the client is taken to run at the provider."""
    return next((kind for prefix, kind in prefixes.items() if name.startswith(prefix)), "other")


class Vetting:
    def __init__(self, granted: Collection[ProviderTool], classify: Classifier) -> None:
        self.removed: dict[str, str] = {}
        self.has_unseen_input = False  # the provider will read more tokens than the body's size implies
        self.is_open_ended = False  # the provider will take more than one step
        self._granted, self._classify = granted, classify

    def keeps(self, name: str, kind: ProviderTool | None) -> bool:
        """The caller removes what is not kept."""
        if kind is None or kind in self._granted:
            self.is_open_ended |= kind is not None
            return True
        if len(self.removed) < MAX_NAMED:
            self.removed[name[:60].encode(errors="replace").decode()] = kind
        return False

    def require(self, what: str, kind: ProviderTool) -> None:
        """For what cannot be removed without changing the question."""
        if kind not in self._granted:
            reason = f"{what} would take the provider past the firewall"
            raise Refused(HTTPStatus.FORBIDDEN, reason, f"--allow-provider-tools {kind}")
        self.has_unseen_input = True

    def check_gateway_switches(self, body: Json) -> None:
        if _SEARCHING_MODEL.search(str(body.get("model"))[:300]):
            self.require("a model that searches the web", "web-search")
            self.is_open_ended = True
        self.drop_fields(body, GATEWAY_FIELDS)

    def drop_fields(self, place: Json, fields: dict[str, ProviderTool]) -> None:
        for name in fields.keys() & place.keys():
            if place[name] not in (None, []) and not self.keeps(name, fields[name]):
                del place[name]

    def filter_tools(self, place: Json, depth: int = 0) -> bool:
        """Returns whether any tool was removed from `place`."""
        tools = place.get("tools") or []
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise malformed("tools must be a list of objects")
        if depth > MAX_NAMESPACE_DEPTH:
            raise malformed(f"tools nest over {MAX_NAMESPACE_DEPTH} deep")
        kept = [tool for tool in tools if self.keeps(*self._classify(tool))]
        for tool in kept:
            if "tools" in tool:  # a namespace
                self.filter_tools(tool, depth + 1)
        if len(kept) < len(tools):
            place["tools"] = kept
        return len(kept) < len(tools)

    def check_content(self, content: Any) -> None:
        pending = [content]
        while pending:
            node = pending.pop()
            if type(node) is list:
                pending += node
            elif type(node) is dict:
                if not _NOTABLE.isdisjoint(node):
                    self._check_part(node)
                for key, value in node.items():
                    if type(value) is not str and key not in _DATA and key != "tools":
                        pending.append(value)

    def _check_part(self, part: Json) -> None:
        self.has_unseen_input |= not _MEDIA.isdisjoint(part) or not _LINKS.isdisjoint(part)
        source = part.get("source")
        is_inline = all(_is_inline(key, part[key]) for key in _LINKS & part.keys())
        if (isinstance(source, dict) and "url" in source) or "://" in str(part.get("file_id")) or not is_inline:
            self.require("content given by URL", "urls")
        self.filter_tools(part)
        # A tool can also be declared in the middle of a conversation.
        for definition in (part.get("tool"), part.get("definition")):
            if isinstance(definition, dict) and not str(definition.get("type")).endswith(("reference", "definition")):
                name, kind = self._classify(definition)
                if kind:
                    self.require(f"the tool {name[:60]!a}", kind)


def _is_inline(key: str, link: Any) -> bool:
    if key.endswith("_url") and isinstance(link, dict):
        link = link.get("url", "")
    if not isinstance(link, str):
        return link is None
    return link.startswith("data:") or (key == "file_data" and ":" not in link and "." not in link)  # bare base64
