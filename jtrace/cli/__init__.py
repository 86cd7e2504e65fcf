"""The `jtrace` command: argument parsing and printing."""

from jtrace.cli.commands import main

__all__ = ["main"]
