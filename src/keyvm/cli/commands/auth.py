"""`keyvm auth` and `keyvm console`."""

import getpass
import sys
from typing import Annotated

import typer

from keyvm.cli.output import Json, print_json, printable
from keyvm.cli.session import as_person
from keyvm.common.errors import KeyvmError

app = typer.Typer(no_args_is_help=True, help="Sign in to a team's server, which KEYVM_API_URL names.")


def read_secret(prompt: str, *, twice: bool = False) -> str:
    """Read a secret from a prompt or stdin. An argument would show in the shell's history and in `ps`."""
    if not sys.stdin.isatty():
        return sys.stdin.readline().removeprefix("\ufeff").rstrip("\r\n")
    secret = getpass.getpass(f"{prompt}: ")
    if twice and getpass.getpass("Again: ") != secret:
        raise typer.BadParameter("The two differ.")
    return secret


@app.command()
def signup(
    email: Annotated[str, typer.Option(prompt=True)],
    name: Annotated[str | None, typer.Option(help="The name that others see.")] = None,
    invitation: Annotated[str | None, typer.Option(metavar="LINK", help="Join that organization.")] = None,
) -> None:
    """Make an account. The password is asked for, or read from standard input."""
    from keyvm.client.people import token_of

    body = {"email": email, "display_name": name, "invitation": invitation and token_of(invitation)}
    with as_person() as client:
        signed_in = client.enter("signup", body | {"password": read_secret("Password", twice=True)})
    print(f"Signed up as {signed_in.user.email}")
    if signed_in.first_key:
        print(f"Your first key, shown this once: {signed_in.first_key.secret}")


@app.command()
def login(
    email: Annotated[
        str | None, typer.Option(help="Without it, paste a link from the console's Account page.")
    ] = None,
) -> None:
    """Sign in. The password or the link is asked for, or read from standard input."""
    from keyvm.client.people import token_of

    with as_person() as client:
        if email:
            signed_in = client.enter("login", {"email": email, "password": read_secret("Password")})
        else:
            link = read_secret("A sign-in link from the console's Account page (or run this with --email)")
            signed_in = client.enter("links/redeem", {"token": token_of(link)})
    print(f"Signed in as {printable(signed_in.user.email)}")


@app.command()
def logout() -> None:
    """End this session."""
    with as_person() as client:
        try:
            if client.sign_in:
                client.request("POST", "/v1/auth/logout").close()
        except KeyvmError as error:
            if error.status != 401:
                raise
        client.keep(None)
    print("Signed out")


@app.command()
def status(as_json: Json = False) -> None:
    """Say who is signed in, and in which organizations."""
    from keyvm.models.teams import PersonalMe

    with as_person(as_json) as client:
        me = client.call(PersonalMe, "GET", "/v1/me")
    if as_json:
        return print_json(me.model_dump(mode="json") | {"url": client.url})
    print(printable(f"{me.user.email} at {client.url}"))
    for organization in me.memberships:
        print(printable(f"  {organization.role} of {organization.name}"))
    return None


@app.command()
def token() -> None:
    """Print a new session token, for KEYVM_SESSION_TOKEN. Whoever has it can do all that you can."""
    from keyvm.client.people import token_of
    from keyvm.models.teams import Link, SignedIn

    with as_person() as client:
        link = client.call(Link, "POST", "/v1/auth/links")
        print(
            client.call(
                SignedIn, "POST", "/v1/auth/links/redeem", {"token": token_of(link.url)}
            ).session_token
        )


@app.command()
def reset(email: Annotated[str, typer.Argument(help="The person's address.")]) -> None:
    """As the operator, print a link with which a person sets a new password."""
    from keyvm.models.teams import Link

    with as_person() as client:
        print(client.as_operator(Link, "password-resets", {"email": email}).url)


def console(
    browser: Annotated[bool, typer.Option(help="Open the link, besides printing it.")] = True,
) -> None:
    """Open the console, signed in. The link works once, within five minutes."""
    import webbrowser

    from keyvm.models.teams import Link

    with as_person() as client:
        link = client.call(Link, "POST", "/v1/auth/links")
    print(link.url, flush=True)
    if browser:
        webbrowser.open(link.url)
