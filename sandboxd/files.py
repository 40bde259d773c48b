"""Small files, read and written whole."""

import os

from sandboxd.errors import Refusal


def read_whole(source: str | int, most: int, too_large: str, shown: str = "") -> bytes:
    """Raises Refusal, with `too_large` if there are over `most` bytes. A descriptor is closed."""
    try:
        with open(source, "rb") as file:
            # A read sets aside all that it asks for. A pipe has no size.
            content = file.read(min(os.fstat(file.fileno()).st_size or most, most) + 1)
    except OSError as error:
        raise Refusal(f"cannot read {shown or source}: {error.strerror}") from None
    if len(content) > most:
        raise Refusal(too_large)
    return content


def write_whole(target: os.PathLike[str], content: bytes) -> None:
    """Whole or not at all, and never through a link."""
    draft = os.path.join(os.path.dirname(target), f".{os.urandom(8).hex()}")
    try:
        with open(draft, "xb") as file:
            file.write(content)
        os.replace(draft, target)
    finally:
        if os.path.lexists(draft):
            os.unlink(draft)
