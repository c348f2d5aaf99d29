"""Invalidation of Numba's on-disk cache.

Numba checks only the file that defines a kernel. The machine code also contains inlined functions, constants and
methods of argument types from other files, and the cache index contains pickled argument types. The names of a
kernel's cache files therefore include a digest of every source that can be compiled into it: the modules in its
directory, and all modules of this package that they import at the top level, directly or indirectly.
"""

import re
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

# The only import form that this package uses for its own modules. `ast.parse` would be 100 times slower.
_IMPORT_PATTERN = re.compile(r"\nfrom (densedisp_edge[\w.]*) import (\([^)]*|.*)")


@cache
def _find_source_file(module_name: str) -> Path | None:
    """Return a module's file without importing it or its parents, or None if `module_name` is not a module."""
    # A checkout maps some subpackages to directories outside the package, so the import system resolves that level.
    parts = module_name.split(".")
    if (spec := find_spec(".".join(parts[:2]))) is None or spec.origin is None:
        return None
    stem = Path(spec.origin).parent.joinpath(*parts[2:])
    candidates = [stem.with_suffix(".py"), stem / "__init__.py"] if parts[2:] else [Path(spec.origin)]
    return next(filter(Path.is_file, candidates), None)


@cache
def _scan_source_file(path: Path) -> tuple[bytes, list[Path]]:
    """Return the digest of a file's name and content, and the files of this package that it imports."""
    content, imported_files = f"{path.name}\n".encode() + path.read_bytes(), []
    for module_name, names in _IMPORT_PATTERN.findall(content.decode()):
        imported_files.append(module_file := _find_source_file(module_name))
        if module_file and module_file.name == "__init__.py":
            imported_files += [_find_source_file(f"{module_name}.{name}") for name in re.findall(r"\w+", names)]
    return sha256(content).digest(), list(filter(None, imported_files))


@cache
def compute_source_digest(directory: Path) -> str:
    """Return a hexadecimal digest of the modules in `directory` and their transitive imports within this package."""
    pending_files, digests = list(directory.glob("[!.]*.py")), {}
    while pending_files:
        if (path := pending_files.pop()) not in digests:
            digests[path], imported_files = _scan_source_file(path)
            pending_files += imported_files
    return sha256(b"".join(sorted(set(digests.values())))).hexdigest()[:16]


@cache
def remove_superseded_files(cache_directory: Path, digest: str) -> None:
    """Delete the Numba cache files in `cache_directory` whose names lack `digest`.

    Numba uses one cache directory for each source directory, so all current files in it have the same digest.
    """
    for path in cache_directory.glob("*.nb[ic]"):
        if digest not in path.name:
            with suppress(OSError):  # another process has deleted it, or another user owns it
                path.unlink()
