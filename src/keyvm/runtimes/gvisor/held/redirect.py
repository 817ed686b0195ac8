"""Changing a saved kernel so that a restore finds every file in its records."""

import os
import stat
from collections.abc import Callable

from keyvm.runtimes.gvisor.held.dentries import Dentries, Dentry
from keyvm.runtimes.gvisor.held.records import Record
from keyvm.runtimes.gvisor.held.stand_ins import StandIns
from keyvm.runtimes.gvisor.held.survey import stand_in_name
from keyvm.runtimes.gvisor.patches import inode_number
from keyvm.runtimes.gvisor.paths import STAND_INS


def redirect(
    dentries: Dentries,
    records: list[Record],
    stand_ins: StandIns,
    epoch: int,
    stat_in_share: Callable[[str], os.stat_result],
) -> None:
    """Point each dentry that has lost its name at its file. The records must be in order, parents first."""
    nameless = {record.dentry: record for record in records if not record.has_its_name}
    # This maps each dentry that the restore will open to its path from the guest's root.
    places: dict[int, str] = {}
    for dentry in dentries.parents_first():
        if dentry.id in nameless:
            dentries.take_out_of_tree(dentry, is_deleted=not nameless[dentry.id].path)
        else:
            places[dentry.id] = (
                os.path.join(places[dentry.parent], dentry.name) if dentry.parent else dentry.mount_point
            )

    def number_of(path: str) -> int:
        return inode_number(os.lstat(path).st_ino, epoch)

    deleted_folders: list[tuple[Dentry, str]] = []
    for record in nameless.values():
        dentry = dentries.all[record.dentry]
        assert dentry.parent
        is_folder = stat.S_ISDIR(record.mode)
        # Nothing can look at a folder that only leads to others, or at a watched one that is gone.
        if is_folder and not record.is_in_use:
            continue
        parent = dentries.all[dentry.parent]
        name = os.path.basename(record.path) if record.path else stand_in_name(dentry)
        folder = os.path.dirname(record.path) if record.path else f"{STAND_INS}/{dentry.id}"
        if record.path:
            status = stat_in_share(folder)
            folder_number = inode_number(status.st_ino, epoch, status.st_dev)
        else:
            if not record.has_content:
                stand_ins.make_empty(dentry.id, name, record.mode)
            folder_number = number_of(stand_ins.folder(dentry.id))
            # The host is free to give the deleted file's number to a new one.
            if (stand_in := os.lstat(f"{stand_ins.folder(dentry.id)}/{name}")).st_ino != record.inode:
                dentry.fields["ino"] = inode_number(stand_in.st_ino, epoch)
        if is_folder and not record.path and parent.id in places:
            # `..` must still lead to the real parent, so the name becomes the way to the stand-in.
            anchor = parent
            holder = dentries.new_holder(parent)
            name = os.path.relpath(f"{folder}/{name}", places[parent.id])
            deleted_folders.append((dentry, name))
            places[dentry.id] = f"{folder}/{os.path.basename(name)}"
        else:
            anchor = dentries.root_of(dentry)
            holder = dentries.give_holder_as_parent(dentry, parent_is_restored=parent.id in places)
            dentry.fields["name"] = os.fsencode(name)
            places[dentry.id] = f"{folder}/{name}"
        holder.fields["ino"] = folder_number
        dentries.carry(dentry, anchor, os.path.relpath(folder, places[anchor.id]), holder)
        if is_folder or stat.S_ISREG(record.mode):
            # A stand-in cannot be opened later, when a process asks to write to it through /proc.
            dentries.open_handles(dentry, writable=record.is_writable or not (is_folder or record.path))
    # Until now their holders could take the names that the guest knows.
    for dentry, way in deleted_folders:
        dentry.fields["name"] = os.fsencode(way)
