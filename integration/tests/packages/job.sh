#!/bin/sh
# The main job, with the `hartbreak` on the path: the guest's self-test, and an injected event.
set -eu
cd "$(mktemp -d)"
hartbreak run --cpus 2 --cmdline 'selftest injections=40'

mkfifo console
hartbreak run --cpus 2 --cmdline idle --qmp qmp >console &
vm=$!
exec 3<console
await_guest() {
    while read -r line <&3 && [ "$line" != "idle: ready" ]; do
        echo "$line"
    done
}
await_guest
grep -q 'libc\.so' "/proc/$vm/maps" && echo "linked dynamically" || echo "linked statically"
hartbreak inject local-software --hart 1 --wait --timeout 2m --qmp qmp

# How the C library is linked changes the calls that it makes, and the sandbox must allow them.
hartbreak profile --duration 100ms --qmp qmp
hartbreak snapshot --qmp qmp saved
hartbreak reset --qmp qmp
await_guest
hartbreak quit --qmp qmp
wait "$vm"
