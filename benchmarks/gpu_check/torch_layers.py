"""Runs the networks in eager PyTorch, with its fused attention and cuDNN's own tuning."""

from collections.abc import Callable
from functools import cache

import torch
from torch.nn import functional

from benchmarks.gpu_check.networks import NETWORKS, PLACES, WORDS, conv_spread, weights
from benchmarks.gpu_check.steps import Lacking
from duolane.models.spec import Tensors


def in_pytorch(name: str, is_small: bool) -> Callable[[Tensors], Tensors]:
    """From the host's memory and back to it, as for every other engine."""
    if not (is_small or torch.cuda.is_available()):
        raise Lacking("This PyTorch has no CUDA.")
    torch.backends.cudnn.benchmark = True
    device = "cpu" if is_small else "cuda"
    layers = TorchLayers(device)

    @torch.inference_mode()
    def run(inputs: Tensors) -> Tensors:
        given = (torch.from_numpy(x).to(device) for x in inputs.values())
        return {"output": NETWORKS[name](layers, *given, is_small).cpu().numpy()}

    return run


class TorchLayers:
    relu = staticmethod(torch.relu_)
    add = staticmethod(torch.add)
    gelu = staticmethod(functional.gelu)

    def __init__(self, device: str) -> None:
        self._weights = cache(lambda *recipe: torch.from_numpy(weights(*recipe)).to(device))

    def conv(self, name, x, width, size, stride=1, relu=True):
        given = x.shape[1]
        kernel = self._weights(name, (width, given, size, size), conv_spread(given, size, relu))
        y = torch.conv2d(x, kernel, self._weights(f"{name}+", (width,), 0.1), stride, size // 2)
        return self.relu(y) if relu else y

    def max_pool(self, x, stride):
        return torch.max_pool2d(x, 3, stride, 1)

    def lrn(self, x):
        return functional.local_response_norm(x, 5)

    def concat(self, *parts):
        return torch.cat(parts, 1)

    def mean_pool(self, x):
        return x.mean((2, 3))

    def dense(self, name, x, width):
        matrix = self._weights(name, (width, x.shape[-1]), x.shape[-1] ** -0.5)
        return functional.linear(x, matrix, self._weights(f"{name}+", (width,), 0.1))

    def embed(self, ids, width):
        words = functional.embedding(ids, self._weights("words", (WORDS, width), 1))
        return words + self._weights("places", (PLACES, width), 1)[: ids.shape[1]]

    def hiding(self, mask):
        return mask.bool()[:, None, None]

    def attention(self, q, k, v, seen, heads):
        by_head = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
        return functional.scaled_dot_product_attention(*by_head, seen).transpose(1, 2).flatten(2)

    def norm(self, name, x):
        shape = (x.shape[-1],)
        gain, shift = self._weights(name, shape, 0.1, 1), self._weights(f"{name}+", shape, 0.1)
        return functional.layer_norm(x, shape, gain, shift)
