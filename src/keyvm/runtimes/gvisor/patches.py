"""Small changes to Debian's runsc 20240729, made in a copy of its executable.

That release has no option for any of them, and no newer one is packaged. They are made only if every function
has exactly the instructions that are expected. None lets a guest do more to the host, or touches a filter.
"""

import os
import struct
from pathlib import Path

from keyvm.protocol.replay import EVENT_GROUP
from keyvm.runtimes.gvisor.executable import Executable, UnexpectedCodeError, spare_variable

_GOFER = "fsimpl/gofer."
# This is the ELF type and machine of an x86-64 program with fixed addresses, which the new code relies on.
_FIXED_X86_64 = struct.pack("<HH", 2, 62)
_HEADER_BYTES = 4096
EPOCHS = 1 << 20
# Raise it with any change to this file, so that the copy is made again.
REVISION = 6
_RELEASE = b"20240729"


def _save_deleted_files(program: Executable) -> None:
    """Empty the function that refuses to save a deleted file. `held` then makes the image restorable."""
    program.write(program.function(f"{_GOFER}(*dentry).beforeSave").start, b"\xc3")  # ret


def _keep_inode_numbers(program: Executable) -> None:
    """gVisor numbers files in the order in which it meets them, and forgets that order at a restore.

    Here the number is the host's, with the epoch and, for a file on another device than its mount's root, a
    hash of that device in the bits above 32.
    """
    program.find(
        f"{_GOFER}(*filesystem).restoreRoot", "", "4c8b82 b8000000 4d8b88 40080000"
    )  # fs.root is at 0xb8
    program.find(
        f"{_GOFER}(*directfsDentry).restoreFile", "", "48895148 44894150 44894954"
    )  # d.inoKey is at 0x48
    program.find(
        f"{_GOFER}(*filesystem).inoFromKey", "", "48895c2460 894c2468 897c246c"
    )  # key is at rsp+0x60
    place = program.find(
        f"{_GOFER}(*filesystem).inoFromKey",
        "ba01000000 488b742458",  # mov edx, 1; mov rsi, fs
        "f0480fc196 18010000",  # lock xadd [rsi+lastIno], rdx
        "4889542428 488b9e",  # rdx is kept, and rbx is loaded again. The function then adds 1 to rdx.
    )
    code = (
        "8b1425" + struct.pack("<I", spare_variable(program.content)).hex(),  # mov edx, [epoch]
        "488b9e b8000000",  # mov rbx, [rsi+root]
        "4885db",  # test rbx, rbx: there is no root while the root itself is numbered
        "741a",  # jz same_device
        "488b5b50",  # mov rbx, [rbx+inoKey.device]
        "483b5c2468",  # cmp rbx, key.device
        "740f",  # je same_device
        "48695c2468 b179379e",  # imul rbx, key.device, 0x9e3779b1
        "48c1eb14",  # shr rbx, 20
        "31da",  # xor edx, ebx
        "81e2 ffff0f00",  # same_device: and edx, EPOCHS - 1
        "ffc2",  # inc edx: the numbers below 2**32 are those of pipes and sockets
        "48c1e220",  # shl rdx, 32
        "4803542460",  # add rdx, key.ino
        "48ffca",  # dec rdx
    )
    program.replace(place, bytes.fromhex("".join(code)))


def _report_failed_changes(program: Executable) -> None:
    """In a shared mount, gVisor reports success for a chmod, chown or truncate that the host refused."""
    place = program.find(
        f"{_GOFER}(*dentry).setStat",
        "31c9 31d2 31db 488b7028 837e5002 75..",  # failureErr is in rdx and rbx; if the mount is shared:
        "440f11bc24 b0000000",  # return nil
    )
    program.replace(place, bytes.fromhex("48899424 b0000000 48899c24 b8000000"))  # return failureErr


def _rename_without_replacing(program: Executable) -> None:
    """In a shared mount, gVisor refuses RENAME_NOREPLACE, although it goes on to look for the target."""
    place = program.find(f"{_GOFER}(*filesystem).RenameAt", "837e5002", "75", ".. 0fbae300")
    program.write(place.start, b"\xeb")  # jne becomes jmp


