"""A person's word on each output."""

import os
import re
from collections.abc import Callable

from sandboxd.cli.output import write_all, write_lines
from sandboxd.errors import Refusal
from sandboxd.outputs.applying import preview
from sandboxd.outputs.item import Item


def approver(numbers: str | None) -> Callable[[Item], bool]:
    """With no list of approved items, it asks on the terminal."""
    if numbers is not None:
        if not re.fullmatch(r"([0-9]{1,9}(,|\Z))*", listed := numbers.replace(" ", "")):
            raise Refusal("--approve takes the items' numbers that `outputs vet` prints, as in 1,3")
        approved = {*map(int, filter(None, listed.split(",")))}
        return lambda item: item.number in approved
    try:
        terminal = os.open("/dev/tty", os.O_RDWR)
    except OSError:
        raise Refusal("a person must approve each item, and there is no terminal; list them with --approve") from None

    def ask(item: Item) -> bool:
        write_lines(terminal, ["", *preview(item).expandtabs().split("\n")])
        write_all(terminal, f"Apply item {item.number}? [y/N] ".encode())
        return os.read(terminal, 4096).strip().lower() in (b"y", b"yes")

    return ask
