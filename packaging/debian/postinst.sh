#!/bin/sh
# Enables and restarts nothing: the bridge is root's choice, and a VM would lose its state.
set -eu
[ "$1" = configure ] || exit 0
if command -v systemd-sysusers >/dev/null; then
    systemd-sysusers ${DPKG_ROOT:+--root="$DPKG_ROOT"} hartbreak.conf
fi
[ -z "${DPKG_ROOT:-}" ] || exit 0
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi
# An upgrade replaces a bridge that is in. Running VMs prevent that, which must not fail the upgrade.
if [ -d /sys/fs/bpf/hartbreak ] && ! hartbreak bridge install; then
    echo "New VMs run without the bridge until root runs: hartbreak bridge install" >&2
fi
