"""Bounds the kernel's TCP buffers, which all runs draw from one pool, `net.ipv4.tcp_mem`.

A jail's cgroup is not charged for its services' sockets, nor for connections that nobody has accepted. The pool's level
is cheap to read, so sockets are counted only when a jail could be over.
"""

import asyncio
import fcntl
import os
import socket
import struct
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from sandboxd import linux
from sandboxd.jail.cgroups import tcp_pool_bytes

POLL_SECONDS = 0.05
RECOUNT_SECONDS = 2  # in any case, since others' buffers can shrink while a jail's grow
LEAST_BYTES = 128 << 20  # a few fast downloads may hold this much, so no jail is ended for less
# Of the pool. From two thirds the kernel shrinks every socket, so only a run that never reads holds it this high.
FULL_SHARE = 7 / 8
_SLACK_BYTES = 16 << 20  # of growth between two counts, however near a limit is

_SIOCGSKNS = 0x894C
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_SKMEMINFO = 7
_STATES_WITH_BUFFERS = 0xFFF & ~(1 << 6)  # all but TIME_WAIT
_ESTABLISHED, _CLOSE_WAIT, _LISTEN = 1, 8, 10
_SOCKET = struct.Struct("17xB54xI4xII")  # a reply's state, queue, uid and inode. Its attributes follow
_DEFAULT_RECEIVE_BYTES = 128 << 10
_PACKET_BYTES = 4 << 10  # more than the kernel charges for one besides its data


@dataclass(eq=False)
class _Holder:
    network: int  # its namespace, in which every socket is its own
    services: Collection[int]  # their uids, by which its sockets are known outside
    limit: int
    exceeded: Callable[[str], None]
    held: int = 0
    is_ended: bool = False


class _Census(NamedTuple):
    by_uid: Counter[int]
    unlisted: int  # a guess, for connections that were reset in a listener's queue. They keep their data


class BufferWatch:
    def __init__(self) -> None:
        self._holders: set[_Holder] = set()
        self._watching: asyncio.Task[None] | None = None

    @contextmanager
    def watching(
        self, listener: int, services: Collection[int], memory: int, exceeded: Callable[[str], None]
    ) -> Iterator[None]:
        """`listener` is any socket in the jail. `services` may grow."""
        with linux.closing(fcntl.ioctl(listener, _SIOCGSKNS)) as network:
            self._holders.add(holder := _Holder(network, services, max(memory, LEAST_BYTES), exceeded))
            if not self._watching or self._watching.done():
                self._watching = asyncio.create_task(self._watch())
            try:
                yield
            finally:
                self._holders.remove(holder)

    async def _watch(self) -> None:
        lowest, due = 0, 0.0
        while self._holders:
            await asyncio.sleep(POLL_SECONDS)
            with suppress(OSError):  # out of descriptors, for now
                lowest = min(lowest, level := _level())
                holders = [each for each in self._holders if not each.is_ended]
                pool = int(FULL_SHARE * tcp_pool_bytes())
                if not holders or level <= max(LEAST_BYTES, min(pool, *(each.limit for each in holders))):
                    continue
                room = min(pool - lowest, *(each.limit - each.held for each in holders))
                if level - lowest >= max(room, _SLACK_BYTES) or time.monotonic() > due:
                    await _count(holders)
                    self._judge([each for each in holders if each in self._holders], level, pool)
                    lowest, due = level, time.monotonic() + RECOUNT_SECONDS

    def _judge(self, holders: list[_Holder], level: int, pool: int) -> None:
        """The largest go first, until the pool would have room again. None goes if most of it is the host's own."""
        excess = level - pool if sum(each.held for each in self._holders) > level / 2 else 0
        excess -= sum(each.held for each in self._holders if each.is_ended)
        for each in sorted(holders, key=lambda each: -each.held):
            if each.held > each.limit:
                why = f"the run's TCP buffers reached their limit of {each.limit >> 20}M; raise it with --memory"
            elif excess > 0 and each.held > LEAST_BYTES:
                why = f"the machine's TCP buffers are almost used up, and this run holds the most, {each.held >> 20}M"
            else:
                continue
            excess, each.is_ended = excess - each.held, True
            each.exceeded(why)


def _level() -> int:
    """Of the whole machine, in any namespace."""
    with open("/proc/net/sockstat", "rb") as file:
        return int(file.read().partition(b" mem ")[2].split()[0]) * os.sysconf("SC_PAGE_SIZE")


async def _count(holders: list[_Holder]) -> None:
    def count() -> None:
        level, outside, inside = _level(), _census().by_uid, {}
        for holder, network in networks.items():
            linux.enter_namespace(network)
            inside[holder] = _census()
        unexplained = max(0, level - outside.total() - sum(each.by_uid.total() for each in inside.values()))
        for holder, (by_uid, unlisted) in inside.items():
            services = sum(outside[uid] for uid in tuple(holder.services))
            holder.held = by_uid.total() + min(unlisted, unexplained) + services

    networks: dict[_Holder, int] = {}
    thread = ThreadPoolExecutor(1)  # for nothing else, since it is left in a jail's namespace
    try:
        networks.update((each, os.dup(each.network)) for each in holders)  # a jail may end meanwhile
        await asyncio.get_running_loop().run_in_executor(thread, count)
    finally:
        thread.shutdown()
        for network in networks.values():
            os.close(network)


def _census() -> _Census:
    """In this thread's network namespace. It is what the kernel charges, which can be far more than was sent."""
    held, missing, largest = Counter[int](), 0, _DEFAULT_RECEIVE_BYTES
    for family in (socket.AF_INET, socket.AF_INET6):
        for reply in _sockets(family):
            state, waiting, uid, inode = _SOCKET.unpack_from(reply)
            received, room, reserved, queued = _memory(reply)
            held[uid] += received + reserved + queued
            if state == _LISTEN and waiting:
                missing, largest = missing + waiting, max(largest, room)
            elif state in (_ESTABLISHED, _CLOSE_WAIT) and not inode:  # it waits there too, but is listed
                missing -= 1
    return _Census(held, min(missing * largest, _most_ever_received()) if missing > 0 else 0)


def _most_ever_received() -> int:
    """The most that could be charged for all that crossed this thread's loopback, which is a jail's only link."""
    with open("/proc/thread-self/net/dev", "rb") as file:
        size, packets = map(int, file.read().partition(b" lo:")[2].split()[:2])
    return 2 * size + _PACKET_BYTES * packets


def _memory(reply: bytes) -> tuple[int, ...]:
    at = _SOCKET.size
    while at < len(reply):
        size, kind = struct.unpack_from("HH", reply, at)
        if kind == _SKMEMINFO:
            return struct.unpack_from("ii8xii", reply, at + 4)
        at += (size + 3) & ~3
    return 0, 0, 0, 0


def _sockets(family: int) -> Iterator[bytes]:
    request = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_SKMEMINFO - 1), _STATES_WITH_BUFFERS)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as netlink:
        netlink.send(struct.pack("IHH8x", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST) + request)
        while True:
            replies, at = netlink.recv(1 << 16), 0
            while at < len(replies):
                size, kind = struct.unpack_from("IH", replies, at)
                if kind != _SOCK_DIAG_BY_FAMILY:
                    return
                yield replies[at : at + size]
                at += size
