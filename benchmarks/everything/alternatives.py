"""What a researcher would write, or take from another library, for the same answer."""

import numpy as np
import torch
import xarray as xr
from james_stein import by_hand, partial_svd
from loops import numpy_gram_loop
from safetensors.torch import load_file
from scipy.linalg import subspace_angles
from scipy.spatial.distance import pdist
from sklearn.random_projection import GaussianRandomProjection
from torch import nn
from walks import full_walk, great_sphere_score


def matrices(state):
    return [tensor.detach() for tensor in state.values() if tensor.ndim == 2]


def snapshot(model):
    return numpy_gram_loop(matrices(model.state_dict()))


def snapshots_of_files(folder):
    return [numpy_gram_loop(matrices(load_file(file))) for file in sorted(folder.iterdir())]


def comparison(first, second):
    pairs = list(zip(matrices(first.state_dict()), matrices(second.state_dict()), strict=True))
    spectra = [numpy_gram_loop([old, new, new - old]) for old, new in pairs]
    return [[subspace_angles(a[side].T, b[side].T) for side in (1, 2)] for a, b, _ in spectra]


def read_layer(path, position):
    store = xr.open_zarr(path, chunks=None)
    axes = {
        axis: store[f"{axis}_layer"].values == position for axis in ("value", "input", "output")
    }
    return store.isel(axes).load()


def corrected(weight, q=2):
    return by_hand(weight, partial_svd(weight, q), q)


def corrected_model(model):
    return [corrected(weight) for weight in matrices(model.state_dict())]


def truncated(weight, rank):
    left, values, right = partial_svd(weight, rank)
    return left * values @ right


def walks(path, count):
    rng = np.random.default_rng(0)
    paths = (full_walk(len(path) - 1, path.shape[1], rng) for _ in range(count))
    return [great_sphere_score(points, 2, "gram") for points in paths]


def sign_flips(path, count):
    steps, rng, shares = np.diff(path, axis=0, prepend=path[:1]), np.random.default_rng(0), []
    products = steps @ steps.T
    for signs in rng.choice([-1.0, 1.0], (count, len(steps))):
        gram = (products * np.outer(signs, signs)).cumsum(0).cumsum(1)
        gram -= gram.mean(0)
        values = np.linalg.eigvalsh(gram - gram.mean(1, keepdims=True))
        shares.append(values[-1] / values.sum())
    return shares


def distortion(path, dim):
    projected = GaussianRandomProjection(dim).fit_transform(path)
    return np.abs(pdist(projected, "sqeuclidean") / pdist(path, "sqeuclidean") - 1).max()


@torch.no_grad()
def scores(model, batches):
    logits, labels = torch.cat([model(x) for x, _ in batches]), torch.cat([y for _, y in batches])
    hits = logits.topk(5).indices == labels[:, None]
    return hits.sum(0).cumsum(0) / len(labels), nn.functional.cross_entropy(logits, labels)


@torch.no_grad()
def scores_for_each_edit(model, layer, batches, edit, values):
    weight = model.get_submodule(layer).weight
    original = weight.clone()
    for value in values:
        weight.copy_(edit(original, value) if value else original)
        scores(model, batches)
    weight.copy_(original)


def with_features(model, layers, batches, use):
    hooks = [
        model.get_submodule(name).register_forward_hook(lambda _, __, z, name=name: use(name, z))
        for name in layers
    ]
    scores(model, batches)
    for hook in hooks:
        hook.remove()


def principal_axes(model, layers, batches):
    found = {name: [] for name in layers}
    with_features(model, layers, batches, lambda name, z: found[name].append(z.double()))
    centred = ((z := torch.cat(parts)).sub_(z.mean(0)) for parts in found.values())
    return [torch.linalg.eigh(z.transpose(0, 1).flatten(1).cov()) for z in centred]


def outside_shares(model, bases, batches):
    by_layer, shares = {basis.layer: basis for basis in bases}, []

    def use(name, z):
        basis = by_layer[name]
        centred = (z - torch.from_numpy(basis.mean)).movedim(1, -1).flatten(1, 2)
        inside = centred @ torch.from_numpy(basis.vectors[:, : basis.rank_for(0.99)])
        shares.append(1 - inside.square().sum((1, 2)) / centred.square().sum((1, 2)))

    with_features(model, by_layer, batches, use)
    return shares


def cifar(file, head):
    records = torch.from_numpy(np.fromfile(file, np.uint8).reshape(-1, head + 3072))
    return records[:, head:].float().div_(255).view(-1, 3, 32, 32), records[:, head - 1].long()
