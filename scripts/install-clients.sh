#!/usr/bin/env bash
# Sets up what `make test-clients` drives: grpcurl, Jaeger, Prometheus, Chromium, Node packages and
# agent frameworks. The frameworks get an environment of their own, since they pin other versions.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/system-packages.sh

scripts/install-tool.sh grpcurl
scripts/install-tool.sh jaeger jaeger-all-in-one
scripts/install-tool.sh prometheus
.venv/bin/pip install --disable-pip-version-check -q -c constraints.txt playwright
[ -x .tools/frameworks/bin/pip ] || .venv/bin/python -m venv .tools/frameworks
.tools/frameworks/bin/pip install --disable-pip-version-check -q --no-compile \
  -r tests/clients/frameworks/requirements.txt
command -v chromium >/dev/null || command -v google-chrome >/dev/null ||
  system_packages "for the page's tests" chromium fonts-dejavu-core
if command -v npm >/dev/null; then
  for folder in clients/typescript tests/clients; do
    npm ci --prefix $folder --no-audit --no-fund --ignore-scripts --silent
  done
  npm run --prefix clients/typescript --silent build
else
  echo "note: Node.js 20 or newer isn't installed, so its tests will be skipped" >&2
fi
