"""Making and checking what a login holds."""

import hashlib
import secrets
import string
from urllib.parse import urlsplit

from keyvm.common.errors import KeyvmError
from keyvm.models.logins import Passkey, Totp

# Sites disagree on which symbols they take. Most take these.
_CLASSES = (string.ascii_lowercase, string.ascii_uppercase, string.digits, "-_!")
_PASSWORD_LENGTH = 20


def new_password() -> str:
    while True:
        password = "".join(secrets.choice("".join(_CLASSES)) for _ in range(_PASSWORD_LENGTH))
        if all(set(password) & set(characters) for characters in _CLASSES):
            return password


def code_of(totp: Totp) -> str:
    import pyotp

    digest = getattr(hashlib, totp.algorithm.lower())
    return pyotp.TOTP(totp.secret, digits=totp.digits, digest=digest, interval=totp.period).now()


def normal_totp(given: Totp) -> Totp:
    """Parse an authenticator key, which sites show in groups or as the address in a QR code."""
    import pyotp

    try:
        if not given.secret.strip().lower().startswith("otpauth:"):
            totp = given.model_copy(update={"secret": "".join(given.secret.replace("-", " ").split())})
        elif isinstance(parsed := pyotp.parse_uri(given.secret.strip()), pyotp.TOTP):
            settings = {"digits": parsed.digits, "period": parsed.interval}
            totp = Totp(secret=parsed.secret, algorithm=parsed.digest().name.upper(), **settings)
        else:
            raise ValueError
        code_of(totp)
        if not totp.secret.strip("="):
            raise ValueError
    except ValueError:
        raise KeyvmError(
            "validation_failed",
            "That is no key of an authenticator.",
            reason="invalid_totp",
            hint="Give the base32 key or the otpauth://totp address that the site shows, not a code.",
        ) from None
    return totp


def require_fit(passkey: Passkey, origins: list[str]) -> None:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.serialization import load_der_private_key

    try:
        load_der_private_key(passkey.private_key, None)
        is_fit = any(f".{urlsplit(origin).hostname}".endswith(f".{passkey.rp_id}") for origin in origins)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        is_fit = False
    if not is_fit:
        raise KeyvmError(
            "validation_failed",
            "A passkey has a private key in PKCS #8, and its rp_id is the site's domain or one above it.",
            reason="invalid_passkey",
            hint="Correct it, or leave it out.",
        )
