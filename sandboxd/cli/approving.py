"""A person's word on each output: from a list, on the terminal, or in the console."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial

from sandboxd.cli.item_text import changes_in, fields_in
from sandboxd.cli.output import write_all, write_lines
from sandboxd.errors import Refusal
from sandboxd.outputs.applying.trail import Declined
from sandboxd.outputs.item import Item
from sandboxd.outputs.proposals import Vetted

NOT_APPROVED = "the person who was asked did not approve it"


def approval(
    numbers: str | None, vetted: Vetted, environment: Mapping[str, str]
) -> Callable[[list[Item]], Mapping[int, str]]:
    """What it returns gives the reason for each item that is not approved, by its number."""
    if numbers is not None:
        if not re.fullmatch(r"([0-9]{1,9}(,|\Z))*", listed := numbers.replace(" ", "")):
            raise Refusal("--approve takes the items' numbers that `outputs vet` prints, as in 1,3")
        approved = {*map(int, filter(None, listed.split(",")))}
        return partial(_declined, lambda item: item.number in approved)
    try:
        return partial(_declined, partial(_ask, os.open("/dev/tty", os.O_RDWR)))
    except OSError:
        from sandboxd.cli.queueing import Waiter

        return Waiter(vetted, environment).objections


def _declined(is_approved: Callable[[Item], bool], items: list[Item]) -> dict[int, str]:
    return {item.number: Declined(NOT_APPROVED) for item in items if not is_approved(item)}


def _ask(terminal: int, item: Item) -> bool:
    text = "\n\n".join(filter(None, [f"Item {item.number}: {item.type.name}", fields_in(item), changes_in(item)]))
    write_lines(terminal, ["", *text.expandtabs().split("\n")])
    write_all(terminal, f"Apply item {item.number}? [y/N] ".encode())
    return os.read(terminal, 4096).strip().lower() in (b"y", b"yes")
