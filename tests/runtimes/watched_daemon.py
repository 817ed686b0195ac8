"""Usage: watched_daemon.py LOG PYTHON -m keyvm ARGUMENTS...

Runs keyvm, and logs each fsync and each lookup of a path that is made on the event loop.
"""

import asyncio
import os
import runpy
import sys

LOG = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def note(call, target):
    if asyncio._get_running_loop():
        frame = sys._getframe(2)
        while frame.f_back and not frame.f_globals["__name__"].startswith("keyvm."):
            frame = frame.f_back
        os.write(LOG, os.fsencode(f"{call} {target} at {frame.f_code.co_filename}:{frame.f_lineno}\n"))


def watch(name):
    original = getattr(os, name)

    def watched(target, *arguments, **options):
        note(name, target)
        return original(target, *arguments, **options)

    setattr(os, name, watched)
    # shutil chooses how to work by looking for the functions in these sets.
    for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in functions:
            functions.add(watched)


def audit(event, arguments):
    if event in ("open", "os.listdir", "os.scandir"):
        note(event, arguments[0])


for name in ("fsync", "fdatasync", "stat", "lstat", "statvfs", "access", "readlink"):
    watch(name)
sys.addaudithook(audit)
sys.argv = sys.argv[4:]
runpy.run_module("keyvm", run_name="__main__", alter_sys=True)
