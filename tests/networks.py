"""Small classifiers of four classes, of real and of awkward architectures."""

import timm
import torchvision
import transformers
from torch import nn


def vit():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.ViTConfig(
        num_hidden_layers=2, image_size=32, num_labels=4, initializer_range=0.3, **sizes
    )
    return transformers.ViTForImageClassification(config)


def convnext():
    sizes = {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16), "conv_mlp": False}
    model = timm.create_model("convnext_atto", num_classes=4, ls_init_value=1.0, **sizes)
    for weight in (parameter for parameter in model.parameters() if parameter.ndim > 1):
        nn.init.kaiming_normal_(weight)  # its own are so small that blocks hardly matter
    return model


def resnet():
    return torchvision.models.resnet18(num_classes=4)


def densenet():
    return torchvision.models.DenseNet(4, (2, 2), 8, num_classes=4)


class Toy(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.c, self.head = (nn.Linear(8, size) for size in (8, 8, 8, 4))
        self.relu, self.run = nn.ReLU(inplace=True), forward

    def forward(self, x):
        return self.run(self, x)


def in_place(self, x):
    x -= 1
    h = self.a(x)
    before = h.mean(dim=1, keepdim=True)
    view = self.relu(h)[:, :4]
    h += self.b(h)
    x *= 2
    return self.head(h + x) + before + view


def control_flow(self, x):
    h = self.a(x)
    if h.sum() > 0:
        h = self.c(h)
    for _ in range(int(h.abs().max().item() * 2)):
        h = h.tanh()
    out = self.b(h)
    return self.head(self.c(out) if out[0, 0] > 0.1 else out - h)


def count_calls(module):
    calls = []
    module.register_forward_hook(lambda *_: calls.append(1))
    return calls
