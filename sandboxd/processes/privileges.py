"""Becoming someone else."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from sandboxd import linux


class User(Struct, frozen=True):
    uid: int
    gid: int
    groups: list[int] = []


NOBODY = User(65534, 65534)


@contextmanager
def acting_as(user: User) -> Iterator[None]:
    """Paths are opened with this user's rights alone: leaving uid 0 suspends root's file capabilities."""
    groups = os.getgroups()
    try:
        os.setgroups(user.groups)
        linux.set_filesystem_ids(user.uid, user.gid)
        yield
    finally:
        linux.set_filesystem_ids(0, 0)
        os.setgroups(groups)


def become(user: User) -> None:
    """For good. No process of this user can then look into this one."""
    os.setgroups(user.groups)
    os.setresgid(user.gid, user.gid, user.gid)
    os.setresuid(user.uid, user.uid, user.uid)
    harden()


def become_keeping(user: User, files_as: int, *capabilities: int) -> None:
    """Like `become`, but with these capabilities, and with another id's rights to files."""
    linux.empty_bounding_set()
    linux.prctl(linux.PR_SET_KEEPCAPS, 1)
    become(user)
    linux.keep_capabilities(linux.CAP_SETUID, linux.CAP_SETGID, *capabilities)
    linux.set_filesystem_ids(files_as, files_as)
    linux.keep_capabilities(*capabilities)
    harden()


def become_master_of_own_files(user: User) -> None:
    """Like `become`, but modes no longer keep the user from their own files, which they could chmod anyway.

    A capability held in a user namespace counts only for files whose owner is mapped there.
    """
    gids = [(gid, gid, 1) for gid in sorted({user.gid, *user.groups})]
    with linux.closing(linux.user_namespace([(user.uid, user.uid, 1)], gids)) as namespace:
        linux.enter_namespace(namespace)
    become(user)
    linux.keep_capabilities(linux.CAP_DAC_OVERRIDE)


def harden() -> None:
    """A change of uid resets these."""
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
