"""Training losses, each of one batch from every source domain."""

from itertools import combinations

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear

Batches = list[tuple[torch.Tensor, torch.Tensor]]


class Erm(nn.Module):
    """Plain cross-entropy. Subclasses have one more hyperparameter, their `strength`."""

    default_strength, log_strengths = 0.0, (0.0, 0.0)

    def __init__(self, model: nn.Module, strength: float, rng: np.random.Generator) -> None:
        super().__init__()
        self.model, self.strength, self.rng = model, strength, rng

    def forward(self, batches: Batches) -> torch.Tensor:
        images, labels = joined(batches)
        return cross_entropy(self.model(images), labels)

    def features(self, images: torch.Tensor) -> torch.Tensor:
        return self.model.forward_head(self.model.forward_features(images), pre_logits=True).float()


class Mixup(Erm):
    """Each domain's batch is blended with the next one's, in a random ring (Yan et al., 2020)."""

    default_strength, log_strengths = 0.2, (-1.0, 1.0)

    def forward(self, batches: Batches) -> torch.Tensor:
        ring = [batches[index] for index in self.rng.permutation(len(batches))]
        (images, labels), (others, other_labels) = joined(ring), joined(ring[1:] + ring[:1])
        shares = torch.tensor(self.rng.beta(self.strength, self.strength, len(ring))).float()
        shares = shares.repeat_interleave(len(labels) // len(ring)).to(images.device)
        logits = self.model(others.lerp(images, shares[:, None, None, None])).float()
        own, other = (cross_entropy(logits, y, reduction="none") for y in (labels, other_labels))
        return other.lerp(own, shares).mean()


class Coral(Erm):
    """Draws the domains' feature means and covariances together (Sun and Saenko, 2016)."""

    default_strength, log_strengths = 1.0, (-1.0, 1.0)

    def forward(self, batches: Batches) -> torch.Tensor:
        images, labels = joined(batches)
        features = self.features(images)
        moments = [torch.vstack([z.mean(0), z.T.cov()]) for z in features.chunk(len(batches))]
        gaps = [(a - b).square() for a, b in combinations(moments, 2)]
        distance = sum(gap[0].mean() + gap[1:].mean() for gap in gaps) / len(gaps)
        return cross_entropy(self.model.fc(features), labels) + self.strength * distance


class SagNet(Erm):
    """Style-agnostic training (Nam et al., 2021), on pooled features as DomainBed applies it.

    An example's style is the mean and spread of its features. The classifier sees mixed styles, a
    second head learns the class from style alone, and the features learn to leave that head unsure.
    """

    default_strength, log_strengths = 0.1, (-2.0, 1.0)

    def __init__(self, model: nn.Module, strength: float, rng: np.random.Generator) -> None:
        super().__init__(model, strength, rng)
        self.critic = nn.Linear(model.fc.in_features, model.fc.out_features)

    def forward(self, batches: Batches) -> torch.Tensor:
        images, labels = joined(batches)
        features = self.features(images)
        variance, mean = torch.var_mean(features, dim=1, keepdim=True)
        style = torch.stack([mean, variance + 1e-5])
        content = (features - mean) * style[1].rsqrt()

        def styled(content: torch.Tensor, style: torch.Tensor) -> torch.Tensor:
            return style[0] + content * style[1].sqrt()

        partners = torch.randperm(len(labels))
        restyled = styled(content, style.lerp(style[:, partners], torch.rand_like(mean)))
        style_only = styled(content[partners].detach(), style)
        guesses = linear(style_only, self.critic.weight.detach(), self.critic.bias.detach())
        return (
            cross_entropy(self.model.fc(restyled), labels)
            + cross_entropy(self.critic(style_only.detach()), labels)
            - self.strength * guesses.float().log_softmax(1).mean()
        )


ALGORITHMS = {"erm": Erm, "coral": Coral, "mixup": Mixup, "sagnet": SagNet}


def joined(batches: Batches) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = map(torch.cat, zip(*batches, strict=True))
    return images.contiguous(memory_format=torch.channels_last), labels
