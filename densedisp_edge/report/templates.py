"""Rendering the Jinja templates in this package. All text is HTML-escaped."""

import base64

import cv2
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined


def render_template(template_name: str, **values: object) -> str:
    """Render a template with `values`, which must define every variable that it uses. The result encodes as UTF-8."""
    loader = PackageLoader("densedisp_edge.report", ".")
    template = Environment(loader=loader, autoescape=True, undefined=StrictUndefined).get_template(template_name)
    # A file name that is not UTF-8 contains surrogates, which cannot be encoded.
    return template.render(**values).encode(errors="backslashreplace").decode()


def encode_jpeg_data_url(image: np.ndarray) -> str:
    """Return a uint8 BGR or gray image as a JPEG `data:` URL, for embedding in a page."""
    encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 85])[1]
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.tobytes()).decode()}"
