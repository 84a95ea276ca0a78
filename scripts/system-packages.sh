# Usage: system_packages REASON PACKAGE...
# Installs Debian packages if that needs no password, and otherwise names them.
system_packages() {
  local reason=$1 sudo=""
  shift
  [ "$(id -u)" = 0 ] || sudo="sudo -n"
  if command -v apt-get >/dev/null && $sudo true 2>/dev/null; then
    echo "Installing $* ($reason)"
    { $sudo apt-get update -qq || true; } >/dev/null 2>&1
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" \
      >/dev/null && return
  fi
  echo "note: install these packages, or your system's equivalents ($reason): $*" >&2
}
