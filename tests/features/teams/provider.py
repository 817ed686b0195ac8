"""An OpenID provider on loopback, which signs in whoever its `claims` name."""

import base64
import contextlib
import hashlib
import http.server
import json
import time
from urllib.parse import parse_qsl, urlencode, urlsplit

from joserfc import jwt
from joserfc.jwk import RSAKey
from resources.egress.servers import serving


class _Provider(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _answer(self, status, document=None, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Type": "application/json"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def do_GET(self):
        provider, (_, _, path, query, _) = self.server, urlsplit(self.path)
        if path == "/authorize":
            asked = provider.asked = dict(parse_qsl(query))
            self._answer(
                302, Location=f"{asked['redirect_uri']}?{urlencode({'code': 'a', 'state': asked['state']})}"
            )
        elif path == "/me":
            self._answer(200, {"sub": provider.claims["sub"]} | provider.user_info)
        elif path == "/keys":
            self._answer(200, {"keys": [provider.published.as_dict(private=False)]})
        else:
            places = {
                "issuer": "",
                "authorization_endpoint": "/authorize",
                "token_endpoint": "/token",
                "jwks_uri": "/keys",
                "userinfo_endpoint": "/me",
            }
            self._answer(200, {name: provider.url + place for name, place in places.items()})

    def do_POST(self):
        provider, form = (
            self.server,
            dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode())),
        )
        challenge = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).decode()
        assert challenge.rstrip("=") == provider.asked["code_challenge"]
        assert self.headers["Authorization"] == f"Basic {base64.b64encode(b'keyvm:secret').decode()}"
        claims = {"iss": provider.url, "aud": "keyvm", "iat": int(time.time()), "exp": int(time.time()) + 60}
        claims |= {"nonce": provider.asked["nonce"], "email_verified": True} | provider.claims
        claims = {name: value for name, value in claims.items() if value is not None}
        self._answer(
            200,
            {
                "access_token": "a",
                "token_type": "Bearer",
                "id_token": jwt.encode({"alg": "RS256"}, claims, provider.key),
            },
        )


@contextlib.contextmanager
def openid_provider():
    with serving(_Provider) as provider:
        provider.url = f"http://127.0.0.1:{provider.port}"
        provider.key = provider.published = RSAKey.generate_key(2048)
        provider.user_info = {}
        provider.settings = {
            "KEYVM_OIDC_ISSUER": provider.url,
            "KEYVM_OIDC_CLIENT_ID": "keyvm",
            "KEYVM_OIDC_CLIENT_SECRET": "secret",
        }
        yield provider
