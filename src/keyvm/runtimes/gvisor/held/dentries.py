"""The dentries of a saved kernel, and making a restore open another file for one of them.

A restore walks each file system's tree from its root. For every child it opens the child's name in the
child's parent, and gives the descriptor to the child's `impl`, which is normally the child itself.

A *carrier* is a child that is added to lead this walk to a dentry outside the tree. The carrier's `impl` is
a *holder*, a folder that thereby gets the descriptor of the folder with the stand-in. A carrier has no
references and is put in the kernel's cache, so the kernel drops it by the next save.
"""

import collections
import os
import stat
from typing import Any

from keyvm.runtimes.gvisor.held.wire import Image, Interface, Ref, Signed, Struct, spec_of

_GOFER = "pkg/sentry/fsimpl/gofer."
_ATOMIC = "pkg/atomicbitops."
_DENTRY = _GOFER + "dentry"
_HOST_DENTRY = _GOFER + "directfsDentry"


class Dentry:
    """This dentry stands for a file of the host. Pipes and sockets need nothing from a restore."""

    def __init__(self, image: Image, identity: int) -> None:
        self.id = identity
        self._image = image
        self._whole: Struct = image[identity]
        self._is_carrier = self._whole.type_id == image.type_id(_DENTRY)
        self.fields: dict[str, Any] = (
            self._whole if self._is_carrier else self._whole.fields["dentry"]
        ).fields

    def ref(self, *field: bytes) -> Ref:
        path = field if self._is_carrier else (*field, b"dentry")
        return Ref(self.id, path, spec_of(self._whole.type_id) if path else b"")

    @property
    def descriptor(self) -> int:
        """Return the number of the file's descriptor in the kernel's process, or -1."""
        return int(self._whole.fields["controlFD"] or 0)

    @property
    def name(self) -> str:
        return os.fsdecode(self.fields["name"] or b"")

    @property
    def parent(self) -> int | None:
        return self.fields["parent"].target if self.fields["parent"] else None

    @property
    def file_system(self) -> dict[str, Any]:
        fields: dict[str, Any] = self._image[self.fields["fs"].target].fields
        return fields

    @property
    def mount_point(self) -> str:
        return os.fsdecode(self.file_system["iopts"].fields["UniqueID"].fields["Path"])

    @property
    def mode(self) -> int:
        return int(self.fields["mode"].fields["value"])

    @property
    def references(self) -> int:
        return int(self.fields["refs"].fields["value"] or 0)

    @property
    def is_dead(self) -> bool:
        return bool(self.fields["vfsd"].fields["dead"])

    @property
    def children(self) -> dict[bytes, Ref]:
        if not self.fields["children"]:
            self.fields["children"] = Ref(self._image.add({}))
        children: dict[bytes, Ref] = self._image[self.fields["children"].target]
        return children

    def has_child(self, child: "Dentry") -> bool:
        found = self.fields["children"] and self.children.get(child.fields["name"])
        return bool(found and found.target == child.id)

    def add_references(self, count: int) -> None:
        self.fields["refs"].fields["value"] = Signed(self.references + count)


