"""gh-aw's names for models. It looks them up in the provider's list; here each stands for one model, so runs repeat."""

import re

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_CLAUDE = {"haiku": "claude-haiku-5.5", "sonnet": "claude-sonnet-5.5", "opus": "claude-opus-5.5"}
_CLAUDE |= {"fable": "claude-fable-5.1", "sonnet-6x": "claude-sonnet-4.6"}
_GPT = {"gpt-5.3": "gpt-5.3-codex", "gpt-5-codex": "gpt-5.3-codex", "gpt-5.6": "gpt-5.6-sol", "gpt-6": "gpt-6.1-sol"}
_FAMILIES = {
    "anthropic": {name: model.replace(".", "-") for name, model in _CLAUDE.items()},
    "openai": _GPT | {"gpt-5-mini": "gpt-5-mini", "reasoning": "o3"},
    "gemini": {
        **dict.fromkeys(("gemini-pro", "gemini-3-pro", "gemini-3.1-pro"), "gemini-3.1-pro-preview"),
        **dict.fromkeys(("gemini-flash", "gemini-3-flash"), "gemini-3.8-flash"),
        "gemini-flash-lite": "gemini-3.5-flash-lite",
    },
    "copilot": {
        **_CLAUDE,
        **_GPT,
        **dict.fromkeys(("gemini-flash", "gemini-3-flash"), "gemini-3.8-flash"),
        "gpt-5": "gpt-5.5",
        "grok": "grok-4.7",
        "kimi": "kimi-k3",
        "mai-code": "mai-code-1.1-flash",
    },
}
# Each stands for the first of these families that the provider has.
_ROLES = {
    **dict.fromkeys("small mini detection evals summarization".split(), ("haiku", "gpt-5-mini", "gemini-flash-lite")),
    **dict.fromkeys("large auto any".split(), ("sonnet", "gpt-6", "gemini-pro")),
    **dict.fromkeys("agent copilot claude codex gemini".split(), ("sonnet-6x", "gpt-6", "gemini-pro")),
    "small-agent": ("haiku", "gpt-5-mini", "gemini-flash"),
    "coding": ("gpt-5-codex",),
    "vision": ("gemini-flash",),
}
_ALIASES = {*_ROLES, *(name for names in _FAMILIES.values() for name in names if not re.search(r"-\d", name))}


def resolve(written: str, provider: str | None) -> tuple[str, str | None]:
    """The model and its effort. With no provider, the name is some other server's, and stays. Raises ValueError."""
    name, _, query = written.strip().partition("?")
    if provider and name == "opusplan":
        name, query = "opus", query or "effort=high"
    effort = query.removeprefix("effort=") or None
    if query and (effort == query or effort not in EFFORTS):
        raise ValueError(f"only ?effort= may follow a model's name, with one of {', '.join(EFFORTS)}")
    if not re.fullmatch(r"\w[\w.:/@\[\]-]{0,199}", name, re.ASCII):
        raise ValueError(f"{name[:60]!r} is not a model's name; write one such as sonnet or gpt-5.5, with no *")
    if not (families := _FAMILIES.get(provider or "")):
        return name, effort
    name = name.removeprefix(f"{provider}/").removeprefix("google/")
    if found := next((families[each] for each in _ROLES.get(name, (name,)) if each in families), None):
        return found, effort
    if name in _ALIASES:
        raise ValueError(f"{provider} has no model for {name}; write small, large or a model's full name")
    return name, effort
