"""Everything that the daemon and a jail's init say to each other, in order."""

from msgspec import Struct

from sandboxd.jail.steps import Step
from sandboxd.processes.channel import Message
from sandboxd.processes.privileges import User

HOSTNAME = "sandbox"
OWN_ADDRESS = "198.18.0.1"
# Above the ports that the kernel hands out, so the jail's own servers never meet them.
TRANSPARENT_PORT = 61001
PROXY_PORT = 61002
LLM_PORT = 61003
MCP_PORT = 61004


class Blueprint(Message, frozen=True):
    """What libraries compile once, so that the builder need not load them."""

    route_messages: bytes
    nftables_messages: bytes
    sidecar_messages: bytes  # for nftables too, if the jail has AWF's sidecars
    jail_filters: list[bytes]  # at 1 for a jail that writes to the host, plus 2 for one that has apparent memory
    service_filter: bytes
    auditor_filter: bytes
    audited_calls: dict[int, str]


class Prepare(Message, frozen=True):
    """With a socket to the auditor.

    Answered by Ready, with the LLM proxy's socket, the gateway's, and the firewall's: transparent, proxy, DNS, and
    one for asking who holds a port.
    """

    blueprint: Blueprint
    uid: int
    scratch: str
    cgroups: dict[str, str]  # each directory to join, and where the jail sees it


class Listen(Message, frozen=True):
    """If the policy needs more. Answered by Ready, with their sockets on the jail's localhost."""

    ports: list[int]
    abstract: str | None  # the name of a Unix socket, which comes last
    sidecar: list[tuple[str, int]]  # more addresses for the LLM proxy, whose sockets come first


class Stdio(Struct, frozen=True):
    has_stdin: bool
    terminal: list[int]  # the descriptors that share one terminal
    merge_stderr: bool
    rows: int
    columns: int


class Copy(Struct, frozen=True):
    """Of a live workspace, or an enclave's whole host. The steps show this in its place."""

    of: str
    at: str


class Launch(Message, frozen=True):
    caller: User
    steps: list[Step]
    veil: list[Step]  # mounted last, over the jail's own /proc and /sys
    workspace: str
    cwd: str
    command: list[str]
    environment: dict[str, str]
    umask: int
    max_file_bytes: int
    stdio: Stdio
    decoys: list[str]
    copy: Copy | None = None
    apparent_memory: int = 0  # with this, sysinfo(2) tells of an idle machine that has so much
    scratch_in_memory: int = 0  # with this, all that it writes goes to a tmpfs of that size
    is_held: bool = False  # with this, it mounts at once, but starts the command only after Ready


class Furnish(Message, frozen=True):
    """In place of Launch, with a container's network and mount namespaces. Answered as Prepare and Listen are."""

    caller: User
    steps: list[Step]
    copy: Copy | None
    targets: dict[str, str]  # paths that the steps show, and where the container sees each
    ports: list[int]


class Started(Message, frozen=True):
    """With the far end of each of `streams`: stdin, stdout, stderr or terminal."""

    streams: list[str]
    omitted: dict[str, str]


class Signal(Message, frozen=True):
    number: int


class Aside(Message, frozen=True):
    """With three pipes. It runs beside the command, as one of its own processes would. It is not answered."""

    command: list[str]


class Exited(Message, frozen=True):
    """Every process in the jail but init is gone."""

    status: int
    problem: str | None = None  # why the command could not be started
    cpu_seconds: float = 0
    written_bytes: int = 0
