"""CIFAR-10 from its official files or from class folders."""

import os
import pickle
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from specdyn._checks import one_of
from specdyn.errors import SpecdynError, listing

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")

_SHAPE = (3, 32, 32)
_BATCHES = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".tif", ".tiff", ".webp"}

Split = tuple[np.ndarray, np.ndarray]


def load_cifar10(
    root: str | os.PathLike[str], split: Literal["train", "test"] = "train"
) -> TensorDataset:
    """One split in memory: (N, 3, 32, 32) float32 images in [0, 1], and the official labels.

    Args:
        root: a folder that is, or holds, the unpacked `cifar-10-batches-py` or
            `cifar-10-batches-bin`; or one with class folders, as in `train/airplane/0000.png`.
    """
    one_of("split", split, _BATCHES)
    images, labels = _read_split(Path(root).expanduser(), split)
    return TensorDataset(
        torch.from_numpy(images).float().div_(255), torch.from_numpy(labels).long()
    )


def _read_split(root: Path, split: str) -> Split:
    for folder in (root, root / "cifar-10-batches-py", root / "cifar-10-batches-bin"):
        for suffix in ("", ".bin"):
            files = [folder / f"{name}{suffix}" for name in _BATCHES[split]]
            if any(file.exists() for file in files):
                images, labels = zip(*map(_read_batch, files), strict=True)
                return np.concatenate(images), np.concatenate(labels)
    if (root / split).is_dir():
        return _read_class_folders(root / split)
    raise SpecdynError(
        f"no CIFAR-10 in {root}: expected the unpacked cifar-10-batches-py or "
        f"cifar-10-batches-bin, or class folders in {split}/"
    )


def _read_batch(file: Path) -> Split:
    try:
        if file.suffix == ".bin":
            records = np.fromfile(file, np.uint8).reshape(-1, 1 + np.prod(_SHAPE))
            pixels, labels = records[:, 1:], records[:, 0]
        else:
            with file.open("rb") as stream:
                batch = _ArrayUnpickler(stream, encoding="latin1").load()
            batch = {os.fsdecode(key): value for key, value in batch.items()}
            pixels, labels = batch["data"], np.asarray(batch["labels"])
        if pixels.dtype != np.uint8 or not np.isin(labels, range(len(CLASSES))).all():
            raise ValueError("its pixels are not bytes, or its labels are not 0 to 9")
        return pixels.reshape(len(labels), *_SHAPE), labels
    except Exception as error:  # unpickling damaged bytes can raise almost anything
        raise SpecdynError(f"cannot read {file} as a CIFAR-10 batch: {error}") from error


class _ArrayUnpickler(pickle.Unpickler):
    """The official batches are pickles. This builds arrays from them and runs nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
            ("numpy.core.numeric", "_frombuffer"): np.empty(0).__reduce_ex__(5)[0],
            ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
        }
        try:
            return allowed[module.replace("numpy._core", "numpy.core"), name]
        except KeyError:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}") from None


def _read_class_folders(folder: Path) -> Split:
    """Folders are matched by name or number, so a missing class never shifts the labels."""
    known = {key: label for label, name in enumerate(CLASSES) for key in (name, str(label))}
    classes = [entry for entry in _visible(folder) if entry.is_dir()]
    if unknown := [entry.name for entry in classes if entry.name.lower() not in known]:
        raise SpecdynError(f"{folder} has folders that are no CIFAR-10 class: {listing(unknown)}")
    found = [
        (file, known[entry.name.lower()])
        for entry in classes
        for file in _visible(entry)
        if file.suffix.lower() in _IMAGE_SUFFIXES
    ]
    if not found:
        raise SpecdynError(f"{folder} holds no images in class folders")
    files, labels = zip(*found, strict=True)
    return np.ascontiguousarray(list(map(_read_image, files))), np.array(labels)


def _visible(folder: Path) -> list[Path]:
    """Without what operating systems and notebooks leave behind."""
    entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    return [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]


def _read_image(file: Path) -> np.ndarray:
    try:
        with Image.open(file) as image:
            if image.size != _SHAPE[1:]:
                raise SpecdynError(f"{file} is {image.width}×{image.height} pixels, not 32×32")
            return np.asarray(image.convert("RGB")).transpose(2, 0, 1)
    except OSError as error:
        raise SpecdynError(f"cannot read the image {file}: {error}") from error
