#!/busybox sh
# The initramfs: mount the two disks and hand over to the agent.
set -e
/busybox mkdir -p /dev /proc /sys /run /root-disk
/busybox mount -t devtmpfs devtmpfs /dev
exec </dev/null >/dev/console 2>&1
if [ -n "${keyvm_probe:-}" ]; then
    echo "keyvm: booted"
    /busybox poweroff -f
fi
/busybox mount -t proc proc /proc
/busybox mount -t sysfs sysfs /sys
/busybox mount -t tmpfs -o mode=755 tmpfs /run
for module in /*.ko; do /busybox insmod "$module"; done

agent=/run/keyvm/agent
/busybox mkdir -p $agent
/busybox mount -t ext4 -o ro /dev/vdb $agent
echo $agent/modules/modprobe >/proc/sys/kernel/modprobe
/busybox mount -t ext4 -o noatime,noinit_itable /dev/vda /root-disk
exec $agent/loader --library-path $agent/lib $agent/usr/bin/agent -I -S -X utf8 -m keyvm.guest qemu
