"""Items as Markdown, for the job's summary and for a person who approves."""

from sandboxd.outputs.item import Item


def preview(item: Item) -> str:
    return "\n".join(f"- {name}: {value}" for name, value in item.fields.items())
