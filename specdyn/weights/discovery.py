"""Find every matrix of a model, or say why it cannot be recorded."""

import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from torch import nn
from torch.nn.utils import parametrize

from specdyn._checks import matching_layers
from specdyn.errors import SpecdynError, UnknownLayerError, listing
from specdyn.spectra.source import obstacle
from specdyn.weights import effective
from specdyn.weights.layer import Layer, as_matrix
from specdyn.weights.wrappers import is_a, wrapped_path

_INPUT_FIRST = ("Embedding", "EmbeddingBag", "Conv1D", *(f"ConvTranspose{n}d" for n in (1, 2, 3)))
_OUTPUT_FIRST = ("Bilinear", "Conv1d", "Conv2d", "Conv3d")
_ELEMENTWISE = ("LayerNorm", "RMSNorm")

_INPUT_FIRST_EXPERTS = ("Llama4TextExperts", "AriaGroupedExpertsGemm")  # others have a flag
_ADDED_PREFIX = re.compile("^(Parametrized|FSDP)+")

_BUFFER = "a buffer, not a parameter"
_SCALE = "an elementwise scale or shift, not a linear map"
_VECTOR = "a vector, shaped"


def find_layers(
    model: nn.Module, patterns: str | Iterable[str] | None = None
) -> tuple[list[Layer], dict[str, str]]:
    """The matrices that match names or globs: those that can be recorded, and why not the rest."""
    if not isinstance(model, nn.Module):
        raise SpecdynError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    found = dict(_walk(model, model, name="", path=""))
    selected = dict.fromkeys(found if patterns is None else matching_layers(patterns, found))
    skipped = {name: item for name in selected if isinstance(item := found[name], str)}

    layers: dict[Hashable, Layer] = {}
    # Selected names first, so that a tied weight takes the name the user asked for.
    for name in dict.fromkeys([*selected, *found]):
        if isinstance(layer := found[name], str):
            continue
        if first := layers.get(identity := _identity(layer)):
            first.aliases[name] = layer.orientation != first.orientation
        elif name in selected:
            layers[identity] = layer
    if not layers:
        reasons = listing([f"{name} ({reason})" for name, reason in skipped.items()], most=3)
        raise SpecdynError(f"the model has no matrix that can be read; skipped: {reasons}")
    return list(layers.values()), skipped


def named_layers(model: nn.Module, names: list[str]) -> list[Layer]:
    """The layer of each name, read the way that name's module holds it, tied or not."""
    found = dict(_walk(model, model, name="", path=""))
    layers = []
    for name in names:
        if name not in found:
            raise UnknownLayerError.among(name, found)
        if isinstance(layer := found[name], str):
            raise SpecdynError(f"layer {name!r} cannot be read: {layer}")
        layers.append(layer)
    return layers


def last_layer(model: nn.Module) -> str:
    """The name of the matrix that the model defines last, readable or not: usually its head."""
    found = _walk(model, model, name="", path="")
    names = [name for name, item in found if not (isinstance(item, str) and is_no_matrix(item))]
    if not names:
        raise SpecdynError("the model has no matrix")
    return names[-1]


def is_no_matrix(reason: str) -> bool:
    """Whether a tensor skipped for this reason is one that nobody would call a layer."""
    return reason.startswith((_BUFFER, _SCALE, _VECTOR))


def _walk(
    model: nn.Module, module: nn.Module, name: str, path: str
) -> Iterator[tuple[str, Layer | str]]:
    """Each matrix's name with its layer, or with the reason to skip it."""
    if inner := wrapped_path(module):
        yield from _walk(model, module.get_submodule(inner), name, _join(path, inner))
        return
    # These pack their weights away from the parameters.
    is_packed = hasattr(type(module), "weight") or hasattr(type(module), "get_weight")
    if is_packed and type(module).__module__.startswith("torch.ao.nn.quantized"):
        yield name or "weight", "quantised weights"
        return

    base = effective.base_layer(module)
    for attribute in effective.own_tensor_names(base):
        label = name if name and attribute == "weight" else _join(name, attribute)
        item = _examine(model, module, label, path, attribute)
        if isinstance(item, Layer) and item.expert is not None:
            for expert in range(len(base.get_parameter(attribute))):
                yield (
                    f"{label}.{expert}",
                    replace(item, name=f"{label}.{expert}", aliases={}, expert=expert),
                )
        elif item:
            yield label, item

    if reason := effective.adapter_obstacle(module):
        for label, parameter in module.named_parameters():
            if parameter.ndim > 1 and label != "base_layer.weight":
                yield _join(name, label.replace("base_layer.", "")), reason
    elif base is module:
        # Not named_children(), which hides the second name of a shared module.
        for label, child in module._modules.items():
            is_recipe = label == "parametrizations" and parametrize.is_parametrized(module)
            if child is not None and not is_recipe:
                yield from _walk(model, child, _join(name, label), _join(path, label))


