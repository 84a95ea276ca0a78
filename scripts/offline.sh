#!/usr/bin/env bash
# Runs a command in a network namespace that has only loopback, or unchanged if the system allows
# no namespace. Mooncake listens on every interface and UCX probes them all, which no test needs.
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
