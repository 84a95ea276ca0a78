#!/usr/bin/env bash
# Runs a linter on a copy of the source that has the services inside pdmesh, as when installed.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
tree=$(mktemp -d)
trap 'rm -rf "$tree"' EXIT
cp -R "$root/pdmesh" "$root/pyproject.toml" "$tree/"
cp -R "$root/gateway" "$root/services" "$tree/pdmesh/"
cd "$tree"
"$@"
