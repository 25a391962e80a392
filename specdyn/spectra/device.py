"""The on-device path: torch alone, equal shapes in batches, and only results leave the device.

It takes the same two routes as the CPU path: a float64 Gram matrix for weights of up to 32 bits,
and a direct SVD for float64 weights. Autocast and TF32 leave float64 products alone.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from specdyn.spectra.result import Spectrum, assemble, undefined
from specdyn.spectra.source import MatrixSource

Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]  # values, short, long, norms


def decompose(sources: Sequence[MatrixSource], top_k: int, all_values: bool) -> list[Spectrum]:
    """Spectra of all sources, each computed on the device that holds it."""
    spectra: dict[int, Spectrum] = {}
    for batch in _batches(sources):
        by_route: dict[bool, dict[int, torch.Tensor]] = defaultdict(dict)
        for index in batch:
            matrix = sources[index].read()
            by_route[matrix.dtype == torch.float64][index] = matrix
        for direct, matrices in by_route.items():
            results = _decompose_batch(list(matrices.values()), direct, top_k, all_values)
            spectra.update(zip(matrices, results, strict=True))
    return [spectra[index] for index in range(len(sources))]


def _batches(sources: Sequence[MatrixSource]) -> Iterator[list[int]]:
    """Matrices of one shape, up to transposition, that fit in four copies of the largest."""
    budget = 4 * max(math.prod(source.shape) for source in sources)
    groups = defaultdict(list)
    for index, source in enumerate(sources):
        groups[source.device, min(source.shape), max(source.shape)].append(index)
    for (_, short, long), indices in groups.items():
        # Each needs its float64 copy; then its Gram matrix, eigenvectors and eigh's workspace.
        size = max(1, budget // max(short * long + short**2, 4 * short**2))
        for start in range(0, len(indices), size):
            yield indices[start : start + size]


def _decompose_batch(
    matrices: list[torch.Tensor], direct: bool, top_k: int, all_values: bool
) -> Iterator[Spectrum]:
    modes = min(top_k, *matrices[0].shape)
    is_wide = [matrix.shape[0] <= matrix.shape[1] for matrix in matrices]
    wide = [matrix if flag else matrix.T for matrix, flag in zip(matrices, is_wide, strict=True)]
    results = _direct(wide, modes) if direct else _gram(wide, modes)
    on_host = [result.cpu().numpy() for result in results]
    for matrix, flag, values, short, long, norm in zip(matrices, is_wide, *on_host, strict=True):
        if math.isfinite(norm):
            yield assemble(values if all_values else values[:modes], short, long, norm, wide=flag)
        else:
            yield undefined(tuple(matrix.shape), modes, all_values)


def _stack(matrices: list[torch.Tensor]) -> torch.Tensor:
    stack = matrices[0].new_empty((len(matrices), *matrices[0].shape), dtype=torch.float64)
    for slot, matrix in zip(stack, matrices, strict=True):
        slot.copy_(matrix)
    return stack


def _gram(matrices: list[torch.Tensor], modes: int) -> Batch:
    stack = _stack(matrices)
    gram = stack @ stack.mT
    del stack  # converted again below, to leave eigh the room
    norms = gram.diagonal(dim1=1, dim2=2).sum(dim=1).sqrt()
    # eigh raises on NaN, which would lose the whole batch.
    squares, vectors = torch.linalg.eigh(gram.masked_fill_(~norms.isfinite()[:, None, None], 0))
    short = vectors[:, :, -modes:].flip(2).mT
    del gram, vectors
    long, triangle = torch.linalg.qr((short @ _stack(matrices)).nan_to_num_().mT)
    long = torch.where(triangle.diagonal(dim1=1, dim2=2)[:, None] < 0, -long, long)
    return squares.flip(1).clamp(min=0).sqrt(), short.float(), long.mT.float(), norms


def _direct(matrices: list[torch.Tensor], modes: int) -> Batch:
    stack = _stack(matrices)
    finite = stack.isfinite().flatten(1).all(dim=1)
    stack.masked_fill_(~finite[:, None, None], 0)
    # torch recommends gesvd over CUDA's default Jacobi method where precision matters.
    driver = "gesvd" if stack.is_cuda else None
    short, values, long = torch.linalg.svd(stack, full_matrices=False, driver=driver)
    scale = torch.where(values[:, 0] > 0, values[:, 0], 1)
    norms = scale * torch.linalg.vector_norm(values / scale[:, None], dim=1)
    return values, short.mT[:, :modes], long[:, :modes], torch.where(finite, norms, torch.nan)
