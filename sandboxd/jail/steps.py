"""A jail's filesystem as data. Parents come first. `at` is a path in the jail."""

from typing import Literal

from msgspec import Struct


class Patch(Struct, frozen=True):
    """A difference from what a step would show. It lives in a layer of its own, never on the host."""

    kind: Literal["directory", "file", "absent", "link"]
    path: str  # relative to the step
    text: str | None = None  # a file's content or a link's target; with none, it is made only if missing, to mount on


class Owner(Struct, frozen=True):
    """The ids on the host that appear as the run's own."""

    uid: int
    gid: int


class _Step(Struct, frozen=True, tag_field="step", tag=str.lower, omit_defaults=True):
    at: str
    why: str


class Overlay(_Step, frozen=True):
    """A host directory, through which no socket connects. With a `layer`, writes go there."""

    source: str
    layer: str | None = None
    owner: Owner | None = None
    optional: bool = False  # if it cannot be mounted, it is covered and the record says so
    patches: list[Patch] = []


class Cover(_Step, frozen=True):
    """An empty, read-only tmpfs."""

    patches: list[Patch] = []


class Scratch(_Step, frozen=True):
    """An empty directory on disk."""

    layer: str
    mode: int
    writable: bool = True  # or else only the daemon adds to it
    patches: list[Patch] = []


class Bind(_Step, frozen=True):
    """A host directory or regular file itself."""

    source: str
    is_directory: bool
    writable: bool = False
    owner: Owner | None = None
    optional: bool = False


class Text(_Step, frozen=True):
    """A read-only file, mounted over one that no patch can reach."""

    text: str


class Pin(_Step, frozen=True):
    """What is there already, mounted on itself so that it cannot be renamed or removed."""

    writable: bool = False


class Device(_Step, frozen=True):
    """A character device that the operator allows and the caller may use."""

    number: int


Step = Overlay | Cover | Scratch | Bind | Text | Pin | Device
