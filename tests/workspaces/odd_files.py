"""Runs in a guest. `make` and `change` leave files that plain tar cannot carry, and `show` lists them."""

import errno
import hashlib
import json
import os
import shutil
import stat
import struct
import sys

ROOT = "/srv/odd"
HOLE_BYTES = 256 << 20
# As `setfacl -m u:7:rw` leaves it: the owner, the user 7, the group, the mask and others.
ACL = struct.pack("<I", 2) + b"".join(
    struct.pack("<HHi", *entry) for entry in ((1, 6, -1), (2, 6, 7), (4, 4, -1), (16, 6, -1), (32, 0, -1))
)


def write(path, text=""):
    with open(path, "a") as file:
        file.write(text)


def where_possible(function, *arguments):
    """gVisor has neither extended attributes nor devices."""
    try:
        function(*arguments)
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.EPERM):
            raise


def make():
    for folder in ("moved", ".wh.folder", "shared", "dated", "untouched"):
        os.mkdir(folder)
    for name in ("x", ".wh.x", ".wh..wh..opq", ".wh.folder/inside", "moved/linked", "dated/doomed", "twin"):
        write(name, name)
    os.link("moved/linked", "outside")
    os.link("twin", "untouched/twin")
    os.symlink("x", "symlink")
    os.link("symlink", "same symlink", follow_symlinks=False)
    os.mkfifo("moved/pipe", 0o640)
    os.chown("moved/pipe", 7, 8)
    where_possible(os.mknod, "null", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    with open("sparse", "wb") as file:
        file.seek(HOLE_BYTES)
        file.write(b"middle")
        file.truncate(2 * HOLE_BYTES)
    write(b"line\nbreak \xff")
    for name, value in (('user.a=b %3D "', b"\xff\0\n"), ("user.empty", b""), ("trusted." + "n" * 247, b"1")):
        where_possible(os.setxattr, b"line\nbreak \xff", name, value)
    where_possible(os.setxattr, "dated", "user.dropped", b"1")
    where_possible(os.setxattr, "x", "system.posix_acl_access", ACL)
    write("shared/before the default")
    where_possible(os.setxattr, "shared", "system.posix_acl_default", ACL)
    for name, time in (("x", 4_102_444_800_123_456_789), ("symlink", 1), ("dated", -86_400 * 10**9)):
        os.utime(name, ns=(time, time), follow_symlinks=False)


def change():
    os.rename("moved", "renamed")
    os.link("x", "new link")
    os.unlink(".wh..wh..opq")
    shutil.rmtree(".wh.folder")
    os.mkfifo("new pipe")
    write("sparse", "end")
    write("shared/before the default", "changed")
    write("shared/inherits")
    where_possible(os.removexattr, "dated", "user.dropped")
    os.unlink("dated/doomed")
    os.utime("dated", ns=(0, -86_400 * 10**9))
    os.chmod("twin", 0o4711)


def describe(path, first_names):
    status = os.lstat(path)
    found = {"mode": oct(status.st_mode), "owner": [status.st_uid, status.st_gid], "time": status.st_mtime_ns}
    found["first name"] = first_names.setdefault(status.st_ino, path)
    names = os.listxattr(path, follow_symlinks=False)
    found["xattrs"] = {name: os.getxattr(path, name, follow_symlinks=False).hex() for name in names}
    if stat.S_ISREG(status.st_mode):
        with open(path, "rb") as file:
            head = file.read(100)
            file.seek(min(HOLE_BYTES - 100, status.st_size))
            found["content"] = status.st_size, hashlib.sha256(head + file.read(200)).hexdigest()
    elif stat.S_ISLNK(status.st_mode):
        found["target"] = os.readlink(path)
    elif stat.S_ISFIFO(status.st_mode):
        pipe = os.open(path, os.O_RDWR)
        os.close(pipe)
    elif stat.S_ISCHR(status.st_mode):
        found["device"] = status.st_rdev
    return found


def show():
    paths = [f"{folder}/{name}" for folder, inner, files in os.walk(".") for name in inner + files]
    first_names = {}
    print(json.dumps({path: describe(path, first_names) for path in sorted([".", *paths])}))


if __name__ == "__main__":
    os.makedirs(ROOT, exist_ok=True)
    os.chdir(ROOT)
    for action in sys.argv[1:]:
        {"make": make, "change": change, "show": show}[action]()
