#!/bin/sh
# The demo, as a user would type it: boot the built-in guest, and reach a hart that has hung.
set -eu
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
cd "$folder"

# Shows a command, then runs it.
show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

mkfifo console
show hartbreak run --cpus 4 --cmdline demo --qmp demo.sock >console &
vm=$!
while IFS= read -r line; do
    printf '%s\n' "$line"
    case $line in
    "demo: hart "*" is stuck"*)
        hart=${line#demo: hart }
        show hartbreak inject local-software --hart "${hart%% *}" --wait --qmp demo.sock ||
            hartbreak quit --qmp demo.sock
        echo
        ;;
    "demo: done") touch finished ;;
    esac
done <console
wait "$vm"
test -e finished