class Dentries:
    def __init__(self, image: Image) -> None:
        self._image = image
        self.all = {identity: Dentry(image, identity) for identity in image.find(_HOST_DENTRY)}
        self._child_counts = collections.Counter(one.parent for one in self.all.values())
        mounts = (image[identity].fields["root"] for identity in image.find("pkg/sentry/vfs.Mount"))
        self._mount_roots = {root.target for root in mounts if root}

    def parents_first(self) -> list[Dentry]:
        by_parent = collections.defaultdict(list)
        for one in self.all.values():
            by_parent[one.parent].append(one)
        ordered = by_parent[None]
        for one in ordered:
            ordered += by_parent[one.id]
        return ordered

    def root_of(self, dentry: Dentry) -> Dentry:
        return self.all[dentry.file_system["root"].target]

    def is_in_use(self, dentry: Dentry) -> bool:
        """Tell whether anything refers to the dentry, apart from the dentries below it."""
        return dentry.references > self._child_counts[dentry.id]

    def open_for_writing(self) -> set[int]:
        """Return the dentries that are open for writing. A writable mapping keeps its file open too."""
        files = (self._image[identity].fields for identity in self._image.find(_GOFER + "regularFileFD"))
        descriptions = (file["fileDescription"].fields["vfsfd"].fields for file in files)
        return {
            vfs_dentry.target
            for one in descriptions
            if one["writable"] and (vfs_dentry := one["vd"].fields["dentry"])
        }

    def take_out_of_tree(self, dentry: Dentry, *, is_deleted: bool) -> None:
        """Do what the kernel does when it finds that a name leads to another file."""
        assert dentry.parent
        if (parent := self.all[dentry.parent]).has_child(dentry):
            del parent.children[dentry.fields["name"]]
        dentry.fields["vfsd"].fields["dead"] = True
        if is_deleted:
            dentry.fields["deleted"].fields["value"] = 1
        self._handles(dentry).pop(dentry.ref(), None)

    def open_handles(self, dentry: Dentry, *, writable: bool) -> None:
        handles = self._image.new_struct(_GOFER + "savedDentryRW", read=True, write=writable)
        self._handles(dentry)[dentry.ref()] = handles

    def _handles(self, dentry: Dentry) -> dict[Ref, Struct]:
        handles: dict[Ref, Struct] = self._image[dentry.file_system["savedDentryRW"].target]
        return handles

    def carry(self, dentry: Dentry, anchor: Dentry, way: str, holder: Dentry) -> None:
        """Add a carrier below `anchor`, from which `way` leads to the holder's folder."""
        # The name must be new in the anchor, and no guest can look up one with a slash.
        while os.fsencode(way := way + "/.") in anchor.children:
            pass
        # It has no mode, so the kernel never takes it for a folder whose children it should visit.
        carrier = self._new(_DENTRY, anchor, way, mode=0)
        pointer = spec_of(self._image.type_id(_HOST_DENTRY), pointer=True)
        carrier.fields["impl"] = Interface(pointer, Ref(holder.id))
        carrier.children[b"carried"] = dentry.ref()
        anchor.children[os.fsencode(way)] = carrier.ref()
        anchor.add_references(1)
        self._put_in_cache(carrier)

    def new_holder(self, parent: Dentry, name: str = "") -> Dentry:
        holder = self._new(_HOST_DENTRY, parent, name, mode=stat.S_IFDIR)
        holder.fields["vfsd"].fields["dead"] = True
        self.all[holder.id] = holder
        return holder

    def give_holder_as_parent(self, dentry: Dentry, *, parent_is_restored: bool) -> Dentry:
        """Give a dentry a holder with its old parent's name and place, so the guest's path is the same."""
        assert dentry.parent
        parent = self.all[dentry.parent]
        if not parent_is_restored and parent.references == 1:
            return parent
        if parent.parent and parent.id not in self._mount_roots:
            holder = self.new_holder(self.all[parent.parent], parent.name)
            self.all[parent.parent].add_references(1)
            parent.add_references(-1)
            if not parent.references and not parent.fields["cached"]:
                self._put_in_cache(parent)
        else:
            # A path ends at a mount's root, so that must stay above. The path gains a second slash.
            holder = self.new_holder(parent)
        holder.add_references(1)
        dentry.fields["parent"] = holder.ref()
        return holder

    def _new(self, type_name: str, parent: Dentry, name: str, mode: int) -> Dentry:
        image = self._image
        whole = inner = image.new_struct(_DENTRY)
        if type_name == _HOST_DENTRY:
            whole = image.new_struct(_HOST_DENTRY, dentry=inner)
        new = Dentry(image, image.add(whole))
        as_dentry = Interface(spec_of(image.type_id(_DENTRY), pointer=True), new.ref())
        links = image.new_struct(_GOFER + "dentryEntry")
        inner.fields.update(
            vfsd=image.new_struct("pkg/sentry/vfs.Dentry", impl=as_dentry),
            refs=image.new_struct(_ATOMIC + "Int64"),
            fs=parent.fields["fs"],
            parent=parent.ref(),
            name=os.fsencode(name),
            mode=image.new_struct(_ATOMIC + "Uint32", value=mode),
            cacheEntry=image.new_struct(_GOFER + "dentryListElem", d=new.ref(), dentryEntry=links),
            impl=Interface(spec_of(whole.type_id, pointer=True), Ref(new.id)),
        )
        return new

    def _put_in_cache(self, dentry: Dentry) -> None:
        cache = self._image[dentry.file_system["dentryCache"].target].fields
        ends = cache["dentries"].fields
        entry = dentry.ref(b"cacheEntry")
        if first := ends["head"]:
            Dentry(self._image, first.target).fields["cacheEntry"].fields["dentryEntry"].fields["prev"] = (
                entry
            )
        dentry.fields["cacheEntry"].fields["dentryEntry"].fields.update(next=first, prev=None)
        ends.update(head=entry, tail=ends["tail"] or entry)
        cache["dentriesLen"] = (cache["dentriesLen"] or 0) + 1
        dentry.fields["cached"] = True
