"""A loader of labelled images for a classifier, from any layout that specdyn knows."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

from specdyn._checks import whole_number
from specdyn._files import text_lines
from specdyn.errors import SpecdynError, first_line
from specdyn.evaluation import cifar
from specdyn.evaluation.images import image_size, read_image
from specdyn.evaluation.labels import are_imagenet_r, inferred_indices, listed_indices
from specdyn.evaluation.layouts import find_images, has_training_split
from specdyn.evaluation.models import Classifier, Preprocess, as_classifier
from specdyn.evaluation.passes import Loader, call, evaluating, logits_of, placed

PathLike = str | os.PathLike[str]

# A batch's activations should fit a processor's cache, or keep a GPU busy.
_BATCH_ENTRIES = {"cpu": 8 * 3 * 224**2, "gpu": 128 * 3 * 224**2}
_LARGEST_BATCH = 256
_MOST_WORKERS = 1024


def load_images(
    root: PathLike,
    classifier: Classifier | nn.Module,
    split: str | None = None,
    *,
    classes: Sequence[str] | PathLike | None = None,
    labels: PathLike | None = None,
    restrict: bool | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
) -> DataLoader[Any]:
    """Images in the classifier's own preprocessing, labelled by its outputs, in a fixed order.

    Args:
        root: class folders, ImageNet, or official CIFAR-10 or CIFAR-100 files.
        split: a folder in `root`; by default its validation or test split, or else `root` itself.
        classes: the name of each output in order, or a file of them, one to a line.
        labels: for loose images, a file with each one's name and class on a line.
        restrict: let only the data's classes compete. By default, only for ImageNet-R.
        batch_size, workers: by default, to suit the model's device.
    """
    classifier, root = as_classifier(classifier), Path(root).expanduser()
    if editions := cifar.official_editions(root):
        example, outputs, device = _probe(classifier, (32, 32))
        if outputs not in editions:
            raise SpecdynError(f"CIFAR-{editions[0]} does not match a model with {outputs} outputs")
        data = Images(*cifar.read_official(root, outputs, split or "test"), classifier.preprocess)
    else:
        found = find_images(root, split, None if labels is None else Path(labels).expanduser())
        example, outputs, device = _probe(classifier, image_size(found.files[0]))
        if isinstance(classes, str | os.PathLike):
            classes = text_lines(Path(classes).expanduser())
        if classes is None:
            indices = inferred_indices(found.names, outputs, classifier.classes, found.in_folders)
        else:
            indices = listed_indices(found.names, classes, outputs)
        targets = np.array(indices)[found.positions]
        data = Images(np.array(found.files), targets, classifier.preprocess)
        if are_imagenet_r(found.names) if restrict is None else restrict:
            data.scored_classes = sorted(set(indices))
        if indices == list(range(outputs)) and not all(map(str.isdecimal, found.names)):
            data.class_to_idx = dict(zip(found.names, indices, strict=True))

    on_cpu = device.type == "cpu"
    if batch_size is None:
        entries = _BATCH_ENTRIES["cpu" if on_cpu else "gpu"]
        batch_size = min(max(entries // example.numel(), 1), _LARGEST_BATCH)
    if workers is None:  # on the CPU, the model already keeps every core busy
        workers = 0 if on_cpu else min(8, (os.cpu_count() or 1) - 1)
    return Loader(
        data,
        whole_number("batch_size", batch_size, 1),
        num_workers=whole_number("workers", workers, 0, _MOST_WORKERS),
        collate_fn=_collate,
        generator=torch.Generator(),  # or else it would draw from the global one
    )


def training_split(root: PathLike) -> str | None:
    """The `split` that gives training images: "train", or None where `root` has no splits."""
    root = Path(root).expanduser()
    return "train" if cifar.official_editions(root) or has_training_split(root) else None


@dataclass(eq=False)
class Images(Dataset[tuple[torch.Tensor, int]]):
    """Images that are read when asked for.

    Attributes:
        images: paths, or (N, 3, height, width) bytes.
        scored_classes: the only outputs that compete in an evaluation, or None for all.
        class_to_idx: as in torchvision, where sorted names are the outputs.
    """

    images: np.ndarray
    labels: np.ndarray
    preprocess: Preprocess
    scored_classes: list[int] | None = None
    class_to_idx: dict[str, int] | None = None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        try:
            return self.preprocess(self.image(index)), int(self.labels[index])
        except SpecdynError as error:
            if torch.utils.data.get_worker_info() is None:
                raise
            return error  # for the loader to raise

    def image(self, index: int) -> Image.Image:
        if self.images.ndim == 1:
            return read_image(str(self.images[index]))
        return Image.fromarray(self.images[index].transpose(1, 2, 0))


def _collate(examples: Any) -> Any:
    if errors := [example for example in examples if isinstance(example, SpecdynError)]:
        return errors[0]
    if len(shapes := sorted({tuple(tensor.shape) for tensor, _ in examples})) > 1:
        return SpecdynError(
            f"images come out as {shapes[0]} and {shapes[1]}; `preprocess` must resize"
        )
    return default_collate(examples)


def _probe(classifier: Classifier, size: tuple[int, int]) -> tuple[torch.Tensor, int, torch.device]:
    """An example, the number of outputs and the device, from a blank image of this size."""
    blank = Image.new("RGB", size)
    with evaluating(classifier.model):
        try:
            example = classifier.preprocess(blank)
            inputs = placed(classifier.model, example[None])
            output = call(classifier.model, inputs)
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            raise SpecdynError(
                f"the model cannot take a {blank.width}×{blank.height} RGB image through its "
                f"`preprocess`: {first_line(error)}"
            ) from error
    return example, logits_of(output).shape[1], inputs.device
