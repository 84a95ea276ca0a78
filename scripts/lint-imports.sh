#!/usr/bin/env bash
# Runs import-linter on the source laid out as it is installed, with the services inside pdmesh.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
tree=$(mktemp -d)
trap 'rm -rf "$tree"' EXIT
cp -R "$root/pdmesh" "$root/pyproject.toml" "$tree/"
cp -R "$root/gateway" "$root/services" "$tree/pdmesh/"
cd "$tree"
lint-imports --no-cache
