#!/usr/bin/env bash
# Puts grpcurl, which some tests drive, in .tools if it is missing and a conda client is here.
set -euo pipefail
cd "$(dirname "$0")/.."
command -v grpcurl >/dev/null && exit 0
for client in micromamba mamba conda; do
  if command -v $client >/dev/null &&
    $client create -q -y -p "$PWD/.tools" --override-channels -c conda-forge grpcurl >/dev/null; then
    exit 0
  fi
done
echo "note: grpcurl isn't installed, so its tests will be skipped" >&2
