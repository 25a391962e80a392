"""Domains, each split 80 to 20 as DomainBed splits them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset
from torchvision import transforms

import specdyn
from protocol.context import Context
from protocol.presets import Training

HELD_BACK = 0.2

_rotated_mnist = lru_cache(1)(specdyn.rotated_mnist)


@dataclass(frozen=True)
class Domain:
    whole: Dataset
    train: Dataset
    augmented: Dataset
    held_back: Dataset


def domains_of(
    context: Context, training: Training, model: nn.Module, trial: int
) -> dict[str, Domain]:
    if training.dataset == "rotated_mnist":
        plain = augmented = _rotated_mnist(context.data / "mnist", seed=context.seed)
    else:
        root = context.data / training.dataset
        plain, augmented = (
            {name: images.dataset for name, images in specdyn.load_domains(root, shown).items()}
            for shown in (resized(model, training.pixels, augment) for augment in (False, True))
        )
    domains = {}
    for name, whole in plain.items():
        order = np.random.default_rng(context.seed_for(name, trial)).permutation(len(whole))
        held_back, train = (
            part.tolist() for part in np.split(order, [int(HELD_BACK * len(order))])
        )
        parts = Subset(whole, train), Subset(augmented[name], train), Subset(whole, held_back)
        domains[name] = Domain(whole, *parts)
    return domains


def loader(parts: Iterable[Dataset], most: int | None, seed: int = 0) -> DataLoader:
    """At most so many examples, drawn from all the parts."""
    parts = list(parts)
    pooled = ConcatDataset(parts) if len(parts) > 1 else parts[0]  # which may name its own classes
    chosen = np.random.default_rng(seed).permutation(len(pooled))[:most].tolist()
    return DataLoader(Subset(pooled, chosen), 32, generator=torch.Generator())


def unused(images: DataLoader) -> DataLoader | None:
    """As many again of the examples that `loader` left out, if it left any."""
    pooled, chosen = images.dataset.dataset, images.dataset.indices
    rest = sorted(set(range(len(pooled))) - set(chosen))
    return loader([Subset(pooled, rest)], len(chosen)) if rest else None


def resized(model: nn.Module, pixels: int, augment: bool = False) -> specdyn.Classifier:
    """A timm model, shown whole images or with DomainBed's augmentation."""
    scale = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    augmentation = [
        transforms.RandomResizedCrop(pixels, scale=(0.7, 1.0)),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(0.3, 0.3, 0.3, 0.3),
        transforms.RandomGrayscale(),
    ]
    steps = augmentation if augment else [transforms.Resize((pixels, pixels))]
    return specdyn.Classifier(model, transforms.Compose([*steps, transforms.ToTensor(), scale]))
