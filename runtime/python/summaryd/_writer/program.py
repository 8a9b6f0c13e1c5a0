"""The summaryd binary that ships inside this package."""

import os
import sys

PATH = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "_bin", "summaryd")


def main() -> None:
    """The `summaryd` command, which replaces this process with the binary.

    argv[0] stays this script's path, so that the binary finds `tensorboard` beside it.
    """
    os.execv(PATH, sys.argv)
