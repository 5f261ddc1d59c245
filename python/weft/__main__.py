"""The command `weft`: it becomes the tool that the package holds."""

import os
import signal
import sys


def main() -> None:
    # Python ignores these, and the tool's ranks would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    tool = os.path.join(os.path.dirname(__file__), "bin", "weft")
    os.execv(tool, [tool, *sys.argv[1:]])


if __name__ == "__main__":
    main()
