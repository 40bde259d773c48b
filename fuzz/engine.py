"""One target under atheris. It carries on past a finding, and keeps the shortest input of each."""

import hashlib
import importlib
import os
import sys
import time
import traceback
from collections import Counter
from pathlib import Path
from random import Random

import atheris

from fuzz.inputs import stretched

MAX_INPUT_BYTES = 8192
STRETCHED_BYTES, STRETCHING_SHARE = 60_000, 0.25  # of the time
SLOW_SECONDS = 3  # of CPU, for one input, with the instrumentation
STUCK_SECONDS = 60
_WAYS_OUT = {"socket.connect", "socket.sendto", "socket.getaddrinfo", "subprocess.Popen", "os.posix_spawn"}


class Campaign:
    def __init__(self, name: str, directory: Path, seconds: float) -> None:
        with atheris.instrument_imports(include=["firewall", "proxy", "sandboxd", "h11"]):
            self._target = importlib.import_module(f"fuzz.targets.{name}")
            self._seeds = [*self._target.seeds()]
            self._target.check(self._seeds[0])  # for what is imported on first use
        self._name, self._directory, self._seconds = name, directory, seconds
        self._executions, self._findings = 0, dict[str, int]()
        self._seconds_spent = Counter[str]()

    def run(self) -> None:
        (corpus := self._directory / "corpus").mkdir(exist_ok=True)
        for seed in self._seeds:
            (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
        words = (word.encode() for word in getattr(self._target, "WORDS", ["\0"]))
        (dictionary := self._directory / "words").write_text("".join(f'"{_escaped(word)}"\n' for word in words))
        flags = [f"-max_len={MAX_INPUT_BYTES}", f"-timeout={STUCK_SECONDS}", f"-artifact_prefix={self._directory}/"]
        sys.addaudithook(_stay_inside)
        self._deadline = time.monotonic() + self._seconds
        atheris.Setup([sys.argv[0], *flags, f"-dict={dictionary}", str(corpus)], self._try, custom_mutator=self._mutate)
        atheris.Fuzz()

    def _mutate(self, data: bytes, most: int, seed: int) -> bytes:
        """Few changes of bytes leave JSON or YAML valid, so a target can change its input by its structure too."""
        if hasattr(self._target, "mutate") and (chance := Random(seed)).random() < 0.7:
            try:
                return self._target.mutate(data, chance)[:most]
            except (ValueError, RecursionError):
                pass  # it has no structure left
        return atheris.Mutate(data, most)

    def _try(self, data: bytes) -> None:
        self._seconds_spent["short"] += self._check(data)
        if data and self._seconds_spent["long"] < STRETCHING_SHARE * self._seconds_spent.total():
            self._seconds_spent["long"] += self._check(stretched(data, STRETCHED_BYTES))
        if time.monotonic() > self._deadline:  # libFuzzer's own ending would not return to Python
            print(f"{self._name}: {self._executions:,} executions, {len(self._findings)} findings", flush=True)
            os._exit(bool(self._findings))

    def _check(self, data: bytes) -> float:
        start = time.process_time()
        try:
            self._target.check(data)
            assert time.process_time() - start < SLOW_SECONDS, "it took too long"
        except Exception as error:
            self._keep(data, error)
        self._executions += 1
        return time.process_time() - start

    def _keep(self, data: bytes, error: Exception) -> None:
        ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "/lib/python" not in frame.filename]
        name = f"{type(error).__name__}-{Path(ours[-1].filename).stem}-{ours[-1].lineno}"
        if name not in self._findings:
            print(f"{self._name}: found {self._directory / name}", flush=True)
        if len(data) < self._findings.get(name, sys.maxsize):
            self._findings[name] = len(data)
            (self._directory / name).write_bytes(data)
            (self._directory / f"{name}.txt").write_text("".join(traceback.format_exception(error)), errors="replace")


def _stay_inside(event: str, _: object) -> None:
    assert event not in _WAYS_OUT, f"a parser tried {event}"


def _escaped(word: bytes) -> str:
    return "".join(f"\\x{byte:02x}" for byte in word)


if __name__ == "__main__":
    Campaign(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])).run()
