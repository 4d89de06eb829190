"""The same as `kbench ops`."""

from kbench.cli import main

if __name__ == "__main__":
    main("ops")
