"""How a daemon was started."""

import socket
from typing import NamedTuple

from sandboxd.api.succession import Predecessor


class Setup(NamedTuple):
    listener: socket.socket
    config: str
    metrics: socket.socket | None = None
    patience: float = 0  # seconds for which a stop lets runs finish
    own_listener: socket.socket | None = None  # if the others are systemd's, and so can be handed over
    predecessor: Predecessor | None = None
    lifeline: int | None = None  # of one command's own daemon, which keeps no spares and stops when this closes
