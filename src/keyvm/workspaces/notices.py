"""Notices are sentences for a workspace's user, which go out with the result of the next call."""

from keyvm.workspaces.record import StoredRecord

_MAX_NOTICES = 5


class Notices:
    """The notice of lost processes is in the record, so that it outlasts the daemon. Others are in memory."""

    def __init__(self, record: StoredRecord) -> None:
        self._record = record
        self._waiting: dict[str, None] = {}

    def add(self, text: str) -> None:
        if len(self._waiting) < _MAX_NOTICES:
            self._waiting[text] = None

    def retract(self, text: str) -> None:
        self._waiting.pop(text, None)

    def take(self) -> list[str]:
        notices = list(self._waiting)
        self._waiting = {}
        return [loss, *notices] if (loss := self.take_loss()) else notices

    def take_loss(self) -> str | None:
        """Return what the workspace's last start lost, unless a caller has been told already."""
        if notice := self._record.current.notice:
            self._record.observe(notice=None)
        return notice

    def note_told(self, text: str | None) -> None:
        """A caller has been given this text, so a loss that it names need not be told again."""
        if (notice := self._record.current.notice) and text and notice in text:
            self.take_loss()
