#!/usr/bin/env bash
# Runs a command with only a loopback network where the system allows that, and as it is
# otherwise. Mooncake listens on every interface and UCX probes them; tests need neither.
set -euo pipefail
export HF_HUB_OFFLINE=1
if command -v ip >/dev/null; then
  for isolate in "unshare --net" "unshare --net --map-root-user"; do
    if $isolate ip link set lo up 2>/dev/null; then
      exec $isolate bash -c 'ip link set lo up && exec "$@"' offline "$@"
    fi
  done
fi
exec "$@"
