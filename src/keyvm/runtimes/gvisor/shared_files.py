"""A program that turns the files which two checkpoints have in common into hard links.

Neither tree ever changes, so no link of the guest's can be swapped in under the walk. A copy of either
tree has the same hard links as before, since only files with one name in the new tree are joined.
"""

import os
import stat
import sys

_CHUNK_BYTES = 1 << 20
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_NOATIME
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NOATIME
# Deeper files stay copies, which bounds the descriptors and the recursion.
_MAX_DEPTH = 100


def _metadata(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mode, status.st_uid, status.st_gid, status.st_size, status.st_mtime_ns


def _attributes(descriptor: int) -> dict[str, bytes]:
    return {name: os.getxattr(descriptor, name) for name in os.listxattr(descriptor)}


def _are_equal(name: str, new: int, old: int) -> bool:
    with (
        open(os.open(name, _FILE, dir_fd=new), "rb") as ours,
        open(os.open(name, _FILE, dir_fd=old), "rb") as theirs,
    ):
        if _attributes(ours.fileno()) != _attributes(theirs.fileno()):
            return False
        while (chunk := ours.read(_CHUNK_BYTES)) == theirs.read(_CHUNK_BYTES):
            if not chunk:
                return True
    return False


def _share(new: int, old: int, scratch: str, taken: set[int], depth: int) -> None:
    times = os.fstat(new)
    for name in set(os.listdir(new)) & set(os.listdir(old)):
        ours = os.lstat(name, dir_fd=new)
        theirs = os.lstat(name, dir_fd=old)
        if stat.S_ISDIR(ours.st_mode) and stat.S_ISDIR(theirs.st_mode) and depth < _MAX_DEPTH:
            below = os.open(name, _FOLDER, dir_fd=new), os.open(name, _FOLDER, dir_fd=old)
            _share(*below, scratch, taken, depth + 1)
            os.close(below[0])
            os.close(below[1])
        # Reading a file that is mostly holes could take hours, and would save little.
        elif stat.S_ISREG(ours.st_mode) and 0 < ours.st_size <= ours.st_blocks * 512 * 16:
            is_free = ours.st_nlink == 1 and theirs.st_ino not in taken and theirs.st_nlink < 1000
            if is_free and _metadata(ours) == _metadata(theirs) and _are_equal(name, new, old):
                taken.add(theirs.st_ino)
                os.link(name, scratch, src_dir_fd=old, follow_symlinks=False)
                os.rename(scratch, name, dst_dir_fd=new)
    os.utime(new, ns=(times.st_atime_ns, times.st_mtime_ns))


if __name__ == "__main__":
    new_tree, old_tree = sys.argv[1:]
    _share(os.open(new_tree, _FOLDER), os.open(old_tree, _FOLDER), f"{new_tree}.link", set(), 0)
