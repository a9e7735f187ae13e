"""Exact search by cosine, with faiss: on the GPU that is asked for, if faiss was built for GPUs."""

from typing import TYPE_CHECKING

import numpy as np

from pairspace.runtime.extras import import_extra

if TYPE_CHECKING:
    import torch

_GPU_MOST = 2048  # neighbours that faiss's GPU index can return


class Index:
    """Rows of features, among which a query's nearest neighbours are found."""

    def __init__(self, features: np.ndarray, device: "torch.device | None" = None) -> None:
        self.faiss = import_extra("faiss", "faiss-cpu", "Finding nearest neighbours")
        self.index = self.faiss.IndexFlatIP(features.shape[1])
        self.index.add(_unit(features))
        self.on_gpu = None
        if device and device.type == "cuda" and self.faiss.get_num_gpus():
            self.resources = self.faiss.StandardGpuResources()  # must outlive the index
            self.on_gpu = self.faiss.index_cpu_to_gpu(self.resources, device.index, self.index)

    def search(self, features: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return cosines and rows, [queries, count] each, nearest first. There are fewer if the index holds fewer."""
        count = min(count, self.index.ntotal)
        index = self.on_gpu if self.on_gpu is not None and count <= _GPU_MOST else self.index
        return index.search(_unit(features), count)


def _unit(features: np.ndarray) -> np.ndarray:
    """Scale each row to length 1, as float32."""
    _, exponents = np.frexp(np.abs(features).max(axis=1, keepdims=True))
    features = np.ldexp(features, -exponents)  # exact, and keeps the squares within float32's range
    norms = np.linalg.norm(features, axis=1, keepdims=True)
    return np.ascontiguousarray(features / np.maximum(norms, 1e-12), np.float32)
