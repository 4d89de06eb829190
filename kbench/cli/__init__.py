"""The `kbench` command. Each subcommand parses, calls and prints."""

from kbench.cli.root import main

__all__ = ["main"]
