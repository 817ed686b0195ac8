"""QEMU's command line and the jail around it. Saved images depend on the devices and their order."""

from dataclasses import dataclass
from pathlib import Path

from keyvm.runtimes.host.architecture import cpu_info, this_architecture
from keyvm.runtimes.host.jail import jail_command
from keyvm.runtimes.qemu.folder import QemuFolder

STATE_IN_JAIL = "/machine/state"
MEMORY_IN_JAIL = "/machine/memory"
COPY_ON_WRITE_MAPPING = ",share=off,readonly=on,rom=off"
_SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
_TRANSLATION_CACHE_MIB = 256


@dataclass(frozen=True)
class Launch:
    # This file is mapped copy-on-write. Without one, the machine has private memory.
    mapped_base: Path | None = None
    restores: bool = False
    # With this, QEMU changes none of the machine's files.
    reads_only: bool = False


def devices_for(accelerator: str) -> list[str]:
    return ["/dev/kvm"] if accelerator == "kvm" else []


def base_command(accelerator: str, kernel_arguments: str = "") -> list[str]:
    """Return a command line that boots the image that is mounted at /boot."""
    architecture = this_architecture()
    arguments = f"console={architecture.console} quiet panic=-1 init_on_alloc=0 {kernel_arguments}"
    # As far as the kernel's needs allow, plugged memory holds only what can move, so it can be unplugged.
    arguments += " memhp_default_state=online memory_hotplug.online_policy=auto-movable"
    arguments += " memory_hotplug.auto_movable_ratio=1600"
    if accelerator == "kvm":
        processor = ["-accel", "kvm", "-cpu", "host"]
    else:
        processor = ["-accel", f"tcg,tb-size={_TRANSLATION_CACHE_MIB}", "-cpu", architecture.emulated_cpu]
        # Emulation is too slow for the kernel to measure its clock, and has no speculation to mitigate.
        khz = round(float(cpu_info("cpu MHz") or 0) * 1000)
        arguments += " mitigations=off " + architecture.emulated_kernel_arguments.format(tsc_khz=khz)
    return [
        architecture.qemu,
        *("-machine", architecture.qemu_machine),
        *processor,
        *("-nodefaults", "-no-user-config", "-no-reboot"),
        *("-display", "none"),
        *("-sandbox", _SANDBOX),
        *("-kernel", "/boot/kernel"),
        *("-initrd", "/boot/initramfs"),
        *("-append", arguments),
    ]


def machine_jail(images: Path, folder: QemuFolder, launch: Launch) -> list[str]:
    """Return the jail. It has no writable folder, in which a compromised QEMU could plant a link."""
    blueprint, hardware = folder.read_description()
    readable = {"/boot": images / blueprint.boot, "/base": images / blueprint.base}
    readable |= folder.disk.layers_in_jail
    writable: dict[str, Path] = {}
    own = {"/machine/disk": folder.disk.top, STATE_IN_JAIL: folder.state}
    (readable if launch.reads_only else writable).update(own)
    (readable if launch.mapped_base else writable)[MEMORY_IN_JAIL] = launch.mapped_base or folder.memory
    if blueprint.growth_mib:
        writable["/machine/growth"] = folder.reader_growth if launch.reads_only else folder.growth
    devices = devices_for(hardware["accelerator"])
    return jail_command(images / blueprint.tools, readable=readable, writable=writable, devices=devices)


def machine_command(
    folder: QemuFolder, launch: Launch, monitor_fd: int, agent_fd: int, shares_fd: int | None = None
) -> list[str]:
    blueprint, hardware = folder.read_description()
    memory = f"memory-backend-file,id=ram,size={blueprint.memory_mib}M,mem-path={MEMORY_IN_JAIL}"
    mapping = COPY_ON_WRITE_MAPPING if launch.mapped_base else ",share=on"
    incoming = ["-S", "-incoming", "defer"]
    if launch.restores and not folder.state_names_its_machine():
        incoming += ["-global", "migration.send-configuration=off"]
    growth = (
        f"memory-backend-file,id=growth,size={blueprint.growth_mib}M,mem-path=/machine/growth,reserve=off"
    )
    growing = ["-object", f"{growth},share=on"]
    growing += ["-device", "virtio-mem-pci,id=plugged,memdev=growth,block-size=2M,dynamic-memslots=on"]
    disk = "if=none,id=root,file=/machine/disk,format=qcow2,discard=unmap"
    disk += ",snapshot=on" if launch.reads_only else ""
    sharing = ["-chardev", f"socket,id=shares,fd={shares_fd}"]
    sharing += ["-device", "vhost-user-fs-pci,chardev=shares,tag=shares,queue-size=1024"]
    return [
        *base_command(hardware["accelerator"]),
        *("-smp", str(blueprint.cpus)),
        *("-object", memory + mapping),
        *("-machine", "memory-backend=ram"),
        *("-m", f"{blueprint.memory_mib}M,maxmem={blueprint.memory_mib + blueprint.growth_mib}M"),
        *("-chardev", f"socket,id=monitor,fd={monitor_fd},server=on,wait=off"),
        *("-mon", "monitor,mode=control"),
        *("-chardev", "ringbuf,id=console,size=16384"),
        *("-serial", "chardev:console"),
        *("-chardev", f"socket,id=agent,fd={agent_fd},server=on,wait=off"),
        *("-device", "virtio-serial-pci,max_ports=2"),
        *("-device", "virtserialport,chardev=agent"),
        *("-drive", disk),
        *("-device", "virtio-blk-pci,drive=root,num-queues=1"),
        *("-drive", "if=none,id=agent,file=/boot/agent.ext4,format=raw,readonly=on"),
        *("-device", "virtio-blk-pci,drive=agent,num-queues=1"),
        *("-device", "virtio-balloon-pci,free-page-reporting=on"),
        *(part for device in this_architecture().qemu_devices for part in ("-device", device)),
        *(growing if blueprint.growth_mib else ()),
        *(sharing if blueprint.shares_folders else ()),
        *(incoming if launch.restores else ()),
    ]
