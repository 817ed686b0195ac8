"""Where Debian's packages come from."""

import os
from dataclasses import dataclass

from keyvm.runtimes.images.bases import SUITE


@dataclass(frozen=True)
class Source:
    url: str
    suite: str
    # A user's own mirror may carry the main suite alone.
    is_optional: bool = False


def _public_mirror() -> str:
    from packageurl.contrib.purl2url import get_download_url

    url: str = get_download_url("pkg:deb/debian/base-files@1?arch=all")  # type: ignore[no-untyped-call]
    # As in Debian's own set-up, signatures protect the packages, and plain HTTP lets a proxy cache them.
    return url.partition("/pool/")[0].replace("https:", "http:")


def debian_sources() -> list[Source]:
    """Return the main suite, its urgent updates and its security fixes."""
    own = os.environ.get("KEYVM_DEBIAN_MIRROR", "").strip().rstrip("/")
    url = own or _public_mirror()
    return [
        Source(url, SUITE),
        Source(url, f"{SUITE}-updates", is_optional=bool(own)),
        Source(f"{url}-security", f"{SUITE}-security", is_optional=bool(own)),
    ]
