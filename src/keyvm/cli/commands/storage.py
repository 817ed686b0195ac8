"""`keyvm df` and `keyvm prune`."""

from typing import Annotated

import typer

from keyvm.cli.output import Json, connect, in_units, print_json, print_table


def df(as_json: Json = False) -> None:
    """Show what the disk is used for, and what `keyvm prune` would free."""
    with connect(as_json) as client:
        use = client.storage()
    if as_json:
        return print_json(use.model_dump())
    unused = {one.kind: one.bytes for one in use.reclaimable}
    rows = ((one.kind, one.count, in_units(one.bytes), in_units(unused.get(one.kind, 0))) for one in use.used)
    print_table(("KIND", "COUNT", "SIZE", "RECLAIMABLE"), rows)
    return print(
        f"{in_units(use.free_bytes)} are free. Images share files with the cache, which you may delete."
    )


def prune(
    everything: Annotated[
        bool,
        typer.Option(
            "--all", help="Also remove cached build steps, templates' snapshots and the last day's uploads."
        ),
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be removed.")] = False,
    as_json: Json = False,
) -> None:
    """Remove the images, blobs, uploads and checkpoints that nothing needs, also while work runs."""
    with connect(as_json) as client:
        pruned = client.prune(all=everything, dry_run=dry_run)
    if as_json:
        return print_json(pruned.model_dump())
    if pruned.removed:
        print_table(
            ("KIND", "COUNT", "SIZE"), ((one.kind, one.count, in_units(one.bytes)) for one in pruned.removed)
        )
    return print(
        f"{'Would free' if dry_run else 'Freed'} {in_units(sum(one.bytes for one in pruned.removed))}"
    )
