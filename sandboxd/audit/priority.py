"""Lets an auditor run ahead of its jail.

Until the auditor has taken a call from the kernel's queue, a signal fails that call with EINTR. No program expects that
of an exec, and dash, whose handler for SIGCHLD does not restart calls, exits. At real-time priority the auditor takes
the call before the jail's next process can run.
"""

import os
import resource
import time
from contextlib import suppress

MOST_OF_A_CPU = 0.25
PERIOD_SECONDS = 0.2


class Priority:
    def __init__(self) -> None:
        """As root. Where real time is forbidden, the auditor does without."""
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_RTPRIO, (1, 1))  # to come back after a flood
        self._since, self._used = time.monotonic(), time.process_time()
        _schedule(is_ahead=True)

    def review(self) -> None:
        """A flood must not take a CPU from the rest of the machine."""
        if (elapsed := time.monotonic() - self._since) >= PERIOD_SECONDS:
            used = time.process_time()
            _schedule(is_ahead=used - self._used <= MOST_OF_A_CPU * min(elapsed, 2 * PERIOD_SECONDS))
            self._since, self._used = time.monotonic(), used


def _schedule(is_ahead: bool) -> None:
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_RR if is_ahead else os.SCHED_OTHER, os.sched_param(int(is_ahead)))
