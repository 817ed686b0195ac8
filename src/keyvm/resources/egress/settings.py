"""What the operator decides about egress, from the daemon's environment."""

import ipaddress
import os
import re
import ssl
from pathlib import Path

from keyvm.common.errors import invalid_setting
from keyvm.resources.egress.policy import Range

_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


def permitted_ranges() -> list[Range]:
    try:
        entries = os.environ.get("KEYVM_EGRESS_PERMIT", "").replace(",", " ").split()
        return [ipaddress.ip_network(entry) for entry in entries]
    except ValueError as error:
        hint = "List addresses and ranges with commas, as in 10.1.0.0/16,127.0.0.1."
        raise invalid_setting(f"KEYVM_EGRESS_PERMIT: {error}.", hint) from None


def trusted_certificates() -> bytes:
    """Return the host's trusted certificates, without any private keys that are in their files."""
    system = ssl.get_default_verify_paths()
    paths = [system.cafile or f"{system.capath}/ca-certificates.crt", *map(os.environ.get, _BUNDLE_VARIABLES)]
    readable = {path: None for path in paths if path and os.path.isfile(path) and os.access(path, os.R_OK)}
    found = (one for path in readable for one in _CERTIFICATE.findall(Path(path).read_bytes()))
    return b"".join(dict.fromkeys(one.replace(b"\r", b"") + b"\n" for one in found))
