"""The `secateur` command. Nothing here imports PyTorch until a command runs."""

import sys
from collections.abc import Sequence

import typer

from secateur.cli.commands import app


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        return app(arguments, prog_name="secateur", standalone_mode=False, obj=arguments) or 0
    except typer.TyperException as error:
        print(f"error: {error.format_message()}", file=sys.stderr)
        return error.exit_code
