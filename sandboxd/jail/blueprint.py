"""Compiles the jail's network set-up and the system call filters, once for each daemon.

It is a process of its own: pyroute2 is slow to import, and would make every fork of the builder larger.
"""

import errno
import os
import socket
import stat
import struct
import termios
from collections.abc import Iterable
from typing import Any

from pyroute2 import IPBatch
from pyroute2.netlink import NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_REQUEST
from pyroute2.netlink.nfnetlink import NFNL_SUBSYS_NFTABLES, nfgen_msg
from pyroute2.netlink.nfnetlink import nftsocket as nft
from pyroute2.nftables.expressions import genex, ipv4addr, verdict

from sandboxd import linux
from sandboxd.jail.calls import FAMILIES, NEVER, TAKE_A_MODE, TAKE_FLAGS
from sandboxd.jail.protocol import OWN_ADDRESS, TRANSPARENT_PORT, Blueprint
from sandboxd.policy.sidecars import API_ADDRESS
from sandboxd.processes.channel import Channel, Failed

_LOOPBACK = 1
_NF_ACCEPT = 1
_BATCH_BEGIN, _BATCH_END = 0x10, 0x11

_NEVER_IN_SERVICES = """
    execve execveat fork vfork ptrace process_vm_writev pidfd_getfd creat link linkat mkdir mkdirat
    mknod mknodat rename renameat renameat2 rmdir symlink symlinkat truncate unlink unlinkat memfd_create
    shmget shmat msgget msgsnd msgrcv semget mq_open
""".split()
_NEVER_IN_AUDITORS = "connect kill tkill chmod fchmod fchmodat fchmodat2 setxattr lsetxattr fsetxattr".split()
_CLONE_PIDFD, _CLONE_THREAD = 0x1000, 0x10000
_SO_COOKIE, _SO_PASSPIDFD, _SO_PEERPIDFD, _NETLINK_SOCK_DIAG = 57, 76, 77, 4
_PUNCH_HOLE = 0x2
_RESERVING_IOCTLS = (0x40305828, 0x4030582A, 0x40305839)  # RESVSP, RESVSP64 and ZERO_RANGE
_FCHMODAT2 = 452  # newer than many a libseccomp


def route_messages() -> bytes:
    """Every IPv4 address is local, so a packet to anywhere comes back through the loopback's input hooks."""
    batch = IPBatch()
    batch.link("set", index=_LOOPBACK, state="up")
    # Also what makes AI_ADDRCONFIG lookups believe that there is a network.
    batch.addr("add", index=_LOOPBACK, address=OWN_ADDRESS, prefixlen=32)
    batch.route("add", dst="0.0.0.0/0", oif=_LOOPBACK, type="local", scope="host", prefsrc=OWN_ADDRESS)
    return bytes(batch.asyncore.batch)


def nftables_messages() -> bytes:
    """ip daddr != { 127.0.0.0/8, OWN_ADDRESS } meta l4proto tcp tproxy to 127.0.0.1:TRANSPARENT_PORT"""

    def value(data: bytes) -> dict[str, Any]:
        return {"attrs": [("NFTA_DATA_VALUE", data)]}

    rule = [
        *ipv4addr(dst="127.0.0.0/8", op=nft.Cmp.NFT_CMP_NEQ),
        *ipv4addr(dst=OWN_ADDRESS, op=nft.Cmp.NFT_CMP_NEQ),
        genex("meta", {"dreg": 1, "key": nft.Meta.NFT_META_L4PROTO}),
        genex("cmp", {"sreg": 1, "op": nft.Cmp.NFT_CMP_EQ, "data": value(bytes([socket.IPPROTO_TCP]))}),
        genex("immediate", {"dreg": 1, "data": value(socket.inet_aton("127.0.0.1"))}),
        genex("immediate", {"dreg": 2, "data": value(struct.pack("!H", TRANSPARENT_PORT))}),
        genex("tproxy", {"family": socket.AF_INET, "reg_addr": 1, "reg_port": 2}),
    ]
    prerouting = {"attrs": [("NFTA_HOOK_HOOKNUM", 0), ("NFTA_HOOK_PRIORITY", -150)]}
    requests: list[tuple[Any, int, dict[str, Any]]] = [
        (nft.nft_table_msg, nft.NFT_MSG_NEWTABLE, {"name": "jail"}),
        (
            nft.nft_chain_msg,
            nft.NFT_MSG_NEWCHAIN,
            {"table": "jail", "name": "out", "hook": prerouting, "type": "filter"},
        ),
        (nft.nft_rule_msg, nft.NFT_MSG_NEWRULE, {"table": "jail", "chain": "out", "expressions": rule}),
    ]
    return _batch(requests, NLM_F_APPEND)


