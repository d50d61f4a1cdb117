#!/bin/sh
# The launches whose code is kept together, from the barest to the fullest.
set -eu
cd /tmp
hartbreak run --no-sandbox --kernel "$HARTBREAK_FILES/guests/tiny"
hartbreak run --kernel "$HARTBREAK_FILES/guests/tiny"
hartbreak run --cpus 2 --cmdline "idle quiet" --qmp order.sock >order.log &
until grep -qs ready order.log; do sleep 1; done
hartbreak inject local-software --wait --timeout 2m --qmp order.sock
hartbreak quit --qmp order.sock
wait $!
