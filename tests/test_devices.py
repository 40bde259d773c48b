"""Named devices. Each "GPU" is the kernel's /dev/zero under another name, in a /dev that only its daemon has."""

import pytest

OWN_DEV = """
    mount -t tmpfs -o mode=755 dev /dev; cd /dev; mkdir dri; mknod -m 666 null c 1 3
    for name in gpu0 gpu1 dri/card0 other; do mknod -m 666 $name c 1 5; done
    mknod -m 600 gpu-of-roots c 1 5; ln -s other gpu-link; install -m 666 null gpu-file; exec "$@"
"""


@pytest.fixture
def caller(alice, operate):
    settings = {"ceiling": {"devices": ["/dev/gpu*", "/dev/dri/*", "/dev/null"]}}
    operate(settings, alice, wrapper=["unshare", "--mount", "sh", "-ec", OWN_DEV, "sh"])
    return alice


def test_a_jail_gets_the_devices_that_it_names_and_no_others(caller):
    script = "ls /dev/gpu* /dev/dri/* /dev/other; head -c 3 /dev/gpu1 | wc -c"
    assert caller.run(script).stdout == "0\n"
    flags = ("--device=/dev/gpu[01]", "--device=/dev/dri/*", "--device=/dev/gpu0")
    assert caller.output(script, *flags).split() == ["/dev/dri/card0", "/dev/gpu0", "/dev/gpu1", "3"]
    assert ["/dev/gpu0", "device", "--device"] in map(str.split, caller.output("", "--dry-run", *flags).splitlines())
    for device, said in {
        "/dev/other": "/dev/other is over the operator's ceiling",
        "/dev/gpu-link": "/dev/other is over the operator's ceiling",
        "/dev/gpu-of-roots": "that you may read and write",
        "/dev/null": "a jail has its own",
        "/dev/dri": "write /dev/dri/*",
        "/dev/absent*": "matches no device\n",
        "/dev/gpu-file": "not a character device",
        "/dev/../etc/passwd": "a path below /dev",
    }.items():
        done = caller.run("echo ran", f"--device={device}")
        assert (done.returncode, done.stdout) == (125, "") and said in done.stderr


def test_none_is_allowed_unless_the_operator_says_so(root):
    assert "ceiling.devices" in root.run("true", "--device=/dev/kmsg").stderr
