"""A site to sign in to. It checks codes and passkeys itself, with no code of keyvm's."""

import base64
import contextlib
import hashlib
import http.server
import json
import secrets
import time
from urllib.parse import parse_qsl

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.twofactor.totp import TOTP
from resources.egress.servers import HOST, serving

TOTP_KEY = "GEZDGNBVGY3TQOJQGEZDGNBVGY3TQOJQ"
_EMAIL = "<label>Email <input name=email type=email></label>"
_PASSWORD = "<label>Password <input name=password type=password></label>"
_SEARCH = "<form><input name=q placeholder=Search></form>"
_PASSKEY = """<button id=go>{label} a passkey</button><script>
const text = (buffer) => btoa(String.fromCharCode(...new Uint8Array(buffer)));
const challenge = new TextEncoder().encode("{challenge}");
go.onclick = async () => {{
  const body = new URLSearchParams({fields});
  await fetch(location.pathname, {{method: "POST", body}});
  location = "/orders";
}}</script>"""
_MAKE = """await navigator.credentials.create({publicKey: {challenge, rp: {name: "Shop"},
  user: {id: new Uint8Array([7]), name: "a", displayName: "a"},
  pubKeyCredParams: [{type: "public-key", alg: -7}], authenticatorSelection: {residentKey: "required"},
}}).then((made) => ({key: text(made.response.getPublicKey())}))"""
_USE = """await navigator.credentials.get({publicKey: {challenge}}).then(({response: r}) =>
  ({data: text(r.authenticatorData), client: text(r.clientDataJSON), signature: text(r.signature)}))"""


def _form(action, *fields):
    return f"{_SEARCH}<form method=post action='{action}'>{''.join(fields)}<button>Go on</button></form>"


class Shop(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _answer(self, body="", status=200, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Type": "text/html; charset=utf-8"}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self):
        shop, cookie = self.server, self.headers.get("Cookie", "").partition("=")[2]
        if self.path == "/away":
            return self._answer(status=302, Location=f"{shop.other}/login")
        pages = {
            "/login": _form("/login", _EMAIL, _PASSWORD),
            "/steps": _form("/steps", _EMAIL),
            "/leaky": _form(f"{shop.other}/login", _EMAIL, _PASSWORD),
            "/signup": _form("/signup", _EMAIL, _PASSWORD, "<input name=again type=password>"),
            "/enrol": _PASSKEY.format(label="Make", challenge=shop.challenge, fields=_MAKE),
            "/passkey": _PASSKEY.format(label="Use", challenge=shop.challenge, fields=_USE),
            "/orders": f"Orders of {shop.sessions.get(cookie, 'nobody')}",
        }
        return self._answer(pages.get(self.path, ""))

    def _let_in(self, name):
        self.server.sessions[cookie := secrets.token_hex()] = name
        self._answer(status=303, Location="/orders", Set_Cookie=f"session={cookie}")

    def _verify_passkey(self, sent):
        shop = self.server
        data, client, signature = (base64.b64decode(sent[name]) for name in ("data", "client", "signature"))
        shop.public_key.verify(signature, data + hashlib.sha256(client).digest(), ec.ECDSA(hashes.SHA256()))
        assert base64.urlsafe_b64decode(json.loads(client)["challenge"] + "==").decode() == shop.challenge
        before, shop.count = shop.count, int.from_bytes(data[33:37])
        assert shop.count > before, "a copy of the passkey"

    def do_POST(self):
        shop, pairs = self.server, parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode())
        shop.seen.append(sent := dict(pairs))
        carried = f"<input type=hidden name=email value='{sent.get('email')}'>"
        if self.path == "/steps":
            return self._answer(_form("/login", carried, _PASSWORD))
        if self.path == "/signup" and sent["password"] == sent["again"]:
            shop.passwords[sent["email"]] = sent["password"]
        elif self.path == "/enrol":
            shop.public_key = serialization.load_der_public_key(base64.b64decode(sent["key"]))
            return self._answer()
        elif self.path == "/passkey":
            self._verify_passkey(sent)
            return self._let_in("the holder of the passkey")
        elif self.path == "/code":
            totp = TOTP(base64.b32decode(TOTP_KEY), 6, hashes.SHA1(), 30)
            if "".join(value for name, value in pairs if name == "d").encode() in (
                totp.generate(time.time() - late) for late in (0, 30)
            ):
                return self._let_in(sent["email"])
        if not sent.get("password") or shop.passwords.get(sent.get("email")) != sent["password"]:
            return self._answer("Wrong", 403)
        if sent["email"] in shop.wants_code:
            return self._answer(_form("/code", carried, *["<input name=d maxlength=1>"] * 6))
        return self._let_in(sent["email"])


@contextlib.contextmanager
def shops():
    """A shop, and its twin on another port. `seen` has the forms that each was sent."""
    with serving(Shop) as shop, serving(Shop) as twin:
        for one, other in ((shop, twin), (twin, shop)):
            one.origin, one.other = (f"http://{HOST}:{server.port}" for server in (one, other))
            one.passwords, one.sessions, one.wants_code = {}, {}, set()
            one.challenge, one.count = secrets.token_hex(), 0
        yield shop, twin
