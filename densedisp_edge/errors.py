"""Expected errors. Each message names the cause and the remedy, and the CLI prints it without a traceback."""

from importlib.util import find_spec


class DdeError(Exception):
    """The base class of every error that this package raises deliberately."""


class InputError(DdeError, ValueError):
    """An input file, directory, argument or option is invalid."""


class ModelError(DdeError):
    """A model is missing or unreadable, or does not support the request."""


class SetupError(DdeError):
    """This machine lacks a package, a compiler or a device."""


class DeviceConnectionError(SetupError):
    """A remote device is unreachable. A retry may succeed."""


class CandidateError(DdeError):
    """One model crashed or ran out of memory. Other models may succeed."""


def require_extra(extra: str, *modules: str, purpose: str) -> None:
    """Raise SetupError unless all `modules` are installed. They are not imported.

    Args:
        extra: The name of the pip extra that provides them.
        modules: Top-level module names.
        purpose: The subject of the error message, such as "Training".
    """
    if missing_modules := [module for module in modules if find_spec(module) is None]:
        raise SetupError(
            f"{purpose} needs the '{extra}' extra ({', '.join(missing_modules)} not found). "
            f"In the project's directory, run: pip install '.[{extra}]'"
        )
