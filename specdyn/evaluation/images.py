"""Find and read image files as people keep them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from specdyn.errors import SpecdynError

_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm"}
_SUFFIXES |= {".tif", ".tiff", ".webp"}
_CLUTTER = (".", "__MACOSX", "__pycache__", "@eaDir")  # left by systems, notebooks and servers


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if entry.is_dir()]


def image_files(folder: Path, nested: bool = True) -> list[str]:
    """Sorted paths, as text, which takes a fifth of the memory."""
    entries = _entries(folder)
    files = [entry.path for entry in entries if is_image(entry.name) and not entry.is_dir()]
    inner = [entry for entry in entries if nested and entry.is_dir()]
    return files + [file for entry in inner for file in image_files(Path(entry))]


def read_image(file: str | Path) -> Image.Image:
    """In RGB, as a viewer shows it: upright, and on white where it is transparent."""
    with _opened(file) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype("u1"))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def image_size(file: str | Path) -> tuple[int, int]:
    """Width and height, without decoding the pixels."""
    with _opened(file) as image:
        return image.size


@contextmanager
def _opened(file: str | Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise SpecdynError(f"cannot read the image {file}: {error}") from error


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _SUFFIXES


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(_CLUTTER)]
    except OSError as error:
        raise SpecdynError(f"cannot read the folder {folder}: {error.strerror}") from error
    return sorted(visible, key=lambda entry: entry.name)
