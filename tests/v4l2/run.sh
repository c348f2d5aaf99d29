#!/usr/bin/env bash
# Runs tests/v4l2/guest_*.py against the Linux kernel's `vivid` V4L2 driver in a QEMU guest.
#
# Usage: tests/v4l2/run.sh [PYTEST_ARGUMENT...], from the repository root on x86-64, after `make setup`.
# Debian packages: qemu-system-x86 busybox-static kmod v4l-utils
# It also needs apt's package lists (`apt-get update`): it unpacks Debian's kernel package into .venv-v4l2, and installs
# nothing. VENV selects another environment than .venv. The guest has no network, and mounts the host's root read-only.
set -euo pipefail

readonly TIMEOUT_SECONDS=900
bin=$(realpath "${VENV:-.venv}")/bin
state=$PWD/.venv-v4l2 # not under build/, which other targets delete
PATH=$PATH:/usr/sbin:/sbin

for program in qemu-system-x86_64 busybox modprobe v4l2-ctl; do
  if ! command -v "$program" > /dev/null; then
    echo "$program is missing. Run: apt-get install qemu-system-x86 busybox-static kmod v4l-utils" >&2
    exit 1
  fi
done

# Leaves vmlinuz, and in modules/ the modules to load, numbered in dependency order.
unpack_kernel() (
  rm -rf "$state/download"
  mkdir -p "$state/download/kernel/modules"
  cd "$state/download"
  package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }')
  apt-get download -qq "${package:?apt does not list linux-image-amd64. Run apt-get update.}"
  dpkg-deb --extract ./*.deb .
  [ -d lib ] || ln -s usr/lib lib
  release=$(ls lib/modules)
  depmod --basedir . "$release"
  modprobe --dirname "$PWD" --set-version "$release" --show-depends --all virtio_pci 9pnet_virtio 9p vivid |
    awk '$1 == "insmod" && !seen[$2]++ { printf "%02d %s\n", ++count, $2 }' |
    while read -r index module; do cp "$module" "kernel/modules/$index-${module##*/}"; done
  mv boot/vmlinuz-* kernel/vmlinuz
  mv kernel "$state"
  rm -rf "$state/download"
)

build_initramfs() (
  rm -rf "$state/initramfs"
  mkdir -p "$state/initramfs/bin"
  cp tests/v4l2/init.sh "$state/initramfs/init"
  cd "$state/initramfs"
  cp "$(command -v busybox)" bin
  cp -r ../kernel/modules .
  echo "$state" > state_directory
  find . | busybox cpio -o -H newc > ../initramfs.cpio 2> /dev/null
)

# Numba keys its cache by CPU name and features. With both fixed, the guest loads what the host compiles natively.
export NUMBA_CPU_NAME=x86-64-v2 NUMBA_CPU_FEATURES=+sse4.2 NUMBA_CACHE_DIR=$state/numba OMP_NUM_THREADS=1
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
unset PYTHONDONTWRITEBYTECODE
pytest=("$bin/pytest" tests/v4l2 -o 'python_files=guest_*.py' --confcutdir tests/v4l2 -p no:cacheprovider "$@")

mkdir -p "$state"
[ -d "$state/kernel" ] || unpack_kernel &
"$bin/python" tests/v4l2/warm_up.py > /dev/null
"${pytest[@]}" --collect-only > /dev/null || true # for the bytecode; the guest reports any error
wait $!
build_initramfs

rm -f "$state/exit_status"
{
  declare -p NUMBA_CPU_NAME NUMBA_CPU_FEATURES NUMBA_CACHE_DIR OMP_NUM_THREADS PYTEST_DISABLE_PLUGIN_AUTOLOAD
  echo "export PATH=/usr/bin:/bin HOME=/run TMPDIR=/run"
  echo "cd ${PWD@Q} && ${pytest[*]@Q} --color=no"
  echo "echo \$? > ${state@Q}/exit_status"
} > "$state/command.sh"

# With norandmaps, QEMU reuses its translation of a shared library from one process to the next.
timeout --foreground "$TIMEOUT_SECONDS" qemu-system-x86_64 -accel tcg -cpu Westmere -smp 2 -m 2G \
  -nodefaults -nic none -display none -serial stdio -no-reboot \
  -kernel "$state/kernel/vmlinuz" -initrd "$state/initramfs.cpio" \
  -append 'console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off norandmaps tsc=reliable cryptomgr.notests dde_v4l2_guest' \
  -virtfs local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap \
  -virtfs "local,path=$state,mount_tag=state,security_model=none" < /dev/null

if [ ! -s "$state/exit_status" ]; then
  echo "The guest stopped before pytest finished." >&2
  exit 1
fi
exit "$(cat "$state/exit_status")"
