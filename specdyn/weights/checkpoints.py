"""Save and load a model's state as safetensors, a format that cannot carry code."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from specdyn.errors import SpecdynError, StoreError, listing
from specdyn.spectra.source import storage_obstacle
from specdyn.weights.wrappers import plain_key


def state_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The tensors of the state dict, under the keys that the unwrapped model would use."""
    state = model.state_dict(keep_vars=True)
    return {plain_key(model, k): v for k, v in state.items() if isinstance(v, torch.Tensor)}


def saving_obstacle(model: nn.Module) -> str | None:
    """Why safetensors cannot hold this model, if it cannot."""
    for key, tensor in state_tensors(model).items():
        if storage_obstacle(tensor) or tensor.is_quantized or tensor.dtype == torch.complex128:
            return f"{key} is not a plain, dense tensor"
    return None


def save_weights(model: nn.Module, file: Path) -> None:
    """Write every key, tied ones included, so that `load_state_dict` takes the file as it is."""
    tensors, storages = {}, set()
    for key, tensor in state_tensors(model).items():
        storage = tensor.device, tensor.untyped_storage().data_ptr()
        tensor = tensor.detach().contiguous()
        tensors[key] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:
        raise StoreError(f"cannot write {file}: {error}") from error


def load_weights(model: nn.Module, file: Path) -> None:
    """Load a file into a model, after checking that all of it fits."""
    saved, state = load_file(file), model.state_dict()
    keys = {plain_key(model, k): k for k, v in state.items() if isinstance(v, torch.Tensor)}
    faults = [f"{key} is not in the checkpoint" for key in keys if key not in saved]
    for key, tensor in saved.items():
        if key not in keys:
            faults.append(f"{key} is not in the model")
        elif not nn.parameter.is_lazy(own := state[keys[key]]) and own.shape != tensor.shape:
            faults.append(f"{key} is {tuple(own.shape)}, not {tuple(tensor.shape)}")
    if faults:
        raise SpecdynError(f"the checkpoint does not fit this model: {listing(faults, most=3)}")
    state.update({keys[key]: tensor for key, tensor in saved.items()})
    model.load_state_dict(state)
