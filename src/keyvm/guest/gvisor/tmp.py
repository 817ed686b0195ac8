"""Putting /tmp on the disk. runsc always mounts a file system in memory there."""

import contextlib
import os
import shutil
import stat

from keyvm.guest import libc

_TMP = "/tmp"
# Earlier agents left /tmp in memory, and copied it to here at each save.
_OLD_COPY = "/var/lib/keyvm/tmp"


def move_to_disk() -> None:
    # The machine must boot whatever the user has made of /tmp, and also with a full disk.
    with contextlib.suppress(OSError):
        libc.unmount(_TMP)
        # runsc has made an ordinary folder if the image has none.
        if not os.stat(_TMP).st_mode & stat.S_ISVTX:
            os.chmod(_TMP, 0o1777)
        for name in os.listdir(_OLD_COPY):
            # What the image has there was hidden until now.
            if os.path.isdir(hidden := f"{_TMP}/{name}") and not os.path.islink(hidden):
                shutil.rmtree(hidden)
            elif os.path.lexists(hidden):
                os.unlink(hidden)
            shutil.move(f"{_OLD_COPY}/{name}", hidden)
        os.rmdir(_OLD_COPY)
