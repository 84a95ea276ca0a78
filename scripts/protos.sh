#!/usr/bin/env bash
# Writes the stubs for proto/ into pdmesh/v1. With --check, fails if they are out of date.
set -euo pipefail
cd "$(dirname "$0")/.."
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
python -m grpc_tools.protoc -Iproto --python_out="$out" --mypy_out=quiet:"$out" proto/pdmesh/v1/*.proto
# shellcheck disable=SC2046
python -m grpc_tools.protoc -Iproto --grpc_python_out="$out" --mypy_grpc_out=quiet:"$out" \
  $(grep -l '^service ' proto/pdmesh/v1/*.proto)
if [ "${1:-}" = --check ]; then
  diff -r -x __init__.py -x __pycache__ "$out/pdmesh/v1" pdmesh/v1 ||
    { echo "pdmesh/v1 doesn't match proto/: run 'make protos'" >&2; exit 1; }
else
  rm -f pdmesh/v1/*_pb2*
  cp "$out"/pdmesh/v1/* pdmesh/v1/
fi
