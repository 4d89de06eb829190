"""The same as `kbench model`."""

from kbench.cli import main

if __name__ == "__main__":
    main("model")
