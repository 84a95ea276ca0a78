#!/usr/bin/env bash
# Runs a command in an emulated machine that has a Soft-RoCE device, rxe0, and no other network.
# The guest sees this machine's files, read-only. It needs Debian on x86-64, and root the first time.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
guest=$root/.tools/rdma
modules="virtio_pci 9pnet_virtio 9p dummy crc32_generic ib_uverbs rdma_ucm rdma_rxe"

if [ ! -e "$guest/vmlinuz" ]; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
    qemu-system-x86 cpio kmod ibverbs-providers iproute2 >/dev/null
  rm -rf "$guest" && mkdir -p "$guest/tree/bin" "$guest/packages" && cd "$guest/packages"
  image=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2; exit }')
  apt-get download -qq "$image" busybox-static 2>/dev/null
  for package in ./*.deb; do dpkg -x "$package" .; done
  version=${image#linux-image-}
  [ -e lib ] || ln -s usr/lib lib
  depmod -b . "$version"
  cp "$(find . -type f -name busybox -size +100k | head -n 1)" ../tree/bin/busybox
  # shellcheck disable=SC2086
  modprobe -a -d . -S "$version" --show-depends $modules | awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
    while read -r module; do
      cp "$module" ../tree/
      basename "$module"
    done >../tree/order
  cp "boot/vmlinuz-$version" ../vmlinuz
  cd .. && rm -rf packages
fi

cd "$guest"
{
  echo "set -e; export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/dev/shm TMPDIR=/dev/shm"
  echo "ip link set lo up; ip link add d0 type dummy; ip address add 10.78.0.1/24 dev d0"
  echo "ip link set d0 up; rdma link add rxe0 type rxe netdev d0; ulimit -l unlimited"
  printf 'cd %q\n' "$root"
  printf '%q ' "$@"
} >tree/command
cat >tree/init <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in $(cat /order); do insmod "/$module"; done
mkdir /host
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=1048576 host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs dev /host/dev
mkdir -p /host/dev/shm
mount -t tmpfs shm /host/dev/shm
chroot /host /bin/bash -c "$(cat /command)"
echo "guest exit status $?"
poweroff -f
INIT
chmod +x tree/init
(cd tree && find . | cpio --quiet -o -H newc) >initrd
timeout 1800 qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 4096 -nic none -nographic -no-reboot \
  -kernel vmlinuz -initrd initrd -append "console=ttyS0 quiet panic=-1" \
  -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap </dev/null |
  tee console.log
grep -q "^guest exit status 0" console.log
