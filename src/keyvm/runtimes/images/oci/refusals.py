"""Errors that more than one step of an import gives."""

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.images.oci import limits


def unusable(reason: str, message: str, hint: str) -> KeyvmError:
    return KeyvmError("validation_failed", message, reason=reason, hint=hint, details={"field": "image"})


def damaged(why: str) -> KeyvmError:
    return unusable("image_damaged", f"The image is damaged: {why}.", "Build, save or push it again.")


def too_large(what: str) -> KeyvmError:
    return unusable("image_too_large", f"The image has {what}.", "Use a smaller image.")


def require_size(size: int) -> None:
    if size > limits.MAX_BYTES:
        raise too_large(f"more than {limits.MAX_BYTES >> 30} GiB in its layers")


def try_again(reason: str, message: str, hint: str) -> KeyvmError:
    return KeyvmError("dependency_unavailable", message, reason=reason, hint=hint, retryable=True)


def disk_full() -> KeyvmError:
    return KeyvmError(
        "service_unavailable",
        "The host's disk filled up while the image was imported.",
        reason="host_disk_full",
        hint="Make room on the disks of KEYVM_CACHE and KEYVM_HOME, and try again. "
        "An import needs about twice the unpacked size of the image.",
    )


def printable(text: str) -> str:
    """Shorten text from an image or its registry, and replace what a terminal would obey."""
    return "".join(letter if letter.isprintable() else "?" for letter in text[-400:])


def show(name: bytes) -> str:
    """Return a name from a layer in a form that is safe to print."""
    return ascii(name[:200].decode(errors="replace"))


def no_bash() -> KeyvmError:
    return unusable(
        "image_has_no_bash",
        "The image has no bash, which runs every command in a workspace.",
        "Use an image that has bash, or add it: on Alpine, `RUN apk add bash`.",
    )
