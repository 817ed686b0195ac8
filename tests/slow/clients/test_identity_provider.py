"""Signing in through oidc-provider, which gives the address only at userinfo, as Okta does."""

import socket
import subprocess

import httpx
from harness import wait_until

PROVIDER = """
import Provider from "oidc-provider";
const [port, callback] = process.argv.slice(2);
new Provider(`http://127.0.0.1:${port}`, {
  clients: [{client_id: "keyvm", client_secret: "secret", redirect_uris: [callback]}],
  claims: {email: ["email", "email_verified"], profile: ["name"]},
  findAccount: (_, sub) => ({
    accountId: sub,
    claims: () => ({sub, email: `${sub}@example.com`, email_verified: true}),
  }),
}).listen(port, "127.0.0.1");
"""


def test_a_person_signs_in(new_daemon, tmp_path):
    subprocess.run(["npm", "install", "--silent", "--prefix", tmp_path, "oidc-provider@8"], check=True)
    (tmp_path / "provider.mjs").write_text(PROVIDER)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"ISSUER": f"http://127.0.0.1:{port}", "CLIENT_ID": "keyvm", "CLIENT_SECRET": "secret"}
    daemon = new_daemon(
        KEYVM_SIGNUP="open", **{f"KEYVM_OIDC_{name}": value for name, value in settings.items()}
    )
    command = ["node", tmp_path / "provider.mjs", str(port), f"{daemon.url}/console/oidc"]
    with subprocess.Popen(command) as provider, httpx.Client(trust_env=False) as browser:
        try:
            begun = wait_until(
                lambda: (
                    (answer := browser.post(f"{daemon.url}/v1/auth/oidc/start")).is_success and answer.json()
                ),
                "the provider",
            )
            page = browser.get(begun["url"], follow_redirects=True)
            for form in ({"prompt": "login", "login": "ada", "password": "any"}, {"prompt": "consent"}):
                page = browser.post(page.url, data=form, follow_redirects=True)
            back = {name: page.url.params[name] for name in ("code", "state")}
            signed_in = browser.post(
                f"{daemon.url}/v1/auth/oidc/finish", json={"token": begun["token"], **back}
            )
        finally:
            provider.terminate()
    assert signed_in.json()["user"]["email"] == "ada@example.com"
