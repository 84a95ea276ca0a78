#!/usr/bin/env bash
# Usage: install.sh serving | dev | EXTRA
# Sets up .venv. `serving` installs pdmesh, with the transport that `auto` chooses on this machine.
# The others add to that, without compiling the kernels again: `dev` adds everything that the tests
# need, and EXTRA adds one of pyproject.toml's extras.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/system-packages.sh

# Serving imports a small part of these packages, and Python compiles a module when it imports it.
pip_install() {
  .venv/bin/pip install --disable-pip-version-check --quiet --no-compile -c constraints.txt "$@"
}

# Passes an extra's requirements to pip. Asking pip for `.[EXTRA]` would compile the kernels again.
install_extra() {
  local extra=$1
  shift
  .venv/bin/python - "$extra" <<'PYTHON' | pip_install "$@" -r /dev/stdin
import sys, tomllib
with open("pyproject.toml", "rb") as file:
    extras = tomllib.load(file)["project"]["optional-dependencies"]
print("\n".join(extras[sys.argv[1]]))
PYTHON
}

can_import() { .venv/bin/python -c "import $1" 2>/dev/null; }
has_gpu() { .venv/bin/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; }
has_rdma_device() { compgen -G '/sys/class/infiniband/*' >/dev/null; }
is_linux() { [ "$(uname)" = Linux ]; }
note_no_wheel() { echo "note: $1 has no wheel for this machine; the other transports work" >&2; }

create_venv() {
  local python=${PYTHON:-python3} version headers
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
    echo "pdmesh needs Python 3.11 or newer; name one with: make PYTHON=python3.12" >&2
    exit 1
  }
  version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
  headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
  "$python" -c 'import ensurepip' 2>/dev/null || system_packages "for .venv" "python$version-venv"
  command -v c++ >/dev/null || system_packages "for the native kernels" g++
  [ -e "$headers/Python.h" ] || system_packages "for the native kernels" "python$version-dev"
  [ -x .venv/bin/pip ] || "$python" -m venv .venv
}

# On Linux, PyPI's torch is a CUDA build, which brings Triton. TORCH_INDEX can name another build.
install_pdmesh() {
  if [ -n "${TORCH_INDEX:-}" ]; then
    pip_install --no-deps --index-url "$TORCH_INDEX" torch
  fi
  pip_install --editable .
  can_import pdmesh.kernels.cpu._portable ||
    echo "note: the native kernels didn't compile; workers will use the slower torch ones" >&2
}

# The nixl package requires a build for each CUDA version, at 200 MB each, and loads only one:
# the build for torch's CUDA version, or the newest if torch has none.
install_one_nixl_build() {
  local cuda_major
  cuda_major=$(.venv/bin/python -c 'import torch; print((torch.version.cuda or "13").split(".")[0])')
  install_extra nixl --only-binary :all: --no-deps "nixl-cu$cuda_major" || note_no_wheel NIXL
}

install_mooncake() {
  local extra
  extra=$(.venv/bin/python scripts/choose_mooncake.py)
  install_extra "$extra" --only-binary :all: || note_no_wheel Mooncake
  # A GPU build of Mooncake finds its runtime among the libraries that torch has loaded.
  if can_import mooncake && ! can_import "torch, mooncake.engine"; then
    system_packages "for Mooncake" libibverbs1 ibverbs-providers libnuma1 libcurl4
  fi
}

install_serving() {
  create_venv
  echo "Installing what serving needs into .venv"
  install_pdmesh
  is_linux || return 0
  install_one_nixl_build
  # `auto` prefers Mooncake over RDMA, and falls back to Mooncake over TCP if NIXL doesn't load.
  if has_rdma_device || has_gpu || ! can_import nixl; then
    install_mooncake
  fi
}

install_dev() {
  echo "Adding what the tests need to .venv; the first time takes a few minutes"
  install_extra dev
  if is_linux; then
    install_extra nixl --only-binary :all: || note_no_wheel NIXL
    install_mooncake
    command -v ip >/dev/null || system_packages "for the tests' network namespaces" iproute2
  fi
  # Tests have deadlines, and the RDMA guest can't write bytecode, so everything is compiled now.
  # Some packages ship files that aren't valid Python, which pip would skip too.
  .venv/bin/python -W ignore -m compileall -qq -j 0 .venv/lib || true
}

case ${1:?usage: install.sh serving | dev | EXTRA} in
  serving) install_serving ;;
  dev) install_dev ;;
  mooncake) install_mooncake ;;
  *) install_extra "$1" ;;
esac
