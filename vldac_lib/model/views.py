"""Views of a module tree: copies that share all weights with the original, with some modules substituted.

A backend holds one view per adapter. So a forward pass selects its adapter by argument, and the model itself is never
patched or switched.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def make_view(module: nn.Module, substitutes: Mapping[nn.Module, nn.Module]) -> Any:
    """Return a copy of the tree under `module` that shares its parameters, buffers and hooks."""
    if module in substitutes:
        return substitutes[module]
    view = copy.copy(module)
    view._modules = {
        name: None if child is None else make_view(child, substitutes) for name, child in module._modules.items()
    }
    return view


def call_with_recomputation(function: Callable, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, keeping only its inputs for the backward pass, which calls it again."""
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    return checkpoint(partial(function, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


class CheckpointedLayer(nn.Module):
    """Gradient checkpointing for one layer. That of transformers needs training mode, which would enable dropout."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return call_with_recomputation(self.layer, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """A model's layer loop may read attributes of its layers."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("layer"), name)
