#!/usr/bin/env bash
# Sets up .venv: pdmesh, its test dependencies, and the transports that have wheels here.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
source scripts/system-packages.sh

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
  echo "pdmesh needs Python 3.11 or newer; name one with: make PYTHON=python3.12" >&2
  exit 1
}
version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
"$python" -c 'import ensurepip' 2>/dev/null || system_packages "for .venv" "python$version-venv"
command -v c++ >/dev/null || system_packages "for the native kernels" g++
[ -e "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ] ||
  system_packages "for the native kernels" "python$version-dev"

[ -x .venv/bin/pip ] || "$python" -m venv .venv
install() { .venv/bin/pip install --disable-pip-version-check -c constraints.txt "$@"; }

echo "Installing into .venv; the first time takes a few minutes"
install -q torch
install -q -e '.[dev]'
.venv/bin/python -c 'import pdmesh.kernels._portable' 2>/dev/null ||
  echo "note: the native kernels didn't compile; workers will use the slower torch ones" >&2

[ "$(uname)" = Linux ] || exit 0
mooncake=mooncake
if .venv/bin/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  mooncake=mooncake-cuda
fi
for extra in nixl "$mooncake"; do
  requirement=$(.venv/bin/python -c 'import sys, tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"][sys.argv[1]])
' "$extra")
  install -q --only-binary :all: "$requirement" ||
    echo "note: the $extra transport has no wheel for this machine; the others still work" >&2
done
if .venv/bin/python -c 'import mooncake' 2>/dev/null; then
  .venv/bin/python -c 'import mooncake.engine' 2>/dev/null ||
    system_packages "for Mooncake" libibverbs1 libnuma1 libcurl4
fi
command -v ip >/dev/null || system_packages "for the tests' network namespaces" iproute2
