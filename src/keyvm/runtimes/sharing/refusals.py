"""Refusing a call, and telling the guest's agent why, which an errno alone cannot."""

import errno

ON_THE_HOST = "Ask the user to do this on the host."


class RefusedError(OSError):
    """A refused call. Its remark says why in whole sentences, and what to do next."""

    def __init__(self, remark: str, number: int = errno.EROFS) -> None:
        super().__init__(number, remark)
        self.remark = remark


class BadContentError(ValueError):
    """The message says what is wrong with a file, as the end of a sentence that starts with "it"."""
