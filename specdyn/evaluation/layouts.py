"""Where a data set's images are, and what class each is: class folders, and ImageNet's layouts."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from scipy.io import loadmat

from specdyn._files import text_lines
from specdyn.errors import SpecdynError, listing
from specdyn.evaluation.images import image_files, is_image, subfolders
from specdyn.evaluation.labels import composed

_EVALUATION_SPLITS = ("val", "validation", "valid", "test")
_SPLITS = ("train", *_EVALUATION_SPLITS)
_KAGGLE = Path("ILSVRC", "Data", "CLS-LOC")
_LABEL_LISTS = ("LOC_{}_solution.csv", "{}.txt", "{}_map.txt", "ILSVRC2012_devkit_t12")
_PADDED = re.compile(r"(n\d{8}) .*|(\d+)\.0+")  # Kaggle's boxes follow the id; pandas writes 3.0


@dataclass(frozen=True)
class LabelledFiles:
    """Image files with their class names.

    Attributes:
        names: every class in sorted order, those of empty folders included.
        positions: of each file's class in `names`.
    """

    files: list[str]
    positions: list[int]
    names: list[str]
    in_folders: bool


def find_images(root: Path, split: str | None, labels: Path | None) -> LabelledFiles:
    folder = _split_folder(root, split, labels is not None)
    if labels is None and not subfolders(folder):
        labels = _label_list(root, folder)
    found = class_folders(folder) if labels is None else _listed(folder, labels)
    if not found.files:
        is_flat = labels is None and image_files(folder, nested=False)
        hint = " in class folders, and no list of `labels` for its loose ones" if is_flat else ""
        raise SpecdynError(f"{folder} holds no images{hint}")
    return found


def class_folders(folder: Path) -> LabelledFiles:
    by_class = {entry.name: image_files(entry) for entry in subfolders(folder)}
    positions = [index for index, files in enumerate(by_class.values()) for _ in files]
    files = [file for files in by_class.values() for file in files]
    return LabelledFiles(files, positions, list(by_class), in_folders=True)


def listed_path(name: str | Path) -> str:
    """A relative path in one spelling, whichever system wrote it."""
    return composed(str(name)).replace("\\", "/").removeprefix("./")


def has_training_split(root: Path) -> bool:
    """A folder called "train" that holds only images is a class of vehicles."""
    folder = _inside(root).get("train")
    return folder is not None and bool(subfolders(folder))


def _inside(root: Path) -> dict[str, Path]:
    parent = root / _KAGGLE if (root / _KAGGLE).is_dir() else root
    return {entry.name.lower(): entry for entry in subfolders(parent)}


def _split_folder(root: Path, split: str | None, has_labels: bool) -> Path:
    inside = _inside(root)
    if split is not None:
        if split.lower() not in inside:
            raise SpecdynError(f"{root} has no split {split!r}, only {listing(list(inside))}")
        return inside[split.lower()]
    for folder in (inside[name] for name in _EVALUATION_SPLITS if name in inside):
        # Otherwise this may be a class that happens to be called "test".
        is_labelled = has_labels or subfolders(folder) or _label_list(root, folder)
        if is_labelled or set(inside) <= set(_SPLITS):
            return folder
    if has_training_split(root):
        raise SpecdynError(f"{root} has no validation or test split; name a `split`")
    return root


def _label_list(root: Path, folder: Path) -> Path | None:
    names = [name.format(split) for split in (folder.name, "val") for name in _LABEL_LISTS]
    places = (place / name for place in (folder, folder.parent, root) for name in names)
    return next((place for place in places if place.exists()), None)


def _listed(folder: Path, labels: Path) -> LabelledFiles:
    """Every image in the folder must be listed. Other lines, such as headings, do not matter."""
    files = image_files(folder)
    classes: dict[str, set[str]] = {}
    for name, label in _devkit_entries(labels) if labels.is_dir() else _text_entries(labels):
        classes.setdefault(listed_path(name), set()).add(label)

    def class_of(file: Path) -> str:
        keys = (
            file.relative_to(folder),
            file.relative_to(folder.parent),
            file,
            file.name,
            file.stem,
        )
        found = next((classes[k] for key in keys if (k := listed_path(key)) in classes), set())
        if len(found) != 1:
            raise SpecdynError(f"{labels} gives {len(found) or 'no'} classes for {file}")
        return next(iter(found))

    by_file = [class_of(Path(file)) for file in files]
    order = {name: index for index, name in enumerate(sorted(set(by_file)))}
    if (odd := [name for name in order if not name.isdecimal()]) and len(odd) < len(order):
        raise SpecdynError(f"{labels} has {odd[0]!r} among its class numbers")
    return LabelledFiles(files, [order[name] for name in by_file], list(order), in_folders=False)


def _text_entries(file: Path) -> Iterator[tuple[str, str]]:
    """Each line's image, named with its suffix or else first, and the class beside it."""
    for cells in _rows(file):
        if len(cells := [text for cell in cells if (text := cell.strip().strip('"'))]) > 1:
            at = next((index for index, cell in enumerate(cells) if is_image(cell)), 0)
            label = cells[at + 1] if at + 1 < len(cells) else cells[at - 1]
            padded = _PADDED.fullmatch(label)
            yield cells[at], padded[1] or padded[2] if padded else label


def _rows(file: Path) -> list[list[str]]:
    lines = text_lines(file)
    # A name may hold a comma, so the separator is a character that most lines have.
    for separator in "\t;,":
        if 2 * sum(separator in line for line in lines) > len(lines):
            try:
                return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
            except csv.Error as error:
                raise SpecdynError(f"cannot read {file} as a table: {error}") from error
    return [line.rsplit(maxsplit=1) for line in lines]


def _devkit_entries(devkit: Path) -> list[tuple[str, str]]:
    """The development kit numbers the classes in an order that no model uses."""
    numbers = text_lines(devkit / "data" / "ILSVRC2012_validation_ground_truth.txt")
    try:
        synsets = loadmat(str(devkit / "data" / "meta.mat"), squeeze_me=True)["synsets"]
        ids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        return [(f"ILSVRC2012_val_{n:08d}", ids[int(id_)]) for n, id_ in enumerate(numbers, 1)]
    except Exception as error:  # damaged bytes can raise almost anything
        raise SpecdynError(f"cannot read the development kit {devkit}: {error!r}") from error
