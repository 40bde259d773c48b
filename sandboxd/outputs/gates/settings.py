"""The key `safe-outputs.gates`."""

from sandboxd.policy.values import Strict


class Gates(Strict, frozen=True):
    secrets: bool = True
    dependencies: bool = True