def sidecar_messages() -> bytes:
    """Ahead of that rule: ip daddr API_ADDRESS accept"""
    rule = [*ipv4addr(dst=API_ADDRESS), *verdict(code=_NF_ACCEPT)]
    return _batch([(nft.nft_rule_msg, nft.NFT_MSG_NEWRULE, {"table": "jail", "chain": "out", "expressions": rule})], 0)


def _batch(requests: list[tuple[Any, int, dict[str, Any]]], flags: int) -> bytes:
    encoded = b""
    for kind, number, attributes in requests:
        message = kind()
        message["attrs"] = [(kind.name2nla(name), value) for name, value in attributes.items()]
        message["nfgen_family"] = socket.AF_INET
        encoded += _encode(message, NFNL_SUBSYS_NFTABLES << 8 | number, NLM_F_CREATE | NLM_F_ACK | flags)
    return _batch_mark(_BATCH_BEGIN) + encoded + _batch_mark(_BATCH_END)


def _batch_mark(number: int) -> bytes:
    message = nfgen_msg()
    message["res_id"] = NFNL_SUBSYS_NFTABLES
    return _encode(message, number, 0)


def _encode(message: Any, number: int, flags: int) -> bytes:
    message["header"].update(type=number, flags=NLM_F_REQUEST | flags)
    message.encode()
    return bytes(message.data)


class _Filter:
    """Allows what it does not refuse. Calls of another architecture, which its rules would miss, all fail.

    In an audited filter the auditor gives the refusal. With no auditor, the kernel answers ENOSYS.
    """

    def __init__(self, is_audited: bool = False) -> None:
        import pyseccomp  # fails if libseccomp is missing, which main() reports

        self.audited: dict[int, str] = {}
        self._library, self._is_audited = pyseccomp, is_audited
        self._filter = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
        self._filter.set_attr(
            pyseccomp.Attr.ACT_BADARCH, pyseccomp.NOTIFY if is_audited else pyseccomp.ERRNO(errno.ENOSYS)
        )

    def refuse(self, call: str, *conditions: Any, code: int = errno.EPERM) -> None:
        if self._is_audited:
            self.audit(call, *conditions)
        else:
            self.refuse_quietly(call, *conditions, code=code)

    def refuse_quietly(self, call: str, *conditions: Any, code: int) -> None:
        self._filter.add_rule(self._library.ERRNO(code), self._number(call), *conditions)

    def audit(self, call: str, *conditions: Any) -> None:
        self._filter.add_rule(self._library.NOTIFY, number := self._number(call), *conditions)
        self.audited[number] = call

    def _number(self, call: str) -> int:
        return _FCHMODAT2 if call == "fchmodat2" else self._library.resolve_syscall(self._library.Arch.NATIVE, call)

    def bits(self, argument: int, mask: int, value: int | None = None) -> Any:
        return self._library.Arg(argument, self._library.MASKED_EQ, mask, mask if value is None else value)

    def refuse_escapes(self, families: Iterable[int]) -> None:
        for call in NEVER:
            self.refuse(call)
        for call in ("clone", "unshare"):
            self.refuse(call, self.bits(0, linux.CLONE_NEWUSER))
        # A filter cannot read its flags. On ENOSYS, libc falls back to clone.
        self.refuse_quietly("clone3", code=errno.ENOSYS)
        for request in (termios.TIOCSTI, termios.TIOCLINUX):
            self.refuse("ioctl", self.bits(1, 0xFFFFFFFF, request))  # the kernel ignores the upper half
        others = [self._library.Arg(0, self._library.EQ, n) for n in range(socket.AF_NETLINK + 1) if n not in families]
        for condition in (*others, self._library.Arg(0, self._library.GT, socket.AF_NETLINK)):
            self.refuse("socket", condition, code=errno.EAFNOSUPPORT)
        self.refuse("socketpair", self._library.Arg(0, self._library.NE, socket.AF_UNIX), code=errno.EAFNOSUPPORT)

    def program(self) -> bytes:
        with open(os.memfd_create("filter"), "w+b") as file:
            self._filter.export_bpf(file)
            file.seek(0)
            return file.read()


