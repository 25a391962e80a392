"""The usual ways to get every layer's spectrum."""

import contextlib

import numpy as np
import torch
import weightwatcher
from torch import nn

TOP = 4


def svd_loop(matrices: list[torch.Tensor]) -> list:
    results = (torch.linalg.svd(matrix, full_matrices=False) for matrix in matrices)
    return [(s.cpu(), u[:, :TOP].cpu().clone(), vh[:TOP].cpu().clone()) for u, s, vh in results]


def svdvals_loop(matrices: list[torch.Tensor]) -> list:
    return [torch.linalg.svdvals(matrix).cpu() for matrix in matrices]


def torch_gram_loop(matrices: list[torch.Tensor]) -> list:
    results = []
    for matrix in matrices:
        wide = (matrix if len(matrix) <= matrix.shape[1] else matrix.T).double()
        squares, vectors = torch.linalg.eigh(wide @ wide.T)
        values, short = squares.clamp(min=0).sqrt().flip(0), vectors[:, -TOP:].flip(1).T
        results.append((values.cpu(), short.cpu(), (short @ wide / values[:TOP, None]).cpu()))
    return results


def numpy_gram_loop(matrices: list[torch.Tensor]) -> list:
    results = []
    for matrix in matrices:
        wide = (matrix if len(matrix) <= matrix.shape[1] else matrix.T).cpu().numpy().astype(float)
        squares, vectors = np.linalg.eigh(wide @ wide.T)
        values, short = np.sqrt(squares.clip(0))[::-1], vectors[:, : -TOP - 1 : -1].T.copy()
        results.append((values, short, short @ wide / values[:TOP, None]))
    return results


def weightwatcher_table(model: nn.Module) -> object:
    with contextlib.redirect_stdout(None):  # it prints as it fits
        return weightwatcher.WeightWatcher(model=model).analyze()
