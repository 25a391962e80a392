"""Where a data set's images are, and what class each is: class folders, and ImageNet's layouts."""

import re
from dataclasses import dataclass
from pathlib import Path

from scipy.io import loadmat

from specdyn.errors import SpecdynError, listing
from specdyn.evaluation.images import image_files, subfolders
from specdyn.evaluation.labels import text_lines

_EVALUATION_SPLITS = ("val", "validation", "valid", "test")
_SPLITS = ("train", *_EVALUATION_SPLITS)
_KAGGLE = Path("ILSVRC", "Data", "CLS-LOC")
_LABEL_LISTS = ("LOC_{}_solution.csv", "{}.txt", "{}_map.txt", "ILSVRC2012_devkit_t12")
# A file name and its class. Kaggle's list goes on with boxes after the WordNet id.
_ENTRY = re.compile(r'"?(.+?)"?\s*[,;\t]\s*"?([^,;\t"]+).*|(.+?)\s+(\S+)')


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
        classes.setdefault(name.replace("\\", "/").removeprefix("./"), set()).add(label)

    def class_of(file: Path) -> str:
        keys = (
            file.relative_to(folder),
            file.relative_to(folder.parent),
            file,
            file.name,
            file.stem,
        )
        found = next((classes[k] for key in keys if (k := Path(key).as_posix()) in classes), set())
        if len(found) != 1:
            raise SpecdynError(f"{labels} gives {len(found) or 'no'} classes for {file}")
        return next(iter(found))

    by_file = [class_of(Path(file)) for file in files]
    order = {name: index for index, name in enumerate(sorted(set(by_file)))}
    return LabelledFiles(files, [order[name] for name in by_file], list(order), in_folders=False)


def _text_entries(file: Path) -> list[tuple[str, str]]:
    matches = filter(None, map(_ENTRY.fullmatch, text_lines(file)))
    pairs = [(match[1] or match[3], (match[2] or match[4]).strip()) for match in matches]
    return [(name, re.sub(r"^(n\d{8}) .*", r"\1", label)) for name, label in pairs]


def _devkit_entries(devkit: Path) -> list[tuple[str, str]]:
    """The development kit numbers the classes in an order that no model uses."""
    numbers = text_lines(devkit / "data" / "ILSVRC2012_validation_ground_truth.txt")
    try:
        synsets = loadmat(str(devkit / "data" / "meta.mat"), squeeze_me=True)["synsets"]
        ids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        return [(f"ILSVRC2012_val_{n:08d}", ids[int(id_)]) for n, id_ in enumerate(numbers, 1)]
    except Exception as error:  # damaged bytes can raise almost anything
        raise SpecdynError(f"cannot read the development kit {devkit}: {error!r}") from error
