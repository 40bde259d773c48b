"""A run's record as AWF's log files, and `awf logs`, which reads them.

Every `awf` call loads the writing half, so that half imports nothing that `sandboxd run` does not, but datetime.
"""

from sandboxd.awf.logs.writing import Logs

__all__ = ["Logs", "main"]


def main(arguments: list[str]) -> int:
    """`arguments` are those after `awf logs`. Returns the exit status."""
    from sandboxd.awf.logs.commands import dispatch

    return dispatch(arguments)
