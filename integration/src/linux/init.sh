#!/bin/busybox sh
# shellcheck shell=dash
# The first process of a Linux guest under test. It runs in the initramfs, and again on the disk
# if the command line says disk_root=DEVICE.
busybox mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
for module in /modules/*; do
    [ -e "$module" ] && insmod "$module"
done
if [ -n "$disk_root" ] && mount -t ext4 "$disk_root" /mnt; then
    disk_root='' exec switch_root /mnt /init
fi
# shellcheck source=/dev/null
. /job
stty -echo
echo "[ready]"
while read -r line; do
    eval "$line"
    printf '\n[status %d]\n' $?
done
