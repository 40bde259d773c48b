"""The system calls that nothing confined may make, and those rules in the form that a container's engine takes."""

import errno
import json
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import suppress

from sandboxd import linux

NEVER = """
    add_key keyctl request_key io_uring_enter io_uring_register io_uring_setup bpf perf_event_open
    userfaultfd syslog setns mount umount2 pivot_root open_by_handle_at
""".split()
FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
# Each with the place of that argument. A mode follows the flags.
TAKE_A_MODE = {"chmod": 1, "fchmod": 1, "creat": 1, "mknod": 1, "fchmodat": 2, "fchmodat2": 2, "mknodat": 2}
TAKE_FLAGS = {"open": 1, "openat": 2}

_MOST_CALLS = 1024
_SET_ID, _CREATES = stat.S_ISUID | stat.S_ISGID, os.O_CREAT | os.O_TMPFILE & ~os.O_DIRECTORY


def container_profile(writes_directly: bool) -> str:
    """It lists what is allowed, since an engine drops a rule for a call that its own libseccomp does not know."""
    # A call, an argument, a mask and a value: it is allowed if any such test of it holds.
    tests = [(call, 0, linux.CLONE_NEWUSER, 0) for call in ("clone", "unshare")]
    tests += [("socket", 0, 0xFFFFFFFF, family) for family in FAMILIES]
    tests += [("socketpair", 0, 0xFFFFFFFF, socket.AF_UNIX)]
    opaque = ["clone3"]  # a filter cannot read their arguments. On ENOSYS, libc falls back to the older call
    if writes_directly:
        tests += [(call, mode, _SET_ID, 0) for call, mode in TAKE_A_MODE.items()]
        tests += [(call, flags, _CREATES, 0) for call, flags in TAKE_FLAGS.items()]
        tests += [(call, flags + 1, _SET_ID, 0) for call, flags in TAKE_FLAGS.items()]
        opaque.append("openat2")
    free = {*_known_calls()}.difference(NEVER, opaque, (call for call, *_ in tests))
    rules = [
        {"names": sorted(free), "action": "SCMP_ACT_ALLOW"},
        {"names": opaque, "action": "SCMP_ACT_ERRNO", "errnoRet": errno.ENOSYS},
        *(
            {
                "names": [call],
                "action": "SCMP_ACT_ALLOW",
                "args": [{"index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}],
            }
            for call, index, mask, value in tests
        ),
    ]
    return json.dumps({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": rules})


def _known_calls() -> Iterator[str]:
    import pyseccomp  # it runs ldconfig to find its library

    for number in range(_MOST_CALLS):
        with suppress(ValueError):
            yield pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, number).decode()
