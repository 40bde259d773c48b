"""Asking the daemon about outcomes and lessons."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec

from sandboxd.cli.client import DEFAULT_STATE_DIR, Daemon
from sandboxd.cli.output import printable
from sandboxd.store.feedback_types import MAX_NAME

if TYPE_CHECKING:
    from sandboxd.outputs.context import Context

T = TypeVar("T")


class Asker(Protocol):
    def call(self, method: str, path: str, body: object = None) -> Any: ...


def fetch(daemon: Asker, path: str, reply: type[T], **query: object) -> T:
    return msgspec.convert(daemon.call("GET", with_query(path, query)), reply)


def with_query(path: str, query: Mapping[str, object]) -> str:
    given = {key: value for key, value in query.items() if value is not None}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path


def daemon_in_passing() -> Daemon:
    """For a command whose work lies elsewhere: it starts no private daemon where none has ever kept anything."""
    return Daemon(may_be_private=os.path.isdir(os.environ.get("SANDBOXD_STATE_DIR") or DEFAULT_STATE_DIR))


def repository_key(server_url: str, repository: str) -> str:
    """Two servers may each have an acme/app, and GitHub ignores case."""
    host = urlsplit(server_url).netloc.lower()
    return (repository if host == "github.com" else f"{host}/{repository}").lower()


def names_of(context: "Context") -> tuple[str, str]:
    """The job's repository and workflow, as the store knows them."""
    return name(repository_key(context.server_url, context.repository or "")), name(context.workflow_id)


def name(text: str) -> str:
    return printable(text)[:MAX_NAME]
