#!/usr/bin/env bash
# Usage: install-tool.sh PACKAGE [PROGRAM]
# Puts a program that some tests drive in .tools/bin, if it is missing and a conda client is here.
set -euo pipefail
cd "$(dirname "$0")/.."
package=$1
program=${2:-$1}
command -v "$program" >/dev/null && exit 0
for client in micromamba mamba conda; do
  if command -v $client >/dev/null &&
    $client create -q -y -p "$PWD/.tools/$package" --override-channels -c conda-forge "$package" >/dev/null; then
    mkdir -p .tools/bin
    ln -sf "../$package/bin/$program" .tools/bin/
    exit 0
  fi
done
echo "note: $program isn't installed, so its tests will be skipped" >&2
