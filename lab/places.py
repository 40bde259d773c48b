"""Where things are in the lab."""

import os
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
SANDBOXD = str(Path(sys.executable).with_name("sandboxd"))
AGENTS = CHECKOUT / ".tools/agents/node_modules"

# On the lab's loopback, so every address in them is the lab's own. The first is reserved for documentation.
PUBLIC_PREFIX, PRIVATE_PREFIX = "203.0.113.", "10.99.0."
LAB_NETWORKS = (f"{PUBLIC_PREFIX}1/24", f"{PRIVATE_PREFIX}1/24")
IPV6_PREFIX = "2001:db8::"  # also for documentation; a site adds its own address
DNS_ADDRESS = f"{PUBLIC_PREFIX}1"


def scratch() -> Path:
    if "LAB_SCRATCH" not in os.environ:
        raise SystemExit("This runs only in the lab: use make, or `.venv/bin/python -m lab -m MODULE`.")
    return Path(os.environ["LAB_SCRATCH"])
