import socket
import ssl
from pathlib import Path

import httpx
import trustme


def serve_site(workspace, port=8000, address="0.0.0.0"):
    """Returns the exposed port."""
    workspace.write("/tmp/site.py", Path(__file__).with_name("site.py").read_bytes())
    server = f"python3 -I /tmp/site.py {address} {port}"
    workspace.sh(f"mkfifo /tmp/{port}; {server} >/tmp/{port} 2>/dev/null & read </tmp/{port}")
    return workspace.json("PUT", f"/ports/{port}")


def token_for(workspace, port=8000):
    return {"Authorization": "Bearer " + workspace.json("POST", f"/ports/{port}/tokens")["token"]}


def link_to(workspace, port=8000, **fields):
    return workspace.json("POST", f"/ports/{port}/links", json=fields)["url"]


class ToLoopback(httpx.HTTPTransport):
    """As a browser resolves names under localhost."""

    def handle_request(self, request):
        extensions = request.extensions | {"sni_hostname": request.url.host}
        url = request.url.copy_with(host="127.0.0.1")
        return super().handle_request(
            httpx.Request(
                request.method, url, headers=request.headers, stream=request.stream, extensions=extensions
            )
        )


def visitor(verify=False, **options):
    return httpx.Client(transport=ToLoopback(verify=verify), timeout=180, trust_env=False, **options)


def send_raw(url, head):
    url = httpx.URL(url)
    connection = socket.create_connection(("127.0.0.1", url.port), timeout=60)
    connection.sendall(head.format(host=url.netloc.decode()).encode())
    return connection


def operators_domain(folder):
    """The daemon's settings, their certificate, and a context that trusts it."""
    authority, trust = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    issued = authority.issue_cert("*.ports.example.test", "app.test", "other.test")
    issued.private_key_and_cert_chain_pem.write_to_path(folder / "both.pem")
    authority.configure_trust(trust)
    return (
        {"KEYVM_PORTS_DOMAIN": " Ports.Example.test", "KEYVM_PORTS_CERTIFICATE": folder / "both.pem"},
        issued,
        trust,
    )
