"""The order of writing: the log's, except that what is named comes before what names it."""

from collections.abc import Iterator, Set

from sandboxd.outputs.applying.text import ids_in
from sandboxd.outputs.item import Item


def in_order(items: list[Item]) -> Iterator[Item]:
    waiting = {item.number: item for item in items}
    makers = {item.fields["temporary_id"]: item.number for item in items if is_named(item)}
    lines = {item.number for item in items if item.type.name == "create_pull_request_review_comment"}
    needs = {item.number: {makers[name] for name in item.needs & makers.keys()} for item in items}
    wishes = {item.number: {makers[name] for name in ids_in(item) & makers.keys()} - {item.number} for item in items}
    for item in items:
        wishes[item.number] |= needs[item.number] | (lines if item.type.name == "submit_pull_request_review" else set())
    while waiting:
        due = _wished_by(next(iter(waiting)), wishes, waiting.keys())
        while due:
            number = next((each for each in due if waiting.keys().isdisjoint(wishes[each])), None)
            # Texts name each other in a circle. One that can be completed later goes first.
            number = number or next(n for n in due if is_named(waiting[n]) and waiting.keys().isdisjoint(needs[n]))
            due.remove(number)
            yield waiting.pop(number)


def _wished_by(first: int, wishes: dict[int, set[int]], waiting: Set[int]) -> list[int]:
    """With itself, and at any remove."""
    found, new = set[int](), {first}
    while new:
        found |= new
        new = {other for each in new for other in wishes[each] if other in waiting} - found
    return sorted(found)


def is_named(item: Item) -> bool:
    return item.type.creates and "temporary_id" in item.fields
