"""Tells a model that its run's time or credits are nearly used up, so that it can finish. No I/O."""

from proxy.llm.body import Json, section
from proxy.llm.dialects.anthropic import MESSAGES
from proxy.llm.dialects.base import Dialect
from proxy.llm.dialects.bedrock import CONVERSE, INVOKE
from proxy.llm.dialects.google import GENERATE_CONTENT, spelling
from proxy.llm.dialects.openai import CHAT, RESPONSES
from proxy.llm.salting import listed, repeated

PERCENTS = (80, 90, 95, 99)
_SUBJECTS = {"TIME": "time limit", "TOKEN": "budget for model calls"}


class Warnings:
    def __init__(self, mark: str) -> None:
        self._mark = mark
        self._given = dict.fromkeys(_SUBJECTS, 0)

    def due(self, time_used: float, credits_used: float) -> str:
        """Each is a fraction. A percentage is told once, and not at all if a higher one is reached first."""
        texts = []
        for (kind, subject), used in zip(_SUBJECTS.items(), (time_used, credits_used), strict=True):
            if (reached := max((each for each in PERCENTS if 100 * used >= each), default=0)) > self._given[kind]:
                self._given[kind] = reached
                advice = "Start to wrap up" if reached < PERCENTS[2] else "Stop exploring, and hand in your result now"
                texts.append(f"[{self._mark}{kind} WARNING] This run has used {reached}% of its {subject}. {advice}.")
        return "\n".join(texts)


def add_instruction(dialect: Dialect, body: Json, text: str) -> None:
    """After the client's own, which then stay in the provider's cache."""
    if dialect in (MESSAGES, INVOKE):
        body["system"] = [*listed(body, "system", "text"), {"type": "text", "text": text}]
    elif dialect is CONVERSE:
        body["system"] = [*listed(body, "system"), {"text": text}]
    elif dialect is CHAT and (messages := listed(body, "messages")):
        own = next((at for at, each in enumerate(messages) if each.get("role") not in ("system", "developer")), 0)
        messages.insert(own, {"role": "system", "content": text})
    elif dialect is RESPONSES:
        body["instructions"] = f"{body.get('instructions') or ''}\n\n{text}".lstrip()
    elif dialect is GENERATE_CONTENT:
        own_instruction = section(body, key := spelling(body, "systemInstruction"))
        body[key] = own_instruction | {"parts": [*repeated(own_instruction, "parts"), {"text": text}]}