def jail_filter(writes_directly: bool, is_veiled: bool) -> _Filter:
    rules = _Filter(is_audited=True)
    rules.refuse_escapes(FAMILIES)
    for call in ("execve", "execveat", *["sysinfo"] * is_veiled):
        rules.audit(call)
    # Were the auditor to die, a listener of the jail's own could answer in its place.
    rules.refuse_quietly("seccomp", rules.bits(1, linux.SECCOMP_NEW_LISTENER), code=errno.EBUSY)
    _refuse_reserving_disk(rules)
    if writes_directly:
        _refuse_setuid_files(rules)
    if is_veiled:
        _hide_serial_numbers(rules)
    return rules


def _refuse_reserving_disk(rules: _Filter) -> None:
    """It could take a whole disk between two polls. On this error, glibc's posix_fallocate writes the blocks."""
    rules.refuse_quietly("fallocate", rules.bits(1, _PUNCH_HOLE, 0), code=errno.EOPNOTSUPP)
    for request in _RESERVING_IOCTLS:
        rules.refuse_quietly("ioctl", rules.bits(1, 0xFFFFFFFF, request), code=errno.EOPNOTSUPP)


def _hide_serial_numbers(rules: _Filter) -> None:
    """A pidfd's inode counts the machine's processes, and a cookie its sockets. Old kernels give these same errors."""
    rules.refuse_quietly("pidfd_open", code=errno.ENOSYS)
    rules.refuse_quietly("clone", rules.bits(0, _CLONE_PIDFD | linux.CLONE_NEWUSER, _CLONE_PIDFD), code=errno.EINVAL)
    for call, option in (("getsockopt", _SO_COOKIE), ("getsockopt", _SO_PEERPIDFD), ("setsockopt", _SO_PASSPIDFD)):
        named = rules.bits(1, 0xFFFFFFFF, socket.SOL_SOCKET), rules.bits(2, 0xFFFFFFFF, option)
        rules.refuse_quietly(call, *named, code=errno.ENOPROTOOPT)
    listing = rules.bits(0, (1 << 64) - 1, socket.AF_NETLINK), rules.bits(2, 0xFFFFFFFF, _NETLINK_SOCK_DIAG)
    rules.refuse_quietly("socket", *listing, code=errno.EPROTONOSUPPORT)


def _refuse_setuid_files(rules: _Filter) -> None:
    """Written straight to the host, such a file would be the caller's."""
    for bit in (stat.S_ISUID, stat.S_ISGID):
        for call, mode in TAKE_A_MODE.items():
            rules.refuse(call, rules.bits(mode, bit))
        for call, flags in TAKE_FLAGS.items():
            for creates in (os.O_CREAT, os.O_TMPFILE & ~os.O_DIRECTORY):
                rules.refuse(call, rules.bits(flags, creates), rules.bits(flags + 1, bit))
    rules.refuse_quietly("openat2", code=errno.ENOSYS)  # its mode is out of a filter's sight


def service_filter(is_auditor: bool = False) -> bytes:
    """A service starts no process, changes no file and connects to no Unix socket."""
    rules = _Filter()
    rules.refuse_escapes(() if is_auditor else FAMILIES[1:])
    for call in (*_NEVER_IN_SERVICES, *(_NEVER_IN_AUDITORS if is_auditor else ["process_vm_readv"])):
        rules.refuse(call)
    rules.refuse("clone", rules.bits(0, _CLONE_THREAD, 0))
    rules.refuse("socketpair", rules.bits(1, 0xF, socket.SOCK_DGRAM))  # which could then send to any path
    for call, flags in TAKE_FLAGS.items():
        for writes in (os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_TRUNC):
            rules.refuse(call, rules.bits(flags, writes))
    rules.refuse("openat2", code=errno.ENOSYS)
    return rules.program()


def main() -> None:
    channel = Channel(socket.socket(fileno=0))
    try:
        jails = [jail_filter(is_direct, is_veiled) for is_veiled in (False, True) for is_direct in (False, True)]
        filters = [each.program() for each in jails], service_filter(), service_filter(is_auditor=True)
    except (RuntimeError, OSError) as error:
        channel.send(Failed(f"cannot build the system call filter ({error}); install libseccomp2"))
    else:
        channel.send(Blueprint(route_messages(), nftables_messages(), sidecar_messages(), *filters, jails[-1].audited))


if __name__ == "__main__":
    main()
