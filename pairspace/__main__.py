"""The `pairspace` program: the command line, in a process that starts and ends quickly."""

import atexit
import os
import sys

from pairspace.cli import main
from pairspace.cli.group import users_modules
from pairspace.runtime import start_up

_succeeded = False


def run() -> None:
    global _succeeded
    atexit.register(_leave)  # the first to be registered runs last
    start_up.owns_process = True
    try:
        main()
    except SystemExit as leaving:
        _succeeded = not leaving.code
        raise


def _leave() -> None:
    """Taking torch apart takes half a second. A user's head may need it, to close its files."""
    if _succeeded and not users_modules():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    run()
