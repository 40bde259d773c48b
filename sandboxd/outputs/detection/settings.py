"""The key `safe-outputs.threat-detection`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from sandboxd.policy.values import Duration, Label, ModelProvider, Strict

EngineName = Literal["claude", "codex", "copilot", "gemini"]
ENGINES = {
    "claude": ("anthropic", "bedrock"),
    "codex": ("openai", "azure"),
    "copilot": ("copilot",),
    "gemini": ("gemini", "vertex"),
}
_Credits = Annotated[float, Meta(ge=0, le=100_000_000)]

# gh-aw's keys that cannot be honoured, unless they are off.
_REFUSED = {
    "continue_on_error": "a threat, or a detector that fails, always blocks every write; remove the key",
    "report_as_issue": "a run that is blocked writes nothing, not even an issue; remove the key",
    "steps": "the detector runs no steps; put a scanner under `gates`, or in a job of your own",
    "post_steps": "the detector runs no steps; read its verdict in a job of your own",
    "runs_on": "the detector runs wherever `sandboxd outputs detect` is called; remove the key",
}


class Engine(Strict, frozen=True):
    id: EngineName | None = None
    model: Label | None = None


class Detection(Strict, frozen=True):
    enabled: bool = True
    prompt: Annotated[str, Meta(max_length=20_000)] = ""
    engine: EngineName | Engine | bool = True
    llm: ModelProvider | None = None
    model: Label | None = None
    max_ai_credits: _Credits = 400
    max_daily_ai_credits: _Credits | None = None
    max_turns: Annotated[int, Meta(ge=1, le=100_000)] = 200
    timeout: Duration = field(default_factory=lambda: Duration("10m"))
    continue_on_error: bool = False
    report_as_issue: bool = False
    steps: Any = None
    post_steps: Any = None
    runs_on: Any = None

    def __post_init__(self) -> None:
        for name, reason in _REFUSED.items():
            if getattr(self, name):
                raise ValueError(f"{name.replace('_', '-')}: {reason}")
        if self.engine is False and self.enabled:
            raise ValueError("engine: with no model nothing is detected; for that, write `threat-detection: false`")
        if self.llm and (engine := self.chosen.id) and self.llm.name not in ENGINES[engine]:
            raise ValueError(f"engine: {engine} would pick another provider than `llm` does; remove one of them")
        if isinstance(self.engine, Engine) and self.engine.model not in (None, self.chosen.model):
            raise ValueError("engine: its model is not the one that `model` names; remove one of them")

    @property
    def chosen(self) -> Engine:
        """However it was spelled."""
        if isinstance(self.engine, Engine):
            return Engine(self.engine.id, self.model or self.engine.model)
        return Engine(None if isinstance(self.engine, bool) else self.engine, self.model)
