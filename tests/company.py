"""Setting a caller up as a company would."""

import os


def write(caller, top, contents):
    """Files of the caller's own, by their paths below `top`."""
    for name, content in contents.items():
        caller.on_host(f"mkdir -p '{(top / name).parent}'")
        (top / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        os.chown(top / name, caller.uid, caller.uid)


def forget_trust_variables(caller, internet, but=""):
    for name in internet.trust_variables().keys() - but.split():
        del caller.environment[name]
