#!/bin/sh
# Once the program is gone, nothing could take its bridge out of the kernel.
set -eu
if [ "$1" != remove ] || [ -n "${DPKG_ROOT:-}" ]; then
    exit 0
fi
if [ -d /run/systemd/system ]; then
    systemctl stop 'hartbreak@*.service' hartbreak-bridge.service || true
fi
if [ -d /sys/fs/bpf/hartbreak ] && ! hartbreak bridge remove; then
    echo "The bridge stays in until this host restarts." >&2
fi
