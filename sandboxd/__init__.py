"""Run AI coding agents on CI runners with all of the tools and none of the secrets."""

import sys

__version__ = "0.1.0"

if sys.version_info < (3, 11, 5):  # before any pattern is compiled; every process starts in this package
    from sandboxd.possessive import mend

    mend()
