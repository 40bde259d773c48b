"""The event that a run is for, and a way to ask GitHub about it."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sandboxd.errors import Refusal
from sandboxd.outputs.context import Context, context_of
from sandboxd.workflows.basics import Json
from sandboxd.workflows.contexts import field, github_context

if TYPE_CHECKING:
    from sandboxd.outputs.github import Client


class Occasion(ExitStack):
    def __init__(self, environment: Mapping[str, str]) -> None:
        super().__init__()
        self.environment, self.github = environment, github_context(environment)
        self.name: str = self.github["event_name"]
        self.context: Context = context_of(environment, None)
        self.at = f"/repos/{self.context.repository}"
        self.action = self.get("action")
        self.thread: Json | None = self.get("pull_request") or self.get("issue") or self.get("discussion")
        self.remark: Json | None = self.get("comment") or self.get("review")
        self.post = self.remark or self.thread  # whose text the event is about
        self.is_preview = environment.get("SANDBOXD_PREVIEW") == "1"

    def get(self, *keys: str) -> Any:
        return field(self.github["event"], *keys)

    @property
    def place(self) -> str | None:
        """The permission that writes to its thread."""
        if self.get("pull_request") or self.get("issue", "pull_request") is not None:
            return "pull-requests"
        return "issues" if self.get("issue") else "discussions" if self.get("discussion") else None

    @cached_property
    def client(self) -> "Client":
        from sandboxd.outputs import github  # slow to import, and a schedule asks nothing

        if not any(self.environment.get(name, "").strip() for name in github.TOKEN_VARIABLES):
            raise Refusal("there is no token to ask GitHub with; set GITHUB_TOKEN")
        token = github.token_from(self.environment)
        return github.Client(token, self.context, github.pause_from(self.environment), self)
