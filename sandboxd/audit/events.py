"""What an auditor reports. Process ids are the jail's own."""

from typing import Literal

from firewall.events import Witnessed


class ProgramStarted(Witnessed, tag="process.started", frozen=True):
    """The kernel was asked to run a file that exists. A process may do so several times, each in place of the last."""

    pid: int
    parent: int
    by: str  # the name of the program that asked, which it chooses itself
    program: str
    arguments: list[str]  # with credentials masked
    truncated: bool = False


class FileTouched(Witnessed, tag="file.touched", frozen=True):
    kind: Literal["environ", "decoy", "written"]  # the first two were read; the last is in a direct mount
    path: str
    pid: int | None = None  # unknown if the process was already gone
    by: str | None = None


class CallRefused(Witnessed, tag="syscall.refused", frozen=True):
    call: str
    pid: int
    by: str


AuditEvent = ProgramStarted | FileTouched | CallRefused
