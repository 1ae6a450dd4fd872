"""Modules made from functions, and how far two sets of tensors are apart."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


class Lambda(torch.nn.Module):
    def __init__(self, function, **parts):
        """With `parts`, the function takes the module first."""
        super().__init__()
        self.function, self.has_parts = function, bool(parts)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(*[self] * self.has_parts, *args, **kwargs)


def tensors_in(result):
    return [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]


def distance(found, expected):
    found, expected = found.detach().double(), expected.detach().double()
    return float((found - expected).norm() / expected.norm())


def in_type(module, sample, dtype):
    """What PyTorch gives for a copy of the module in `dtype`."""
    sample = tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, sample
    )
    twin = copy.deepcopy(module).to(dtype)
    return twin(**sample) if isinstance(sample, dict) else twin(*sample)


class Norm(torch.nn.Module):
    """In f16, it gives zeros for values over 256."""

    def __init__(self, size):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(size))

    def forward(self, x):
        return self.weight * x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


def normed_network():
    """With an input that makes its norm overflow f16."""
    torch.manual_seed(0)
    layers = {"up": torch.nn.Linear(16, 32), "norm": Norm(32), "down": torch.nn.Linear(32, 8)}
    network = torch.nn.Sequential()
    for name, layer in layers.items():
        network.add_module(name, layer)
    return network, 1000 * torch.randn(4, 16)
