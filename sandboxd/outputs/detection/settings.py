"""The key `safe-outputs.threat-detection`."""

from sandboxd.policy.values import Strict


class Detection(Strict, frozen=True):
    enabled: bool = True