def _close_written_files(program: Executable) -> None:
    """gVisor caches a closed file's descriptor, and the host cannot run a file that is open for writing.

    Here such a file of a share leaves the cache at once. Only the root has the option overlayfsStaleRead.
    """
    program.find(f"{_GOFER}(*dentry).refreshSizeLocked", "", "83b8 4c020000 00 0f8c")  # d.writeFD is at 0x24c
    program.find(
        f"{_GOFER}(*dentry).ensureSharedHandle", "", "488b7028 0fb6766a"
    )  # the option is at d.fs+0x6a
    place = program.find(
        f"{_GOFER}(*dentry).checkCachingLocked",
        "5dc3 488b8424 18010000 e8........",  # mov rax, d; call IsEvictable
        "0f1f4000 84c0",  # nop; test al, al
        "74.. 488b8424 18010000 4883c05c",
    )
    code = (
        "488b8c24 18010000",  # mov rcx, d
        "83b9 4c020000 00",  # cmp dword [rcx+writeFD], 0
        "7c0c",  # jl done
        "488b4928",  # mov rcx, [rcx+fs]
        "80796a00",  # cmp byte [rcx+overlayfsStaleRead], 0
        "7502",  # jne done
        "b001",  # mov al, 1
        "84c0",  # done: test al, al
    )
    program.replace(place, bytes.fromhex("".join(code)))


def _raise_file_events(program: Executable) -> None:
    """Let root raise events for the host's changes (keyvm.protocol.replay), and end watches on lost files."""
    name = f"{_GOFER}(*filesystem).SetStatAt"
    place = program.find(name, "488b8c24 08010000", "488d742460", "e8........ 4889442430")  # then setStat
    code = (
        "488d742460",  # lea rsi, opts.Stat
        "833e10 7522",  # cmp Mask, STATX_GID; jne done
        "66817e1a" + struct.pack("<H", EVENT_GROUP >> 16).hex() + "751a",  # cmp GID's upper half; jne done
        "837f0400 7514",  # cmp creds.EffectiveKUID, 0; jne done
        "440fb75618 44895604",  # The lower half goes to Blksize, which is otherwise 0.
        "31c0 31db",  # There is no error.
        "be" + struct.pack("<I", place.stop + 5).hex() + "ffe6",  # Jump past the call.
    )
    program.replace(place, bytes.fromhex("".join(code)))
    place = program.find(name, "", "488b8c24 08010000 4489d7", "31f6 41b801000000")  # edi has the events
    # The same, and then: cmp Blksize, 0; cmovne edi, Blksize
    program.replace(place, bytes.fromhex("488b8c24 08010000 4489d7 837c246400 0f457c2464"))
    # A file that the host has replaced or deleted now ends its watches, as one that the guest deletes does.
    place = program.find(f"{_GOFER}(*dentry).checkCachingLocked", "8b5058 85d2", "7423", "480518080000")
    program.write(place.start, b"\x90\x90")


def _open_controlling_terminal(program: Executable) -> None:
    """gVisor cannot open /dev/tty. Here that path becomes the controlling terminal's own, /dev/pts/N."""
    program.find("kernel.(*ThreadGroup).SetControllingTTY", "", "4989b1 98070000")  # tg.tty is at 0x798
    place = program.find(
        "syscalls/linux.openat",
        "4889cb e8........ 4d85c0 0f85........",  # copyInPath leaves the text in rax, and its length in rbx.
        "89fa 488dbc24 50010000",
    )
    code = (
        "4883fb07 756d",  # cmp rbx, 7; jne done
        # The path's buffer is aligned to its size of at least 256, so after one slash it has room to spare.
        "3c01 7569",  # cmp al, 1; jne done
        "4084ff 7464",  # test dil, dil; jz done: the path is relative
        "8138 6465762f 755c",  # cmp [rax], "dev/"; jne done
        "817803 2f747479 7553",  # cmp [rax+3], "/tty"; jne done
        "4c8b8c24 c0010000 4d8b09 4d8b89 98070000",  # mov r9, t.tg.tty
        "4d85c9 743c",  # test r9, r9; jz done
        "c74004 7074732f",  # mov [rax+4], "pts/"
        "4989c2 41bb0a000000",  # mov r10, rax; mov r11d, 10
        "418b01 ffc3",  # mov eax, tty.Index; inc ebx
        "ffc3 31d2 41f7f3 85c0 75f5",  # Add the number of its digits to rbx.
        "418b01 4989d9",  # mov eax, tty.Index; mov r9, rbx
        "31d2 41f7f3 80c230 49ffc9 4388140a 85c0 75ed",  # Write them, from the last to the first.
        "4c89d0",  # mov rax, r10
        "89fa 488dbc24 50010000",  # done: the instructions that were here
    )
    program.replace(place, bytes.fromhex("".join(code)))
    # Without a controlling terminal, Linux answers ENXIO, and programs expect that in place of EIO.
    name = "vfs.(*VirtualFilesystem).OpenDeviceSpecialFile"
    no_device = program.loaded_from(program.find(name, "5dc3", "488b05........", "48c744245000000000"))
    for receiver in ("ttyDevice", "(*ttyDevice)"):
        place = program.find(f"devices/ttydev.{receiver}.Open", "", "488b0d........", "31c0")
        program.write(place.stop - 4, struct.pack("<i", no_device - place.stop))