def _examine(
    model: nn.Module, module: nn.Module, name: str, path: str, attribute: str
) -> Layer | str | None:
    """A layer, the reason to skip this tensor, or None if it is no matrix."""
    base = effective.base_layer(module)
    stored = effective.stored_tensor(base, attribute)
    if stored is not None and nn.parameter.is_lazy(stored):
        return obstacle(stored) if "weight" in attribute else None
    tensor = effective.effective_tensor(base, attribute)
    if tensor is None or tensor.ndim < 2:
        return None
    if attribute in base._buffers and attribute != "weight":
        return _BUFFER if tensor.is_floating_point() else None
    if reason := effective.adapter_obstacle(module) or obstacle(tensor):
        return reason
    if type(stored) is not nn.Parameter and hasattr(stored, "quant_state"):
        return f"quantised weights ({type(stored).__name__})"

    kind = getattr(base, "original_name", None) or _ADDED_PREFIX.sub("", type(base).__name__)

    def is_any(classes: tuple[str, ...]) -> bool:
        return attribute == "weight" and any(cls == kind or is_a(base, cls) for cls in classes)

    is_kernel = attribute == "weight" and hasattr(base, "kernel_size")
    is_expert = "expert" in f"{kind} {name}".lower()
    if is_any(_ELEMENTWISE) or attribute == "bias" or (is_expert and attribute.endswith("_bias")):
        return _SCALE
    expert = None
    if is_any(_INPUT_FIRST):
        if tensor.ndim > 2 and not hasattr(base, "groups"):
            # Tracing drops the count of groups; only a bias can still show that it is 1.
            bias = effective.stored_tensor(base, "bias")
            if bias is None or len(bias) != tensor.shape[1]:
                return "a traced transposed convolution, whose groups are unknown"
        orientation = "input_first"
    elif tensor.ndim == 2 or is_kernel or is_any(_OUTPUT_FIRST):
        orientation = "output_first"
    elif (
        is_expert
        and tensor.ndim == 3
        and min(tensor.shape[1:]) > 1
        and isinstance(stored, nn.Parameter)
    ):
        flipped = getattr(base, "is_transposed", kind in _INPUT_FIRST_EXPERTS)
        orientation, tensor, expert = "input_first" if flipped else "output_first", tensor[0], 0
    elif tensor.squeeze().ndim == 2:
        orientation = "squeezed"
    elif tensor.squeeze().ndim < 2:
        return f"{_VECTOR} {tuple(tensor.shape)}"
    else:
        return f"shaped {tuple(tensor.shape)} outside a convolution, so its sides are unknown"
    outputs, inputs = as_matrix(tensor, orientation, base).shape
    shapes = tuple(tensor.shape), (outputs, inputs)
    return Layer(
        name, model, path, attribute, orientation, kind, *shapes, tensor.dtype, expert=expert
    )


def _identity(layer: Layer) -> Hashable:
    """Equal for layers that always hold the same matrix, up to transposition."""
    module = layer.module()
    stored = effective.stored_tensor(module, layer.attribute)
    if stored is None:  # computed, or under an adapter
        return id(module), layer.attribute
    # Beyond two axes, the two orientations flatten to different matrices.
    flattening = layer.orientation if stored.ndim > 2 else None
    return stored.device, stored.data_ptr(), stored.shape, stored.stride(), flattening, layer.expert


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
