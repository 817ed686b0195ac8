"""The steps that need the guest's ids. Usage: held STEP ARGUMENTS_JSON, as root of its user namespace."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from keyvm.runtimes.gvisor.held.stand_ins import StandIns


def save(
    state: str,
    changed_state: str,
    records: str,
    kernel_pid: int,
    epoch: int,
    most_bytes: int,
    fixed: list[int],
) -> None:
    """Write `changed_state` and `records`, if the image needs them."""
    from keyvm.runtimes.gvisor.held.dentries import Dentries
    from keyvm.runtimes.gvisor.held.records import write_records
    from keyvm.runtimes.gvisor.held.redirect import redirect
    from keyvm.runtimes.gvisor.held.survey import Survey
    from keyvm.runtimes.gvisor.held.wire import Image

    image = Image(Path(state).read_bytes())
    dentries = Dentries(image)
    survey = Survey(dentries, kernel_pid, fixed)
    found = survey.records()
    stand_ins = StandIns(survey.root)
    stand_ins.clear()
    survey.keep_contents(found, stand_ins, most_bytes)
    if any(record.path for record in found):
        write_records(Path(records), found)
    if not all(record.has_its_name for record in found):
        redirect(dentries, found, stand_ins, epoch, lambda path: os.stat(survey.root + path))
        Path(changed_state).write_bytes(image.to_bytes())


def repair(
    state: str, changed_state: str, records: str, root: str, epoch: int, lost: str, shares: list[str]
) -> None:
    """Fill `changed_state` for a restore after the host has deleted the files that `lost` lists."""
    from keyvm.runtimes.gvisor.held.dentries import Dentries
    from keyvm.runtimes.gvisor.held.records import read_records
    from keyvm.runtimes.gvisor.held.redirect import redirect
    from keyvm.runtimes.gvisor.held.wire import Image
    from keyvm.runtimes.gvisor.paths import on_host

    image = Image(Path(state).read_bytes())
    dentries = Dentries(image)
    found = read_records(Path(records))
    gone = set(json.loads(Path(lost).read_text()))
    for record in found:
        if record.dentry in gone or (record.has_its_name and dentries.all[record.dentry].parent in gone):
            gone.add(record.dentry)
            record.path = None
            record.has_its_name = False
    redirect(dentries, found, StandIns(root), epoch, lambda path: os.stat(on_host(path, shares)))
    Path(changed_state).write_bytes(image.to_bytes())


def release(root: str) -> None:
    StandIns(root).clear()


if __name__ == "__main__":
    steps: dict[str, Callable[..., None]] = {"save": save, "repair": repair, "release": release}
    steps[sys.argv[1]](**json.loads(sys.argv[2]))
