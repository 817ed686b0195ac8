"""`keyvm ws code`: Python on a kernel that keeps its variables."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from keyvm.cli.options import Key
from keyvm.cli.output import Json, connect, print_json, print_list, printable, tell

_TIMED_OUT = 124
ContextName = Annotated[str, typer.Option(help="Each context has variables of its own.")]


def code(
    key: Key,
    source: Annotated[str, typer.Argument(metavar="CODE", help="Python, or - to read it from stdin.")],
    context: ContextName = "default",
    restart: Annotated[bool, typer.Option("--restart", help="Start the kernel anew first.")] = False,
    timeout: Annotated[
        float, typer.Option(min=0.001, max=86_400, help="Interrupt it after this many seconds.")
    ] = 300,
    images: Annotated[
        Path | None, typer.Option(file_okay=False, help="Save its charts in this folder.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run Python as a notebook's cell. Its variables last until the next."""
    with connect(as_json) as client:
        text = sys.stdin.read() if source == "-" else source
        cell = client.get(key).code.run(text, context=context, restart=restart, timeout=timeout)
    for number, (kind, data) in enumerate(cell.images if images else (), 1):
        assert images
        images.mkdir(parents=True, exist_ok=True)
        (path := images / f"{cell.cell_id[:8]}-{number}.{kind}").write_bytes(data)
        tell(f"Saved {path}")
    if as_json:
        print_json(cell.model_dump(mode="json"))
    else:
        print(cell.stdout + "".join(f"{one.text}\n" for one in cell.outputs if one.text), end="")
        print(cell.stderr + (f"{cell.error.traceback}\n" if cell.error else ""), end="", file=sys.stderr)
        unsaved = ["Use --images FOLDER to save its pictures."] * bool(cell.images and not images)
        for remark in filter(None, (cell.note, *cell.notices, *unsaved)):
            tell(printable(remark))
    raise typer.Exit({"succeeded": 0, "timed_out": _TIMED_OUT}.get(cell.state, 1))


def contexts(
    key: Key,
    close: Annotated[str | None, typer.Option(metavar="NAME", help="End this context first.")] = None,
    as_json: Json = False,
) -> None:
    """List the contexts of `keyvm ws code`."""
    with connect(as_json) as client:
        workspace = client.get(key)
        if close:
            workspace.code.close(close)
        found = workspace.code.contexts()
    print_list(found, as_json, ("NAME", "STATE"), ((one.name, one.state) for one in found))
