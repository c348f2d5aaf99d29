"""Named, versioned JSON settings in the user's config directory."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_config_path

from densedisp_edge.errors import InputError
from densedisp_edge.files import write_json

T = TypeVar("T")


@dataclass(frozen=True)
class ConfigStore:
    """A directory with one JSON file per entry: `<name>.json` holds `{"version": version, **settings}`.

    Attributes:
        entry_type: What error messages call an entry, such as "camera".
        directory_name: The subdirectory of the package's config directory.
        version: The format version to write, and the latest that can be read.
        name_pattern: A regular expression that a whole name must match. It must exclude path separators.
        name_hint: A sentence that describes `name_pattern`.
        describe_missing: Returns the hint for a name that has no entry.
        is_private: Whether entries may hold passwords. If so, the directory has mode 0700 and errors quote no content.
        redact: Removes secrets from an invalid name before an error message shows it.
    """

    entry_type: str
    directory_name: str
    version: int
    name_pattern: str
    name_hint: str
    describe_missing: Callable[[str], str]
    is_private: bool = False
    redact: Callable[[str], str] = str

    @property
    def directory(self) -> Path:
        """The directory of the entries. It may not exist yet."""
        return user_config_path("densedisp-edge") / self.directory_name

    def get_path(self, name: str) -> Path:
        """Return the path of the entry's file, which may not exist. Raise InputError if `name` is invalid."""
        if not re.fullmatch(self.name_pattern, name):
            raise InputError(f"{self.redact(name)!r} cannot name a {self.entry_type}. {self.name_hint}")
        return self.directory / f"{name}.json"

    def list_names(self) -> list[str]:
        """Return the sorted names of all entries, damaged ones included."""
        return sorted(path.stem for path in self.directory.glob("*.json") if re.fullmatch(self.name_pattern, path.stem))

    def check_overwrite(self, name: str, overwrite: bool) -> None:
        """Raise InputError if `name` is invalid, or if its entry exists and `overwrite` is false."""
        if self.get_path(name).exists() and not overwrite:
            raise InputError(
                f"There is a {self.entry_type} named {name} already. Choose another name, or add --overwrite."
            )

    def save(self, name: str, settings: Mapping[str, object]) -> None:
        """Create or replace an entry atomically."""
        path = self.get_path(name)
        if self.is_private:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.parent.chmod(0o700)
        write_json(path, {"version": self.version, **settings})

    def load(self, name: str, parse: Callable[[dict[str, Any]], T]) -> T:
        """Read an entry and return `parse(settings)`.

        Raises:
            InputError: The entry is missing, has a later version, or is damaged. An AttributeError, KeyError,
                TypeError or ValueError from `parse` counts as damage.
        """
        path = self._get_existing_path(name)
        try:
            settings = json.loads(path.read_bytes())
            if settings["version"] <= self.version:
                return parse(settings)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            cause = "" if self.is_private else f" ({error})"
            raise InputError(f"{path} is damaged{cause}. Add the {self.entry_type} again with --overwrite.") from error
        raise InputError(f"{path} is from a later version. Upgrade densedisp-edge.")

    def remove(self, name: str) -> None:
        """Delete an entry, even a damaged one. Raise InputError if it does not exist."""
        self._get_existing_path(name).unlink()

    def _get_existing_path(self, name: str) -> Path:
        if not (path := self.get_path(name)).exists():
            raise InputError(f"No {self.entry_type} is named {name}. {self.describe_missing(name)}")
        return path
