"""Runs a module until standard input closes, so that no server outlives whoever started it.

Usage: python -m tethered MODULE [ARGUMENT]...
"""

import os
import runpy
import sys
import threading


def exit_when_orphaned() -> None:
    while os.read(0, 1024):
        pass
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=exit_when_orphaned, daemon=True).start()
    sys.argv = sys.argv[1:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
