"""Single values, as the YAML parser gives them."""

from ruamel.yaml.comments import TaggedScalar
from ruamel.yaml.scalarbool import ScalarBoolean

from sandboxd.policy.locations import Invalid, Location


def scalar(node: object, location: Location) -> object:
    if isinstance(node, TaggedScalar):
        raise Invalid(location, "YAML takes a word that starts with ! for a tag; put the value in quotes")
    if isinstance(node, ScalarBoolean):
        return bool(node)
    return next((kind(node) for kind in (bool, int, float, str) if isinstance(node, kind)), node)


def as_written(node: object, location: Location) -> str:
    if isinstance(node, bool):
        return str(node).lower()
    # YAML has already turned 3.10 into 3.1, and 007 into 7.
    if isinstance(node, str) or type(node) is int or (isinstance(node, int) and node == 0):
        return str(node)
    raise Invalid(location, "put the value in quotes, to keep it as written")
