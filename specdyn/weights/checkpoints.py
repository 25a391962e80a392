"""Save and load a model's state. Loading never runs code from a file."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from specdyn._files import new_file, replacing
from specdyn.errors import SpecdynError, first_line, listing
from specdyn.spectra.source import storage_obstacle
from specdyn.weights.wrappers import plain_key, unwrapped

_STATE_KEYS = ("state_dict", "model_state_dict", "model", "net")  # beside an optimiser's state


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


def save_state(state: Mapping[str, torch.Tensor], file: Path) -> None:
    """Write every key, tied ones included, so that `load_state_dict` takes the file as it is."""
    tensors, storages = {}, set()
    for key, tensor in state.items():
        storage = tensor.device, tensor.untyped_storage().data_ptr()
        tensor = tensor.detach().contiguous()
        tensors[key] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error


def export_weights(model: nn.Module, file: Path) -> None:
    """Write a new file, whole or not at all: safetensors by that suffix, or else `torch.save`."""
    with replacing(new_file(file), RuntimeError) as partial:
        if not is_safetensors(file):
            torch.save(_plain_state(unwrapped(model)), partial)
        elif reason := saving_obstacle(model):
            raise SpecdynError(f"safetensors cannot hold this model: {reason}")
        else:
            save_state(state_tensors(model), partial)
        partial.chmod(file.parent.stat().st_mode & 0o666)  # safetensors writes private files
        new_file(file)  # one may have appeared while this was written


def _plain_state(model: nn.Module) -> dict[str, Any]:
    state = model.state_dict()  # renamed in place, to keep the version notes it carries
    for key in list(state):
        state[plain_key(model, key)] = state.pop(key)
    return state


def read_state(file: Path, key: str | None = None, mapped: bool = False) -> dict[str, torch.Tensor]:
    """The tensors of a safetensors or `torch.save` file, also from under a key like "model".

    With `mapped`, a `torch.save` file's tensors are read only as they are used.
    """
    with reading(file):
        if is_safetensors(file):
            return load_file(file)
        mapped = mapped and zipfile.is_zipfile(file)  # the older format cannot be mapped
        saved = torch.load(file, map_location="cpu", weights_only=True, mmap=mapped)
    if not isinstance(saved, Mapping):
        raise SpecdynError(f"{file} holds a {type(saved).__name__}, not a state dict")
    states = [
        name for name, value in saved.items() if isinstance(value, Mapping) and _has_matrix(value)
    ]
    if key is None:
        key = next((name for name in _STATE_KEYS if isinstance(saved.get(name), Mapping)), None)
    elif key not in states:
        raise SpecdynError(f"{file} has no state dict under {key!r}; it has: {listing(states)}")
    if key is None and states and not _has_matrix(saved):
        if len(states) > 1:
            raise SpecdynError(f"{file} holds several state dicts; choose a key: {listing(states)}")
        (key,) = states
    saved = saved if key is None else saved[key]
    return {str(name): value for name, value in saved.items() if isinstance(value, torch.Tensor)}


def is_safetensors(file: Path) -> bool:
    return file.suffix.lower() == ".safetensors"


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise SpecdynError(
            f"{file} is not plain tensors, and loading more could run code; save the state dict"
        ) from error
    except Exception as error:  # damaged bytes can raise almost anything
        cause = first_line(error) or "it ends early"
        raise SpecdynError(f"cannot read the checkpoint {file}: {cause}") from error


def _has_matrix(state: Mapping[Any, Any]) -> bool:
    return any(isinstance(value, torch.Tensor) and value.ndim > 1 for value in state.values())


def load_weights(model: nn.Module, file: Path) -> None:
    """Load a file into a model, after checking that all of it fits."""
    state = model.state_dict()
    keys = {plain_key(model, k): k for k, v in state.items() if isinstance(v, torch.Tensor)}
    saved = _without_prefix(read_state(file), keys)
    # A file may hold a tied weight under one of its names only.
    loaded = {place_of(state[keys[key]]) for key in saved if key in keys}
    missing = [key for key in keys if key not in saved and place_of(state[keys[key]]) not in loaded]
    faults = [f"{key} is not in the checkpoint" for key in missing]
    for key, tensor in saved.items():
        if key not in keys:
            faults.append(f"{key} is not in the model")
        elif not nn.parameter.is_lazy(own := state[keys[key]]) and own.shape != tensor.shape:
            faults.append(f"{key} is {tuple(own.shape)}, not {tuple(tensor.shape)}")
    if faults:
        raise SpecdynError(f"the checkpoint does not fit this model: {listing(faults, most=3)}")
    state.update({keys[key]: tensor for key, tensor in saved.items()})
    model.load_state_dict(state)


def _without_prefix(saved: dict[str, Any], known: Mapping[str, str]) -> dict[str, Any]:
    """Drop what a wrapper put before every key, such as DDP's "module." or Lightning's "model."."""
    stripped = saved
    while stripped.keys().isdisjoint(known):
        heads = {key.partition(".")[0] for key in stripped}
        if len(heads) != 1 or not all("." in key for key in stripped):
            return saved
        stripped = {key.partition(".")[2]: value for key, value in stripped.items()}
    return stripped


def place_of(tensor: torch.Tensor) -> object:
    """Equal for tied tensors."""
    if storage_obstacle(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.numel()
