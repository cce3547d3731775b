"""The user's target images, in the directory that --svg-data names."""

import filecmp
import os
import zlib
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageOps

from vldac_lib.errors import UsageError
from vldac_lib.simulators.data_files import IMAGE_SUFFIXES, list_image_files
from vldac_lib.simulators.svg.renderer import IMAGE_SIZE, MAX_CPU_SECONDS, render_svg

MAX_FILE_BYTES = 2**24
TUNING_DIRECTORY = "vldac-tuning"


class TargetFiles(NamedTuple):
    train_paths: list[Path]
    eval_paths: list[Path]
    tuning_paths: list[Path]


@cache
def find_target_files(directory: str) -> TargetFiles:
    """List the images under `directory`, recursively. A hash of the file's stem holds out a fifth of them.

    Those in `TUNING_DIRECTORY` are neither trained nor tested on.
    """
    root = Path(directory).expanduser()
    tuning_paths = []
    train_paths = []
    eval_paths = []
    for path in list_image_files(root):
        if path.is_relative_to(root / TUNING_DIRECTORY):
            tuning_paths.append(path)
            continue
        stem_hash = zlib.crc32(os.fsencode(path.stem.lower()))
        if stem_hash % 5 == 0:
            eval_paths.append(path)
        else:
            train_paths.append(path)
    if not train_paths or not eval_paths:
        raise UsageError(
            f"--svg-data (or SVG_DATA) is {directory}, which has {len(train_paths)} training images and "
            f"{len(eval_paths)} held-out images. It needs at least one of each: add {', '.join(IMAGE_SUFFIXES)} files."
        )
    if tuning_paths:
        _check_no_copies(tuning_paths, train_paths + eval_paths)
    return TargetFiles(train_paths, eval_paths, tuning_paths)


def _check_no_copies(tuning_paths: list[Path], other_paths: list[Path]) -> None:
    other_paths_by_size = defaultdict(list)
    for path in other_paths:
        other_paths_by_size[path.stat().st_size].append(path)
    for tuning_path in tuning_paths:
        for path in other_paths_by_size[tuning_path.stat().st_size]:
            if filecmp.cmp(tuning_path, path, shallow=False):
                raise UsageError(f"the tuning image {tuning_path} is a copy of {path}. Remove one of them.")


def is_svg_file(path: Path) -> bool:
    return path.suffix.lower() == ".svg"


def load_target_image(path: Path) -> Image.Image:
    """Return the image at `path` in RGB on a white background, padded to `IMAGE_SIZE` pixels a side."""
    try:
        image = _open_image(path)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grayscale to white
            image = image.point(lambda value: value / 256)
        image = ImageOps.exif_transpose(image).convert("RGBA")
        image = ImageOps.pad(image, (IMAGE_SIZE, IMAGE_SIZE))
    except (OSError, Image.DecompressionBombError) as error:
        raise UsageError(f"cannot load {path} ({error}). Fix the file, or remove it from --svg-data.") from None
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image).convert("RGB")


def _open_image(path: Path) -> Image.Image:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise OSError(f"it is larger than {MAX_FILE_BYTES} bytes")
    if not is_svg_file(path):
        return Image.open(path)
    image = render_svg(path.read_bytes())
    if image is None:
        raise OSError(f"it is malformed, or takes more than {MAX_CPU_SECONDS} s to render")
    return image
