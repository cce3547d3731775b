"""Render untrusted SVG without file or network access, and within limits on time and memory."""

import io
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
from PIL import Image

IMAGE_SIZE = 224
MAX_CPU_SECONDS = 2
MAX_MEMORY_BYTES = 2**30
RENDER_TIMEOUT_SECONDS = 10 * MAX_CPU_SECONDS  # wall-clock time, which is longer on a busy machine
DEFAULT_VIEW_BOX_LENGTH = "100"
FONT_PATH = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")  # the same on every machine
WORKER_PATH = Path(__file__).with_name("render_worker.py")


def render_svg(source: str | bytes) -> Image.Image | None:
    """Return an RGB image of `IMAGE_SIZE` pixels a side, or None if `source` is malformed or exceeds a limit.

    A few lines of SVG can take hours or all the memory, and native code cannot be interrupted, so each call starts a
    subprocess with resource limits.
    """
    command = [sys.executable, "-P", str(WORKER_PATH), str(FONT_PATH), str(MAX_CPU_SECONDS), str(MAX_MEMORY_BYTES)]
    try:
        sanitized_source = sanitize_svg(source).encode()
        process = subprocess.run(
            command, input=sanitized_source, capture_output=True, timeout=RENDER_TIMEOUT_SECONDS, check=True
        )
    except (ElementTree.ParseError, ValueError, LookupError, RecursionError, subprocess.SubprocessError):
        return None
    image = Image.open(io.BytesIO(process.stdout))
    return image.convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE))


def sanitize_svg(source: str | bytes) -> str:
    """Return `source` scaled to `IMAGE_SIZE`, without embedded images or references to files and URLs."""
    root = ElementTree.fromstring(source)
    for element in root.iter():
        element.tag = _strip_namespace(element.tag)
        if element.tag in ("image", "feImage"):
            element.clear()
        attributes = {_strip_namespace(name): value for name, value in element.attrib.items()}
        if "href" in attributes and not attributes["href"].startswith("#"):
            del attributes["href"]
        element.attrib = attributes

    view_box = root.get("viewBox") or f"0 0 {_get_pixel_length(root, 'width')} {_get_pixel_length(root, 'height')}"
    root.set("xmlns", "http://www.w3.org/2000/svg")
    root.set("viewBox", view_box)
    root.set("width", str(IMAGE_SIZE))
    root.set("height", str(IMAGE_SIZE))
    return ElementTree.tostring(root, "unicode")


def _strip_namespace(name: str) -> str:
    """Convert ElementTree's "{namespace}name" to "name"."""
    return name.rpartition("}")[2]


def _get_pixel_length(element: ElementTree.Element, attribute: str) -> str:
    """Return the number in `attribute`, or the default if it is missing or has a unit other than px."""
    match = re.fullmatch(r"([\d.]+)(px)?", element.get(attribute, ""))
    return match[1] if match else DEFAULT_VIEW_BOX_LENGTH
