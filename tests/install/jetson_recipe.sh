#!/usr/bin/env bash
# Usage: tests/install/jetson_recipe.sh PYTHON310, from the repository root.
# Executes the JetPack 6 lines of docs/jetson.md on the pip, setuptools, NumPy and OpenCV versions of JetPack 6.
# HOME is .venv-jetpack6, so the recipe leaves its environment in .venv-jetpack6/dde.
set -euo pipefail

home=$PWD/.venv-jetpack6
system=$home/usr
base_prefix=$("$1" -c 'import sys; print(sys.base_prefix)')
rm -rf "$home"
mkdir -p "$system"/{bin,lib/python3.10} "$home/clone"

# Instead of `sudo apt install`: a private system Python, with its own site-packages and a shared standard library.
cp "$base_prefix/bin/python3.10" "$system/bin"
ln -s python3.10 "$system/bin/python3"
find "$base_prefix/lib" -maxdepth 1 -name 'lib*.so*' -exec ln -s -t "$system/lib" {} +
find "$base_prefix/lib/python3.10" -mindepth 1 -maxdepth 1 ! -name '*-packages' \
  -exec ln -s -t "$system/lib/python3.10" {} +
.venv/bin/pip --python "$system/bin/python3" install --quiet --no-compile --root-user-action ignore \
  --no-warn-script-location setuptools==59.6.0 wheel==0.37.1 numpy==1.21.5 'opencv-python-headless==4.8.*'

git ls-files -z --cached --others --exclude-standard | tar --create --null --ignore-failed-read --files-from - |
  tar --extract --directory "$home/clone"
cd "$home/clone"
PIP_CACHE_DIR=$("$OLDPWD/.venv/bin/pip" cache dir 2> /dev/null || true)
export PIP_CACHE_DIR PIP_QUIET=1 PIP_COMPILE=0 HOME=$home PATH=$system/bin:$PATH CUDA_VISIBLE_DEVICES=

mapfile -t lines < <(sed -n '/^## Installing/,/^```$/p' docs/jetson.md | sed '1,/^```sh/d; /^```/d; /^$/d')
for line in "${lines[@]}"; do
  [[ $line == 'sudo apt '* || $line == *'# JetPack 7' ]] && continue
  echo "+ $line"
  eval "$line"
  if [[ $line == *'-m venv'* ]]; then
    # What Ubuntu 22.04's venv module installs.
    ~/dde/bin/pip install pip==22.0.2 setuptools==59.6.0
    # An installation without the recipe's pip upgrade must fail, and name that remedy.
    if ~/dde/bin/pip install --no-deps . 2> ~/old-pip.log || ! grep -q 'install --upgrade pip' ~/old-pip.log; then
      echo "pip 22.0.2 did not refuse the project: $(cat ~/old-pip.log; ls ~/dde/lib/python3.10/site-packages)" >&2
      exit 1
    fi
  fi
done
~/dde/bin/python -c 'import cv2, numpy; assert (cv2.__version__[:4], numpy.__version__[:5]) == ("4.8.", "1.26.")'
