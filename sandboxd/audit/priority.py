"""Has a jail's calls taken from the kernel's queue at once.

Until then, a signal fails the call with EINTR. No program expects that of an exec, and dash, whose handler for SIGCHLD
does not restart calls, exits. At real-time priority the auditor takes a call before the jail's next process can run.
A flood must not take a CPU from the rest of the machine, so a busy auditor leaves that priority to threads that only
take calls. They can be no busier than it lets them be, since each call then waits for its answer.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

MOST_OF_A_CPU = 0.25
PERIOD_SECONDS = 0.2
TAKERS = 3  # one that has taken a call may have to wait for the interpreter


class Priority:
    def __init__(self) -> None:
        """As root. Where real time is forbidden, the auditor does without."""
        self._since, self._used = time.monotonic(), time.process_time()
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_RR, os.sched_param(1))
        self._is_ahead = os.sched_getscheduler(0) == os.SCHED_RR

    def is_overused(self) -> bool:
        if not self._is_ahead or (elapsed := time.monotonic() - self._since) < PERIOD_SECONDS:
            return False
        before, self._since, self._used = self._used, time.monotonic(), time.process_time()
        return self._used - before > MOST_OF_A_CPU * min(elapsed, 2 * PERIOD_SECONDS)

    def give_up(self, relay: Callable[[], None] | None) -> None:
        """For good. Threads that run `relay` keep it."""
        for _ in range(TAKERS if relay else 0):
            threading.Thread(target=relay, daemon=True).start()
        self._is_ahead = False
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
