"""Writing a guarded file on the guest's behalf, one judged write at a time."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Callable, Iterator

from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.git.contents import Contents
from keyvm.runtimes.sharing.git.layout import Role
from keyvm.runtimes.sharing.git.undo import Checkouts
from keyvm.runtimes.sharing.host_files import Creator
from keyvm.runtimes.sharing.places import Place
from keyvm.runtimes.sharing.refusals import ON_THE_HOST, BadContentError, RefusedError
from keyvm.runtimes.sharing.versions import Versions

# Programs write a long file in pieces that are multiples of this, so more may follow such a piece.
_BLOCK_BYTES = 512
_MAX_DRAFTS = 8


def refuse_protected(place: Place) -> RefusedError:
    return RefusedError(
        f"{place.path} is read-only in the sandbox, because programs on the host run or obey it. Change it "
        "with your file tools, or ask the user to."
    )


def _refuse_version(place: Place) -> RefusedError:
    return RefusedError(
        f"{place.path} would get a version that none of the host's own commits holds, and programs on the "
        "host run or obey that file. Ask the user to run this command on the host."
    )


@contextlib.contextmanager
def content_judged(place: Place) -> Iterator[None]:
    try:
        yield
    except BadContentError as error:
        hint = "Use `git -c` or `git config --global`, which hold only in the sandbox, or ask the user."
        raise RefusedError(
            f"The change to {place.path} was refused, because the host's git obeys that file and it {error}. "
            + (hint if place.role is Role.CONFIG else ON_THE_HOST)
        ) from None


class GuardedFiles:
    def __init__(
        self,
        contents: Contents,
        versions: Versions,
        checkouts: Checkouts,
        creator: Creator,
        remark: Callable[[str], None],
        cache_seconds: float,
    ) -> None:
        """The guest goes on trusting what it knows of a file for `cache_seconds`."""
        self._contents = contents
        self._versions = versions
        self._checkouts = checkouts
        self._creator = creator
        self._remark = remark
        self._cache_seconds = cache_seconds
        # What the guest has written so far, where that cannot be stored as it is.
        self._drafts: dict[str, tuple[Place, bytes]] = {}

    def holds_set_up(self, place: Place) -> bool:
        sign = place.set_up_sign
        return bool(sign and not os.path.islink(place.path) and sign in host_files.read(place.path))

    def judge(self, place: Place, content: bytes) -> bytes:
        with content_judged(place):
            return self._contents.accept(place, host_files.read(place.path), content)

    def check_link(self, place: Place, target: str) -> None:
        if not self._checkouts.at(place):
            raise refuse_protected(place)
        if not self._versions.has_content(place, os.fsencode(target), stat.S_IFLNK):
            raise _refuse_version(place)

    def open(self, place: Place, new_mode: int | None, *, truncates: bool) -> None:
        self._drafts.pop(place.path, None)
        checkout = self._checkouts.at(place)
        if checkout and place.path in checkout.masked:
            checkout.masked.remove(place.path)
            self._keep_draft(place, b"")
        elif new_mode is not None:
            self._creator.file(place.path, new_mode & 0o775)
        elif (
            place.is_protected
            and not place.is_generated
            and not (checkout and checkout.has_noted(place.path))
        ):
            raise refuse_protected(place)
        elif truncates:
            self.write(place, 0, b"", ends=True)

    def _keep_draft(self, place: Place, content: bytes) -> None:
        if len(self._drafts) >= _MAX_DRAFTS:
            del self._drafts[next(iter(self._drafts))]
        self._drafts[place.path] = (place, content)

    def abandon_drafts(self) -> None:
        """Refuse the protected files that are still incomplete now that git has finished."""
        for place, content in list(self._drafts.values()):
            if place.is_protected and (checkout := self._checkouts.at(place)):
                del self._drafts[place.path]
                if content and place.path not in checkout.kept:
                    self._remark(_refuse_version(place).remark)
                    checkout.refused.add(place.path)

    def write(self, place: Place, offset: int | None, data: bytes, *, ends: bool) -> None:
        if not (status := host_files.status(place.path)):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        stored = host_files.read(place.path)
        _, draft = self._drafts.pop(place.path, (place, stored))
        earlier = draft if offset in (None, len(draft)) else stored
        offset = len(earlier) if offset is None else offset
        if offset + len(data) > host_files.MAX_BYTES:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        content = (
            earlier[:offset].ljust(offset, b"\0") + data + (b"" if ends else earlier[offset + len(data) :])
        )
        if content == stored and not place.set_up_sign:
            return
        try:
            if place.is_protected:
                self._write_version(place, content, status)
            else:
                self._write_judged(place, stored, content, status)
        except RefusedError:
            if not self._may_grow(place, content):
                raise
            self._keep_draft(place, content)

    def _may_grow(self, place: Place, content: bytes) -> bool:
        if len(content) % _BLOCK_BYTES:
            return False
        if place.is_protected:
            return place.is_generated or bool(self._checkouts.at(place))
        if not content:
            # While a `.git` file was empty, its work tree's hooks would not be known.
            return place.role is Role.GIT_FILE
        return place.role is Role.INDEX or (place.role is Role.CONFIG and not content.endswith(b"\n"))

    def _write_version(self, place: Place, content: bytes, status: os.stat_result) -> None:
        checkout = self._checkouts.at(place)
        if not checkout and not place.is_generated:
            raise refuse_protected(place)
        if self.holds_set_up(place) and (place.set_up_sign or b"") not in content:
            if not checkout or place.path not in checkout.kept:
                raise refuse_protected(place)
            self._keep_draft(place, content)
            return
        if not self._versions.has_content(place, content, status.st_mode):
            raise _refuse_version(place)
        self._versions.remember(place)
        # The guest's git records the size and times of the file that it has open.
        host_files.write_at(place.path, 0, content)
        if checkout:
            checkout.kept.discard(place.path)

    def _write_judged(self, place: Place, stored: bytes, content: bytes, status: os.stat_result) -> None:
        accepted = self.judge(place, content)
        if accepted.startswith(stored):
            host_files.write_at(place.path, len(stored), accepted[len(stored) :])
        elif place.role is Role.PSEUDO_REF and not accepted:
            # Git empties FETCH_HEAD at each fetch, which should not have to wait.
            host_files.write_at(place.path, 0, b"")
        else:
            # A reader on the host could otherwise get the start of one version and the end of the other.
            self._creator.replace(place.path, accepted, status.st_mode)
            time.sleep(self._cache_seconds)
        if accepted != content and place.role is Role.TODO:
            # The guest counts the offset of its next write in what it wrote.
            self._keep_draft(place, content)
