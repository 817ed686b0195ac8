"""`keyvm egress`: what a workspace may connect to."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from keyvm.cli.options import Key
from keyvm.cli.output import Json, connect, print_json, tell

if TYPE_CHECKING:
    from keyvm.models.egress import EgressView

app = typer.Typer(no_args_is_help=True, help="See and change what a workspace may connect to.")

# A change takes the present policy, and returns a new mode and list of hosts, or None to keep them.
Change = Callable[["EgressView"], tuple[str, list[str]] | None]


@app.command()
def show(key: Key, as_json: Json = False) -> None:
    """Show the policy and what it has denied lately."""
    view = _apply(key, lambda _: None, as_json)
    if not as_json:
        for denial in view.denials:
            port = f" port {denial.port}" if denial.port else ""
            print(f"denied: {denial.host}{port} ({denial.reason}, {denial.count}x)")


@app.command()
def allow(
    key: Key,
    hosts: Annotated[list[str], typer.Argument(help="Domains, *.domain, addresses or ranges.")],
    as_json: Json = False,
) -> None:
    """Allow more hosts, at once. The mode none becomes allowlist."""

    def add(view: "EgressView") -> tuple[str, list[str]] | None:
        if view.mode == "internet":
            tell(
                "Nothing changed: the mode internet allows every public host. For a private address, set "
                "KEYVM_EGRESS_PERMIT; to allow only some hosts, first set the mode allowlist."
            )
            return None
        return "allowlist" if view.mode == "none" else view.mode, [*view.allow, *hosts]

    _apply(key, add, as_json)


@app.command("set")
def set_mode(
    key: Key,
    mode: Annotated[str, typer.Argument(help="none, registries, allowlist or internet.")],
    as_json: Json = False,
) -> None:
    """Change the mode, at once. The modes none and internet empty the list of allowed hosts."""
    mode = mode.lower()
    _apply(key, lambda view: (mode, [] if mode in ("none", "internet") else view.allow), as_json)


def _apply(key: str, change: Change, as_json: bool) -> "EgressView":
    with connect(as_json) as client:
        workspace = client.get(key)
        view = workspace.egress()
        if wanted := change(view):
            view = workspace.set_egress(*wanted)
    if as_json:
        print_json(view.model_dump(mode="json"))
    else:
        print(f"mode: {view.mode}")
        for name, hosts in (("registries", view.registries), ("allow", view.allow)):
            if hosts:
                print(f"{name}: {' '.join(hosts)}")
        if view.ceiling:
            print(f"the project's ceiling: {' '.join([view.ceiling.mode, *view.ceiling.allow])}")
    return view
