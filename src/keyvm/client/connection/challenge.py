"""Checks that a server on plain HTTP knows our credential, before the credential is sent to it.

Any local user can take a loopback port once its daemon has ended. The check is made on each new connection,
so nothing can change between it and the requests that follow.
"""

import contextlib
import hashlib
import hmac
import secrets
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import h11
import httpcore
import httpx
from pydantic import ValidationError

from keyvm.client.connection.wire import RefusedError
from keyvm.models.proofs import SESSION_NAME_LENGTH, Proof, sign_challenge

_MAX_ANSWER_BYTES = 64 << 10
ANSWER_SECONDS = 30
_CONNECTED = "connection.connect_tcp.complete"


class Challenge:
    """One request for a proof, and the check of its answer. This class does no I/O."""

    def __init__(self, url: str, credential: str) -> None:
        self._url = url
        if credential.startswith("sfk_"):
            name, _, secret = credential.removeprefix("sfk_").partition("_")
            secret_sha256 = hashlib.sha256(secret.encode()).hexdigest()
        else:
            secret_sha256 = hashlib.sha256(credential.encode()).hexdigest()
            name = secret_sha256[:SESSION_NAME_LENGTH]
        nonce = secrets.token_hex(16)
        port = httpx.URL(url).port or 80
        self._expected = sign_challenge(secret_sha256, nonce, port)
        self._asked = httpx.URL(f"{url}/v1/proof", params={"credential": name, "nonce": nonce, "port": port})
        self._http = h11.Connection(h11.CLIENT)
        self._status = 0
        self._body = b""

    def question(self) -> bytes:
        head = h11.Request(method="GET", target=self._asked.raw_path, headers=[(b"Host", self._asked.netloc)])
        return self._http.send(head) + self._http.send(h11.EndOfMessage())

    def receive(self, data: bytes) -> bool:
        """Take more of the answer, and tell whether it is whole. A wrong answer raises KeyvmError."""
        self._http.receive_data(data)
        while (event := self._http.next_event()) is not h11.NEED_DATA:
            if isinstance(event, h11.Response):
                self._status = event.status_code
            elif isinstance(event, h11.Data) and len(self._body) < _MAX_ANSWER_BYTES:
                self._body += event.data
            else:
                self._verify()
                if self._http.their_state is h11.MUST_CLOSE:
                    message = f"The server at {self._url} closes each connection, so none can be checked."
                    raise RefusedError("protocol_error", message, hint="Turn on keep-alive in the proxy.")
                return True
        return False

    def _verify(self) -> None:
        with contextlib.suppress(ValidationError):
            proof = Proof.model_validate_json(self._body).proof
            if hmac.compare_digest(proof.encode(), self._expected.encode()):
                return
        if self._status not in (200, 401):
            request = httpx.Request("GET", self._asked)
            raise RefusedError.from_response(
                httpx.Response(self._status, content=self._body, request=request)
            )
        raise RefusedError(
            "unauthenticated",
            f"The server at {self._url} does not know this credential, so it was not sent.",
            reason="server_unverified",
            hint="The credential may be wrong or have ended. Otherwise the daemon has moved to another port, "
            "or is an older keyvm: run `keyvm env` again, or upgrade it.",
            status=401,
        )


@contextlib.contextmanager
def _as_failed_connection() -> Iterator[None]:
    """Report a failure as a failed connection. The real request is not sent yet, so it can be retried."""
    try:
        yield
    except (h11.ProtocolError, httpcore.NetworkError, httpcore.TimeoutException) as error:
        raise httpx.ConnectError("the connection broke before the server had answered") from error


async def check_server(
    url: str,
    credential: str,
    write: Callable[[bytes], Awaitable[None]],
    read: Callable[[int], Awaitable[bytes]],
) -> None:
    challenge = Challenge(url, credential)
    with _as_failed_connection():
        await write(challenge.question())
        while not challenge.receive(await read(_MAX_ANSWER_BYTES)):
            pass


def on_connect(url: str, credential: str) -> dict[str, Any]:
    """Return the extensions of an asynchronous httpx request that check each connection which it opens."""

    async def trace(event: str, details: dict[str, Any]) -> None:
        if event == _CONNECTED:
            stream = details["return_value"]
            try:
                await check_server(
                    url, credential, stream.write, lambda size: stream.read(size, ANSWER_SECONDS)
                )
            except BaseException:
                await stream.aclose()
                raise

    return {"trace": trace}


def on_blocking_connect(url: str, credential: str) -> dict[str, Any]:
    """Return what `on_connect` does, for a blocking request."""

    def trace(event: str, details: dict[str, Any]) -> None:
        if event == _CONNECTED:
            stream = details["return_value"]
            challenge = Challenge(url, credential)
            try:
                with _as_failed_connection():
                    stream.write(challenge.question())
                    while not challenge.receive(stream.read(_MAX_ANSWER_BYTES, ANSWER_SECONDS)):
                        pass
            except BaseException:
                stream.close()
                raise

    return {"trace": trace}
