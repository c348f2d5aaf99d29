#!/usr/bin/env bash
# Usage: tools/find_python.sh 3.14
# Prints the path of that Python version: an installed one, else conda-forge's, downloaded to .venv-python3.14/.
set -euo pipefail

version=$1
tools_directory=$(cd "$(dirname "$0")" && pwd)
prefix=$(dirname "$tools_directory")/.venv-python$version
cd / # inside the repository, pyenv's python3 obeys .python-version, and fails if it lacks that version

# ensurepip is what `python -m venv` needs, and Debian packages it separately.
for candidate in "python$version" "$prefix/bin/python$version"; do
  if PYENV_VERSION=$version "$candidate" -c 'import ensurepip, sys; print(sys.executable)' 2> /dev/null; then
    exit
  fi
done

echo "Python $version is not installed. Downloading it from conda-forge to $prefix" >&2
bootstrap=$(mktemp -d)
trap 'rm -rf "$bootstrap"' EXIT
rm -rf "$prefix"
if ! {
  python3 -m venv "$bootstrap" &&
    "$bootstrap/bin/pip" install --quiet py-rattler &&
    "$bootstrap/bin/python" "$tools_directory/install_python.py" "$version" "$prefix"
} >&2; then
  rm -rf "$prefix"
  echo "Cannot download Python $version. Install it, with its venv module, so that python$version is on PATH." >&2
  exit 1
fi
echo "$prefix/bin/python$version"
