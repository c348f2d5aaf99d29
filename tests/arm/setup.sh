#!/usr/bin/env bash
# Creates .venv-arm/bin/python: the distribution's arm64 Python under qemu-user, with the project's aarch64 wheels.
# Run it from the repository root, on Debian. It needs the package qemu-user-static, and no root privileges.
set -euo pipefail

if ! qemu=$(command -v qemu-aarch64-static); then
  echo "qemu-aarch64-static is not on PATH. Run: sudo apt install qemu-user-static" >&2
  exit 1
fi
wheel=$1
prefix=$PWD/.venv-arm
sysroot=$prefix/sysroot
rm -rf "$prefix"
mkdir -p "$prefix"/{bin,apt/lists/partial,apt/archives/partial} "$sysroot"

# A private apt state with no installed package resolves the complete arm64 dependency closure.
touch "$prefix/apt/status"
apt_options=(
  -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=true
  -o "Dir::Cache=$prefix/apt" -o "Dir::State::lists=$prefix/apt/lists" -o "Dir::State::status=$prefix/apt/status"
)
apt-get "${apt_options[@]}" update
apt-get "${apt_options[@]}" install --download-only --no-install-recommends python3 libstdc++6
for package in "$prefix"/apt/archives/*.deb; do
  dpkg-deb --extract "$package" "$sysroot"
done
rm -rf "$prefix/apt"
# With a merged /usr, this link belongs to a package outside the closure.
[ -e "$sysroot/lib" ] || ln -s usr/lib "$sysroot/lib"

# The Cortex-A76 is the Raspberry Pi 5's core, and has the SIMD instructions of Orin's. LLVM would read the host's
# /proc/cpuinfo, so NUMBA_CPU_NAME names it.
cat > "$prefix/bin/python" << END
#!/bin/sh
export PYTHONHOME="$sysroot/usr" PYTHONPATH="$prefix/site" PYTHONNOUSERSITE=1 NUMBA_CPU_NAME=cortex-a76
exec "$qemu" -cpu cortex-a76 -L "$sysroot" -0 "\$0" "$sysroot/usr/bin/python3" "\$@"
END
chmod +x "$prefix/bin/python"

python_version=$("$prefix/bin/python" -c 'import sysconfig; print(sysconfig.get_python_version())')
.venv/bin/pip install --quiet --no-compile --only-binary :all: --target "$prefix/site" \
  --python-version "$python_version" --platform=manylinux{2014,_2_27,_2_28}_aarch64 "$wheel"
