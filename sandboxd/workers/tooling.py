"""What the daemon and the tools' processes say to each other. A gateway can ask only for what the policy describes."""

from typing import Any, Literal

from proxy.mcp.policy import GatewayPolicy
from sandboxd.policy.enclave_model import Kind
from sandboxd.processes.channel import Message
from sandboxd.processes.privileges import User

STREAMS = ("stdin", "stdout", "stderr")


class ServeTools(Message, frozen=True):
    """With the event pipe and the two listeners. Answered by Serving once the required servers are up.

    With a briefing for `safeoutputs`, the file of proposals comes last.
    """

    policy: GatewayPolicy
    briefing: dict[str, Any] | None = None
    start: str | None = None  # the workspace's commit
    enclaves: tuple[Kind, ...] = ()


class Ask(Message, frozen=True):
    """Of an enclave. Answered by Reply, before which there can be no other."""

    kind: Kind
    arguments: str


class Reply(Message, frozen=True):
    text: str


class StartJob(Message, frozen=True):
    """Answered by Handed, with its three streams, if it starts; and by JobEnded in any case."""

    number: int
    job: str


class StopJob(Message, frozen=True):
    number: int


class KeepResult(Message, frozen=True):
    """Answered by Handed, with a new file NUMBER.SUFFIX, or else by JobEnded."""

    number: int
    suffix: Literal["json", "txt"]


class Handed(Message, frozen=True):
    number: int


class JobEnded(Message, frozen=True):
    number: int
    status: int
    problem: str | None = None


class RunContainer(Message, frozen=True, kw_only=True):
    """To a helper. Answered by Waiting, by Exited if it ends, and by Ready once it is removed, as on dismissal."""

    user: User  # who talks to the engine
    settings: dict[str, str]  # the variables of that user's docker
    image: str
    may_pull: bool
    entrypoint: str | None
    command: list[str]
    environment: dict[str, str]
    uid: int
    gate: str  # an empty directory of root's, which gets a named pipe for each stream
    mountpoints: dict[str, bool]  # and whether each is a directory
    memory_bytes: int
    pids: int
    cpus: float | None
    writes_directly: bool = False  # it has a :rw mount


class Waiting(Message, frozen=True):
    """The container's first process will go on once its standard input has a writer."""

    pid: int
