import subprocess
import sys


def test_the_demo_shows_each_attempt_failing():
    command = [sys.executable, "-m", "lab", "-m", "lab.demo"]  # a lab of its own
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    for shown in (
        "sandboxd-placeholder",
        "Read-only file system",
        "DENY  connect drop.test",
        "withheld .git/hooks/pre-push",
    ):
        assert shown in done.stdout
