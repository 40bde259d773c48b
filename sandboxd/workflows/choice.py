"""What `sandboxd workflow run` changes about a workflow for one run: its engine, its model, and a task."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from sandboxd.workflows.agent.settings import MODEL_VARIABLES
from sandboxd.workflows.basics import Json, Passage

VARIABLE = "SANDBOXD_CHOICE"
TASK_INPUT = "sandboxd_task"  # an input's value is never searched for expressions, so a task stays text
MAX_TASK_LENGTH = 100_000


class Choice(Struct, frozen=True):
    engine: str | None = None
    model: str | None = None
    has_task: bool = False
    is_replay: bool = False

    def keys(self, given: Json) -> Json:
        """The frontmatter, changed. Another engine would not understand this one's version, arguments or model."""
        if not (self.engine or self.model):
            return given
        written = given.get("engine")
        engine = dict(written) if isinstance(written, dict) else {"id": written}
        if self.engine and self.engine != (engine.get("id") or "copilot"):
            engine = {"id": self.engine, "max-turns": engine.get("max-turns")}
            given = {key: value for key, value in given.items() if key != "model"}
        if self.model:
            engine["model"] = self.model
            if isinstance(variables := engine.get("env"), dict):
                engine["env"] = {name: each for name, each in variables.items() if name not in MODEL_VARIABLES.values()}
        return given | {"engine": engine}

    def passages(self, path: str) -> list[Passage]:
        text = f"\n## The task for this run\n\n${{{{ inputs.{TASK_INPUT} }}}}"
        return [Passage(path, 1, text)] if self.has_task else []

    def encoded(self) -> str:
        return msgspec.json.encode(self).decode()


AS_WRITTEN = Choice()


def chosen_in(environment: Mapping[str, str]) -> Choice:
    """Only on the author's machine: on a runner, a workflow is what its file says."""
    given = environment.get("SANDBOXD_LOCAL") and environment.get(VARIABLE)
    return msgspec.json.decode(given, type=Choice) if given else AS_WRITTEN
