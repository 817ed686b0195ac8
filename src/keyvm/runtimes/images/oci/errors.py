"""Explaining a failed pull. skopeo and microsandbox fail alike for most causes, so their text is matched."""

import re

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.images.oci import credentials, refusals
from keyvm.runtimes.images.oci.references import LocalImage, Reference

UNREACHABLE = "registry_unreachable"
RATE_LIMITED = "registry_rate_limited"
_REFUSALS = (
    "unauthorized",
    "not authorized",
    "authentication required",
    "denied",
    "invalid username/password",
    "forbidden",
)


def not_found(reference: Reference, hint: str = "Check its name and tag.") -> KeyvmError:
    message = f"There is no image {reference}."
    return KeyvmError("not_found", message, reason="image_not_found", hint=hint, details={"field": "image"})


def interrupted(reference: Reference, why: str) -> KeyvmError:
    return refusals.try_again(
        "image_pull_interrupted",
        f"The pull of {reference} was cut off: {why}",
        "Check the connection and try again. Nothing of this pull was kept.",
    )


def explain(reference: Reference, stderr: str, *, is_pulling: bool) -> KeyvmError:
    last_line = stderr.strip().rpartition("\n")[2]
    text = last_line.partition(' msg="')[2].removesuffix('"').replace('\\"', '"') or last_line
    # Names and addresses are the user's words, not skopeo's.
    name = str(reference.path) if isinstance(reference, LocalImage) else reference.repository
    words = " ".join(word for word in text.split() if "/" not in word or name not in word).lower()

    def says(*phrases: str) -> bool:
        return any(phrase in words for phrase in phrases)

    if says("no space left on device", "disk quota exceeded"):
        return refusals.disk_full()
    if says("digest did not match", "does not match expected", "does not match provided manifest digest"):
        return refusals.damaged("a part of it does not match its digest")
    if says("getting username and password", "getting credentials"):
        return credentials.unreadable()
    quote = refusals.printable(_without_secrets(text))
    if isinstance(reference, LocalImage):
        if says("no descriptor found for reference", "not found"):
            return not_found(reference)
        if says("more than one image", "expected 1 item"):
            hint = f"Name one: {reference}:{'TAG' if reference.transport == 'oci' else 'NAME:TAG'}."
            return refusals.unusable("image_ambiguous", f"{reference} does not hold exactly one image.", hint)
        hint = "Name an OCI layout after oci:, or an uncompressed `docker save` file after docker-archive:."
        return refusals.unusable("image_unreadable", f"{reference} could not be read: {quote}", hint)
    if says("manifest unknown", "name unknown", "statuscode: 404", "not found") and not is_pulling:
        return not_found(reference)
    if says("toomanyrequests", "too many requests", "statuscode: 429"):
        hint = "Wait, or run `docker login`, since registries allow more pulls to those who have logged in."
        return refusals.try_again(RATE_LIMITED, f"The registry's rate limit has refused {reference}.", hint)
    if says(*_REFUSALS):
        login = f"docker login {reference.host}" if reference.host else "docker login"
        return KeyvmError(
            "forbidden",
            f"The registry refused {reference}: it does not exist, or your login does not allow it.",
            reason="image_access_denied",
            hint=f"Check its name. If it is private, run `{login}`.",
        )
    if says("rejected by policy", "source image rejected"):
        hint = "See the host's containers/policy.json."
        return refusals.unusable("image_rejected", f"The host's trust policy rejects {reference}.", hint)
    if is_pulling:
        return interrupted(reference, quote)
    return refusals.try_again(
        UNREACHABLE,
        f"The registry of {reference} could not be reached: {quote}",
        "Check the host name, the network, and the daemon's proxy and CA settings. "
        "Plain HTTP works on loopback and, except on microsandbox, "
        "for hosts that registries.conf marks as insecure.",
    )


def _without_secrets(text: str) -> str:
    """Remove the password that a proxy's address may hold, and the signature in the address of a blob."""
    return re.sub(r"\?[^\s\"]+", "", re.sub(r"://[^\s/]*@", "://", text))
