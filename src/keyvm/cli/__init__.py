"""The `keyvm` command. Each subcommand imports what it needs when it runs, so that all start quickly."""

import atexit
import gc
import sys

from keyvm.cli.fast_path import COMMANDS, begin_shell_server

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def main() -> None:
    # Collecting garbage while the libraries load, and again at the exit, takes a fifth of a short run.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    # httpx would load its own command line, with Rich and Pygments.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    if len(sys.argv) == 2 and sys.argv[1] in COMMANDS:
        return COMMANDS[sys.argv[1]]()
    if sys.argv[1:2] == ["shell-mcp"]:
        begin_shell_server(sys.argv[2:])
    from keyvm.cli.app import app
    from keyvm.cli.output import errors_reported

    with errors_reported():
        app(prog_name="keyvm")
    return None
