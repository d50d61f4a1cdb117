#!/boot/busybox sh
# shellcheck shell=dash
# The emulated host's first process: mounts what xtask shares, runs its job and powers off.
set -eu
/boot/busybox mkdir /busybox
/boot/busybox --install -s /busybox
export PATH=/busybox HOME=/root LANG=C.UTF-8
trap 'poweroff -f' EXIT

# share TAG FOLDER OPTIONS
share() {
    mkdir -p "$2"
    mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$3" "$1" "$2"
}

mkdir -p /proc /sys /dev /etc /run /tmp /usr /root /opt
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/pts /dev/shm /dev/net
mount -t devpts -o ptmxmode=666 devpts /dev/pts
mount -t tmpfs -o size=90% tmpfs /tmp
mount -t bpf bpf /sys/fs/bpf
for module in /boot/*.ko; do
    insmod "$module"
done
ln -s usr/bin usr/sbin usr/lib /
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
# Opening either of these loads its module.
mknod -m 666 /dev/net/tun c 10 200
mknod /dev/loop-control c 10 237
printf 'root:x:0:0::/root:/bin/bash\nuser:x:1000:1000::/tmp:/bin/bash\n' >/etc/passwd
printf 'root:x:0:\nkvm:x:36:user\nuser:x:1000:\n' >/etc/group
chown 0:36 /dev/kvm
chmod 660 /dev/kvm
chmod 755 / /root
ip link set lo up

share job /run/job cache=none
# shellcheck source=/dev/null
. /run/job/setup

job() {
    PATH=/usr/sbin:/usr/bin:/busybox "$@" /bin/sh /run/job/script
}

status=0
if [ -e /run/job/terminal ]; then
    /sbin/modprobe virtio_console
    job /busybox/setsid -c <>/dev/hvc0 >&0 2>&0 || status=$?
else
    # Pipes, because a program that reopens /dev/stdout would truncate a file.
    mkfifo -m 666 /run/stdout /run/stderr
    cat /run/stdout >>/run/job/stdout &
    stdout=$!
    cat /run/stderr >>/run/job/stderr &
    stderr=$!
    job </dev/null >/run/stdout 2>/run/stderr || status=$?
    # What the job left running would hold the pipes open.
    for process in /proc/[0-9]*; do
        case ${process#/proc/} in
        1 | "$stdout" | "$stderr") ;;
        *) kill -9 "${process#/proc/}" 2>/dev/null || true ;;
        esac
    done
    wait "$stdout" "$stderr"
fi
sync
echo "$status" >/run/job/status
