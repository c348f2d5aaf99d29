"""Parsing the sources of --camera, and formatting them without their passwords."""

import re
from dataclasses import dataclass, field
from enum import Enum
from itertools import groupby
from pathlib import Path

from densedisp_edge.errors import InputError

REDACTED = "***"
_SCHEME_PATTERN = r"[A-Za-z][A-Za-z0-9+]*://"
_NETWORK_SCHEMES = ("rtsp", "rtsps", "http", "https")
_SECRET_PATTERNS = (
    r"(?<=://)(?:(?! ! ).)*(?=@)",  # a URL's login, even if it contains @ or /
    r"(?<=\?)[^\s]+",  # a URL's query
    r"(?:(?<=pw=)|(?<=pwd=)|(?<=pass=)|(?<=passwd=)|(?<=pas=)|(?<=password=)|(?<=passphrase=)|(?<=token=))(?:\"[^\"]*\"|'[^']*'|\S+)",
)


class AddressKind(Enum):
    """How a camera is opened. The values are stored in the files of named cameras, so they must not change."""

    DEVICE = "device"
    CSI = "csi"
    NETWORK = "network"
    PIPELINE = "pipeline"
    FILE = "file"


def redact_secrets(text: str) -> str:
    """Return `text` with each login, query and password replaced by REDACTED."""
    # Every pattern searches the original text: redacting one match first could remove the delimiter of another.
    spans = [match.span() for pattern in _SECRET_PATTERNS for match in re.finditer(pattern, text, re.IGNORECASE)]
    runs = groupby(range(len(text)), lambda index: any(start <= index < end for start, end in spans))
    return "".join(REDACTED if is_secret else "".join(text[index] for index in run) for is_secret, run in runs)


@dataclass(frozen=True)
class Address:
    """The location of a camera. `str` and `repr` never show a password.

    Attributes:
        target: A device index or path, a URL, a GStreamer pipeline or a file path. It may contain a password.
        name: The name from `dde camera add`, if the camera was specified by it.
    """

    kind: AddressKind
    target: str = field(repr=False)
    name: str | None = None

    @property
    def redacted_target(self) -> str:
        """The target without its secrets, for messages."""
        return self.target if self.kind == AddressKind.FILE else redact_secrets(self.target)

    @property
    def identity(self) -> str:
        """The target without its login, so that it survives a password change. It may contain other secrets."""
        return re.sub(r"(?<=://)[^/?]*@", "", self.target)

    @property
    def is_configurable(self) -> bool:
        """Whether a `CaptureMode` can be applied to the camera."""
        return self.kind in (AddressKind.DEVICE, AddressKind.CSI)

    def __str__(self) -> str:
        return self.name or self.redacted_target


def split_sources(text: str) -> list[str]:
    """Split `text` at the comma between two sources, but not at commas inside a pipeline, a password or a query."""
    text = text.strip()
    if match := re.match(r"(.*?!\s*appsink[^,!]*),(.+)", text, re.DOTALL):  # the first source is a pipeline
        return [match[1].strip(), match[2].strip()]
    if match := re.match(r"([^,!\s]+)\s*,(.*!\s*appsink.*)", text, re.DOTALL):  # the second source is a pipeline
        return [match[1], match[2].strip()]
    if not re.match(_SCHEME_PATTERN, text) and ("appsink" in text or " ! " in text):  # a single pipeline
        return [text]
    if match := re.match(rf"(.+?)\s*,\s*({_SCHEME_PATTERN}.*)", text):  # the second source is a URL
        return [match[1], match[2]]
    if re.match(_SCHEME_PATTERN, text):  # the first or only source is a URL
        match = re.fullmatch(r"(.+?)\s*,\s*([^@,&=]+)", text)
        return [match[1], match[2]] if match else [text]
    return [part.strip() for part in text.split(",")]


def parse_address(text: str) -> Address | None:
    """Parse one source. Return None for a bare word, which may be the name of a camera.

    Raises:
        InputError: `text` is empty, or is a URL with a missing or unsupported scheme.
    """
    if not text:
        raise InputError("--camera has an empty source. Write two, as in left,right, or one that is side by side.")
    if match := re.match(_SCHEME_PATTERN, text):
        scheme = match[0].removesuffix("://").lower()
        if scheme == "csi" and re.fullmatch("[0-9]{1,2}", text[match.end() :]):
            return Address(AddressKind.CSI, text.lower())
        if scheme not in _NETWORK_SCHEMES:
            raise InputError(
                f"Cannot open {redact_secrets(text)}. Use csi://N, or one of {', '.join(_NETWORK_SCHEMES)}."
            )
        return Address(AddressKind.NETWORK, scheme + text[len(scheme) :])
    if "!" in text and not re.fullmatch(r"[\w./!-]+\.\w+", text):  # a file name may contain "!" too
        return Address(AddressKind.PIPELINE, text if "appsink" in text else f"{text} ! videoconvert ! appsink")
    if re.fullmatch("[0-9]{1,3}", text) or (text.startswith("/dev/") and not Path(text).is_file()):
        return Address(AddressKind.DEVICE, text)
    if re.search(r":.*@|[?&]\w+=|^[\w.]+:[0-9]+/", text) and not Path(text).exists():
        # The value is not shown: without a scheme, its password cannot be located.
        raise InputError("A source looks like a URL, but has no scheme. Start it with rtsp:// or http://.")
    return Address(AddressKind.FILE, str(Path(text).expanduser())) if re.search(r"[./\\]", text) else None
