#!/usr/bin/env bash
# Usage: unpack-release.sh COMMIT
# Unpacks a released commit into .tools/release/source for `make test-compat`, and gives it an
# environment, .tools/release/venv, that has the released pdmesh and .venv's other packages.
set -euo pipefail
cd "$(dirname "$0")/.."
commit=$1
release=.tools/release

has_commit() { git cat-file -e "$commit^{commit}" 2>/dev/null; }

if ! has_commit && [ "$(git rev-parse --is-shallow-repository 2>/dev/null)" = true ]; then
  echo "This clone is shallow, so the released commit is being fetched from origin"
  GIT_TERMINAL_PROMPT=0 git fetch --quiet --depth 1 origin "$commit" || true
fi
if ! has_commit; then
  echo "make test-compat runs the released commit $commit, which git can't find here." >&2
  echo "Run it in a git clone with its history; in a shallow one, run: git fetch --unshallow" >&2
  exit 1
fi

rm -rf $release
mkdir -p $release/source
git archive "$commit" | tar -x -C $release/source

# The release's native kernels aren't compiled. Its workers run on its own torch kernels.
.venv/bin/python -m venv --without-pip $release/venv
packages=$($release/venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cp -R $release/source/pdmesh "$packages/"
cp -R $release/source/gateway $release/source/services "$packages/pdmesh/"

# Python doesn't read the .pth files of a folder that a .pth file names. So the release sees
# .venv's packages, but not the editable install of the checkout.
.venv/bin/python -I -c 'import sys
print("\n".join(path for path in sys.path if path.endswith("site-packages")))' >"$packages/dependencies.pth"
