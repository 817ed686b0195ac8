"""The files that make programs use our resolver and trust what the host trusts. Calls raise OSError."""

import contextlib
import os
import stat

_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# update-ca-certificates rebuilds the bundle, and takes this folder in.
_FROM_HOST = "/usr/local/share/ca-certificates/keyvm-host.crt"
_BEGIN = b"-----BEGIN CERTIFICATE-----"
_MAX_FILE_BYTES = 8 << 20

# These are for programs that bring their own certificates, or look for the system's elsewhere.
TRUST_VARIABLES = dict.fromkeys(
    ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"), _BUNDLE
)


def name_resolver(address: str) -> None:
    # A lookup waits for the host's resolver, and would be sent twice with the usual 5 seconds.
    replace("/etc/resolv.conf", f"nameserver {address}\noptions timeout:15\n".encode())


def trust(host_bundle: bytes) -> None:
    """Add the certificates that the image lacks, in place of those that were added before."""
    added_before = _certificates(_read(_FROM_HOST))
    own = {one: text for one, text in _certificates(_read(_BUNDLE)).items() if one not in added_before}
    added = b"".join(text for one, text in _certificates(host_bundle).items() if one not in own)
    replace(_FROM_HOST, added)
    replace(_BUNDLE, b"".join(own.values()) + added)


def added_certificates() -> list[str]:
    """Return the certificates that came from the host, in base64."""
    return [content.decode(errors="replace") for content in _certificates(_read(_FROM_HOST))]


def rehearse_trust() -> None:
    """Read what `trust` reads, so that copies of a template find it in memory."""
    _certificates(_read(_BUNDLE))


def _certificates(bundle: bytes) -> dict[bytes, bytes]:
    """Return a bundle's certificates by their content, whatever their line lengths."""
    blocks = bundle.split(_BEGIN)[1:]
    return {block.partition(b"-")[0].replace(b"\n", b""): _BEGIN + block for block in blocks}


def _read(path: str) -> bytes:
    """Read a regular file, and return nothing for anything else. A pipe must not hold up the agent."""
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISREG(os.stat(path).st_mode):
            with open(path, "rb") as file:
                return file.read(_MAX_FILE_BYTES)
    return b""


def replace(path: str, content: bytes) -> None:
    """Replace a file whole or not at all, since the disk may be full."""
    if _read(path) == content:
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(draft, "xb") as file:
            file.write(content)
        os.rename(draft, path)
    except OSError:
        os.unlink(draft)
        raise