def _name_the_peer(program: Executable) -> None:
    """gVisor answers SO_PEERCRED with the caller's own ids, so a server takes every client for itself.

    Here an accepted socket keeps its client's pid, uid and gid, in three options that only IP sockets use.
    """
    place = program.find(
        "socket/unix/transport.(*connectionedEndpoint).BidirectionalConnect", "", "488b742438 875664"
    )
    code = (
        "488b742438 875664",  # These were here. rsi is the new socket.
        "488b9424 88000000",  # mov rdx, the task
        "488b3a 8b7f08 897e7c",  # pid
        "488b92 a0080000",  # mov rdx, t.creds
        "8b7a04 89be80000000",  # uid
        "8b7a10 89be84000000",  # gid
    )
    program.replace(place, bytes.fromhex("".join(code)))
    name = "socket/netstack.getSockOptSocket"
    program.find(name, "", "488b88 a0080000 48898c24 b0000000")  # t.creds is at 0x8a0
    has_peer = "488b9424 c0010000 837a7c00"  # mov rdx, the socket; cmp its peer's pid, 0
    own = "488b8c24 b0000000"  # mov rcx, the caller's credentials
    place = program.find(name, "8b4908", f"894c2444 {own} 8b5904")
    program.replace(place, bytes.fromhex(f"{has_peer} 0f454a7c 894c2444 {own} 8b5904 0f459a80000000"))
    place = program.find(name, "89442440", f"{own} 8b5910")
    program.replace(place, bytes.fromhex(f"{has_peer} {own} 8b5910 0f459a84000000"))


def _close_any_range(program: Executable) -> None:
    """gVisor refuses the usual end of a close_range, ~0, and GLib then cannot start any program."""
    place = program.find("syscalls/linux.CloseRange", "39fe 0f82........", "81fe ffffff7f 0f87........")
    # Lower the first descriptor, in edi, and the last, in esi, to the largest that there can be.
    program.replace(place, bytes.fromhex("85ff 7905 bfffffff7f 85f6 7905 beffffff7f"))


def _spare_stopped_groups(program: Executable) -> None:
    """gVisor hangs up an orphaned process group that has a stopped member whenever any member is reaped.

    Every command leads such a group, and a pause stops its members one by one. Here, as on Linux, only the
    member whose going makes the group an orphan has that effect.
    """
    place = program.find(
        "kernel.(*ProcessGroup).decRefWithParent",
        "4883ec30",
        "4839c3 7416 4885db 740e 488b4818 0f1f4000 48394b18 7503 ff4820 4889442440 c644241701",
    )
    code = (
        "31c9",  # xor ecx, ecx
        "4839c3 7414",  # cmp parentPG, pg; je done
        "4885db 740a",  # test parentPG, parentPG; jz ancestor
        "488b5018 48395318 7505",  # cmp parentPG.session, pg.session; jne done
        "ff4820 ffc1",  # ancestor: dec pg.ancestors; inc ecx
        "4889442440 884c2417 90",  # done: `alive`, on which handleOrphan depends, is cl in place of 1
    )
    program.write(place.start, bytes.fromhex("".join(code)))


def patch(content: bytes) -> bytes:
    """Return the changed executable, or raise UnexpectedCodeError.

    It gets all of the changes or none, since they and the package `held` have only been run together.
    """
    if content[16:20] != _FIXED_X86_64:
        raise UnexpectedCodeError("it is not an x86-64 program with fixed addresses")
    if _RELEASE not in content:
        raise UnexpectedCodeError("it is another release")
    program = Executable(content)
    _save_deleted_files(program)
    _keep_inode_numbers(program)
    _report_failed_changes(program)
    _rename_without_replacing(program)
    _close_written_files(program)
    _raise_file_events(program)
    _open_controlling_terminal(program)
    _name_the_peer(program)
    _close_any_range(program)
    _spare_stopped_groups(program)
    return bytes(program.content)


def inode_number(host_number: int, epoch: int, device: int = 0) -> int:
    """Return the number that the guest sees for a file. The device is given for a file in a share."""
    key = os.major(device) << 32 | os.minor(device)
    return host_number + ((epoch ^ (key * (0x9E3779B1 - (1 << 32)) >> 20)) % EPOCHS + 1 << 32)


def epoch_address(runsc: Path) -> int:
    """Return where in a patched kernel's memory the guard puts the epoch."""
    with runsc.open("rb") as file:
        return spare_variable(file.read(_HEADER_BYTES))
