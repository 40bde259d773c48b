"""The warm parent of errands: each child does one job on the host's files, as the caller, and exits."""

import importlib
import os
import shutil
from contextlib import suppress

import msgspec

from sandboxd import linux
from sandboxd.enclaves import clerk
from sandboxd.enclaves.clerk import Examine
from sandboxd.enclaves.stocking import CopySeed, Equip, FetchSeed, Stocking, stock
from sandboxd.errors import Refusal, explain
from sandboxd.jail import host
from sandboxd.jail.plan import make_plan
from sandboxd.jail.site import Site, Wishes
from sandboxd.jail.steps import Owner
from sandboxd.jail.sweeping import Sweep, sweep
from sandboxd.paths import ancestors
from sandboxd.policy.environment import DEFAULT_PATH
from sandboxd.policy.registries import Runner
from sandboxd.processes.channel import Channel, Message, Ready
from sandboxd.processes.privileges import NOBODY, User, acting_as, become, harden
from sandboxd.processes.warm import serve_forks
from sandboxd.workers.applying import Apply, apply
from sandboxd.workers.neighbours import FindContainers, find
from sandboxd.workers.publishing import Publish, publish
from sandboxd.workers.tool_errands import ToolErrand, run_tool_errand

IDLE_SECONDS = 0.2  # getting ready costs more than it saves, so only a spare with time on its hands does it
_MCL_CURRENT = 1


class MakePlan(Message, frozen=True):
    """Answered by a Plan, with the audit directory if there is one and this is no dry run."""

    caller: User
    caller_pid: int
    wishes: Wishes
    run_uid: int
    own_paths: list[str]
    umask: int
    is_dry_run: bool
    audit_owner: Owner | None


class Export(Message, frozen=True):
    """With the audit directory, then a file for each name."""

    caller: User
    umask: int
    names: list[str]
    owner: Owner | None


class Learn(Message, frozen=True):
    """Where the machine's own package managers fetch from. Answered by Learnt."""

    family: str


class Learnt(Message, frozen=True):
    hosts: list[str]
    mirrors: list[str]


def run_errand(channel: Channel) -> None:
    if not channel.closes_within(IDLE_SECONDS):
        _get_ready_to_plan()
    job, fds = channel.receive(
        MakePlan | Apply | Publish | Sweep | Export | Learn | Examine | Stocking | FindContainers | ToolErrand
    )
    match job:
        case MakePlan():
            _plan(channel, job)
        case Apply():
            channel.send(apply(job, *fds))
        case Publish():
            publish(channel, job)
        case Sweep():
            channel.send(sweep(job))
        case Export():
            _export(job, fds[0], fds[1:])
            channel.send(Ready())
        case Learn():
            channel.send(_learn(job))
        case FindContainers():
            find(channel, job)
        case Examine():
            become(NOBODY)
            clerk.serve(channel, job)
        case Equip() | CopySeed() | FetchSeed():
            stock(job, fds[0])
            channel.send(Ready())
        case _:
            run_tool_errand(channel, job, fds)


def _get_ready_to_plan() -> None:
    """Half of a plan's time would go on first uses. The plan still looks at the host afresh."""
    with acting_as(NOBODY), suppress(Refusal):
        host.homes("/")
        list(host.configuration_with_passwords())
    harden()
    linux.libc.mlockall(_MCL_CURRENT)  # which takes the page faults that a fork owes
    linux.libc.munlockall()


def _plan(channel: Channel, job: MakePlan) -> None:
    callers_root = _root_if_foreign(job.caller_pid)
    if job.wishes.authority and not _can_import(job.caller):  # it takes 20 ms, and only some Java stores need it
        importlib.import_module("cryptography.hazmat.primitives.serialization.pkcs12")
    become(job.caller)
    os.umask(job.umask)
    site = Site(job.wishes, job.caller, job.caller_pid, job.own_paths)
    audit = [_open_audit_dir(site.audit_dir, job.audit_owner)] if site.audit_dir and not job.is_dry_run else []
    plan = make_plan(site, job.run_uid)
    for path in plan.sources if callers_root is not None else ():
        with suppress(OSError):
            if os.path.samestat(os.stat(path), os.stat(path.lstrip("/") or ".", dir_fd=callers_root)):
                continue
        raise Refusal(f"{path} is another directory to the daemon than to you; run both in one mount namespace")
    channel.send(plan, audit)


def _can_import(user: User) -> bool:
    with acting_as(user):
        return all(os.access(module.__file__ or "", os.R_OK, effective_ids=True) for module in (os, msgspec))


def _root_if_foreign(pid: int) -> int | None:
    with suppress(OSError):
        if os.readlink(f"/proc/{pid}/ns/mnt") != os.readlink("/proc/self/ns/mnt"):
            return os.open(f"/proc/{pid}/root", os.O_PATH)
    return None


def _open_audit_dir(path: str, owner: Owner | None) -> int:
    try:
        missing = [directory for directory in (path, *ancestors(path)) if not os.path.lexists(directory)]
        os.makedirs(path, exist_ok=True)
        if owner:
            for directory in missing:
                os.chown(directory, owner.uid, owner.gid, follow_symlinks=False)
        if not os.access(path, os.W_OK):
            raise Refusal(f"--audit-dir {path} is not writable by you")
        return os.open(path, os.O_PATH | os.O_DIRECTORY)
    except OSError as error:
        raise Refusal(f"cannot make --audit-dir {explain(error)}") from None


def _learn(job: Learn) -> Learnt:
    from sandboxd.policy.registry_probe import learn

    become(NOBODY)
    return Learnt(*learn(Runner(job.family, {"PATH": DEFAULT_PATH}, []))[:2])


def _export(job: Export, directory: int, records: list[int]) -> None:
    """Each file is renamed into place, so a link that lies at its name is replaced and not followed."""
    become(job.caller)
    os.umask(job.umask)
    for name, record in zip(job.names, records, strict=True):
        partial = f".{name}.{os.urandom(8).hex()}"
        try:
            copy = os.open(
                partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o660, dir_fd=directory
            )  # any jail is "other"
            with open(record, "rb") as source, open(copy, "wb") as target:
                shutil.copyfileobj(source, target)
                if job.owner:
                    os.fchown(copy, job.owner.uid, job.owner.gid)
            os.rename(partial, name, src_dir_fd=directory, dst_dir_fd=directory)
        except OSError as error:
            with suppress(OSError):
                os.unlink(partial, dir_fd=directory)
            raise Refusal(f"cannot write {name} to --audit-dir: {error.strerror}") from None


if __name__ == "__main__":
    serve_forks("task", run_errand)
