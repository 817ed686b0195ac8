"""Usage: rm REAL_RM ARGUMENT... A recursive removal of a private folder removes all that is in it."""

import os
import re
import signal
import subprocess
import sys

from keyvm.guest.stand_ins.scripts import read_settings

_NAMES_AT_ONCE = 500


def main(real: str, *arguments: str) -> int:
    private, _ = read_settings()
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options = [word for word in arguments[:end] if word.startswith("-") and word != "-"]
    operands = [word for word in arguments[:end] if word not in options] + list(arguments[end + 1 :])
    folders = [word for word in operands if os.path.realpath(word) in private and not os.path.islink(word)]
    if not folders or not any(re.fullmatch(r"-[a-zA-Z]*[rR][a-zA-Z]*|--recursive", word) for word in options):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execv(real, ["rm", *arguments])
    names = [word for word in operands if word not in folders]
    names += [os.path.join(folder, name) for folder in folders for name in os.listdir(folder)]
    batches = (names[at : at + _NAMES_AT_ONCE] for at in range(0, len(names), _NAMES_AT_ONCE))
    codes = [subprocess.call(["rm", *options, "--", *batch], executable=real) for batch in batches]
    return int(any(codes))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
