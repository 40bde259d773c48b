"""Many runs at once, many in a row, and what the audit costs."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack

import psutil

from bench.builds import Contest
from bench.figures import Row
from bench.setting import Setting
from bench.startup import through_the_api
from lab.internet import Reply
from lab.places import SANDBOXD

AT_ONCE, IN_A_ROW, WARM_UP, PROGRAMS = 100, 5000, 500, 5000
# The compiler's driver, the compiler and the assembler, then two small tools.
PROGRAMS_A_TARGET = 5
MAKEFILE = """\
all: $(patsubst %.c,build/%.sum,$(wildcard *.c))
build/%.sum: %.c | build
\t@gcc -c $< -o build/$*.o
\t@strip -g build/$*.o
\t@cp build/$*.o $@
build:
\t@mkdir build
"""


def at_once(setting: Setting) -> Iterator[Row]:
    """Each may reach its own host alone, and tries its neighbour's too."""
    setting.internet.site("many.test", lambda request: Reply(request.headers["Host"].encode()))
    script = 'echo; read go; curl -sf http://$1.many.test > own; curl -sf http://$2.many.test > other; echo "$OWN"'
    with ExitStack() as running:
        clients = []
        for number in range(AT_ONCE):
            (workspace := setting.directory / f"many/{number}").mkdir(parents=True)
            flags = [f"--workspace={workspace}", f"--allow-domains=h{number}.many.test", f"--env=OWN={number}"]
            flags += ["--llm=anthropic", f"--max-ai-credits={number + 1}"]
            command = [SANDBOXD, "run", *flags, "--", "sh", "-c", script, "sh", f"h{number}", f"h{number + 1}"]
            clients.append(
                running.enter_context(setting.serving(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            )
        if not all(client.stdout.readline() for client in clients):
            raise SystemExit("a run did not start")
        everything = [*(each.pid for each in (setting.daemon.process, *clients, *setting.daemon.settled_processes()))]
        gigabytes = sum(psutil.Process(pid).memory_full_info().pss for pid in everything) / 1e9
        for client in clients:
            client.stdin.close()
        said = [client.stdout.read() for client in clients]
        correct = sum(
            (client.wait(), said[number], (top / "own").read_text(), (top / "other").read_text())
            == (0, b"%d\n" % number, f"h{number}.many.test", "")
            for number, client in enumerate(clients)
            for top in [setting.directory / f"many/{number}"]
        )
    yield Row(f"{AT_ONCE} runs at once, each with its own policy: correct", "runs", correct, at_least=AT_ONCE)
    yield Row("their memory, with the daemon and the clients", "GB PSS", gigabytes, at_most=4)


def in_a_row(setting: Setting) -> Iterator[Row]:
    daemon = psutil.Process(setting.daemon.process.pid)

    def after(runs: int) -> tuple[float, int]:
        for _ in range(runs):
            through_the_api(setting)
        setting.daemon.settled_processes()
        return daemon.memory_info().rss / 1e6, daemon.num_fds()

    (memory_before, fds_before), (memory, fds) = after(WARM_UP), after(IN_A_ROW)
    before = f"after the first {WARM_UP},"
    yield Row(
        f"the daemon's memory after {IN_A_ROW:,} more runs", "MB RSS", memory, before, memory_before, at_most=1.05
    )
    yield Row("its descriptors", "open", fds, before, fds_before, at_most=1)


def audited(setting: Setting) -> Iterator[Row]:
    """The audit cannot be turned off, so the peer is the bare host, and the jail's other costs count too."""
    top = setting.checkout("programs", directories=0)
    for number in range(PROGRAMS // PROGRAMS_A_TARGET):
        (top / f"{number}.c").write_text(f"int f{number}(int x) {{ return x * {number}; }}\n")
    (top / "Makefile").write_text(MAKEFILE)
    (top / "loop").write_text(f"for i in $(seq {PROGRAMS}); do /bin/true $i; done")
    for work, command, target in (
        (f"a build that starts {PROGRAMS:,} programs", f"make -j{os.cpu_count()}", 1.1),
        (f"a loop that only starts `true` {PROGRAMS:,} times", "sh loop", None),
    ):
        ms = Contest(setting, top, command, [top / "build"]).times(rounds=3)
        yield Row(
            f"{work}, start-up aside",
            "ms",
            ms["staged"] - ms["staged start-up"],
            "the host",
            ms["host"],
            at_most=target,
        )


def measure(setting: Setting) -> Iterator[Row]:
    for part in (audited, at_once, in_a_row):
        yield from part(setting)
