"""LoRA on the language model. PEFT creates, saves and loads the adapters, and `LoraLinear` runs them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from vldac_lib.errors import UsageError
from vldac_lib.linear import apply_frozen_linear
from vldac_lib.profiler import Profiler

DEFAULT_ADAPTER = "default"
REFERENCE_ADAPTER = "reference"  # the policy that a run started from: the base model, or the adapter of --init


@dataclass(frozen=True)
class LoraOptions:
    """
    Attributes:
        modules: Comma-separated names of the projections to adapt, or "all".
        layers: Indices of the decoder layers to adapt. Empty: all.
        whitened_modules: Like `modules`: those whose A is whitened and frozen. None: no whitening.
        whitened_gain: The scale of a whitened A.
    """

    rank: int
    alpha: int
    modules: str = "all"
    layers: tuple[int, ...] = ()
    whitened_modules: str | None = None
    whitened_gain: float = 1.0


def _select_names(flag: str, names: str, available_names: set[str]) -> set[str]:
    if names == "all":
        return available_names
    selected_names = {name.strip() for name in names.split(",")}
    if unknown_names := selected_names - available_names:
        raise UsageError(
            f"{flag} names {sorted(unknown_names)}, but this model's projections are "
            f"{', '.join(sorted(available_names))}."
        )
    return selected_names


def _get_last_name(module_path: str) -> str:
    return module_path.rpartition(".")[2]


def make_peft_config(model: Any, options: LoraOptions) -> peft.LoraConfig:
    """The targets are full module paths, because the vision tower has projections of the same names."""
    layers = getattr(model.get_decoder(), "layers", None)
    if not layers:
        raise UsageError(f"the language model of {model.name_or_path} has no `layers` to adapt; name another --model.")
    if max(options.layers, default=0) >= len(layers):
        raise UsageError(f"--lora-layers names layer {max(options.layers)}; this model's are 0 to {len(layers) - 1}.")

    layer_indices = options.layers or range(len(layers))
    candidates = {module for index in layer_indices for module in layers[index].modules()}
    paths = [path for path, module in model.named_modules() if module in candidates and isinstance(module, nn.Linear)]
    selected_names = _select_names("--lora-modules", options.modules, set(map(_get_last_name, paths)))
    return peft.LoraConfig(
        r=options.rank,
        lora_alpha=options.alpha,
        target_modules=[path for path in paths if _get_last_name(path) in selected_names],
        lora_dropout=0.0,  # with dropout, the trainer would score another policy than the one that was sampled
    )


class LoraLinear(nn.Module):
    """A frozen linear layer with one adapter: `lora_a` [rank, in_features] and `lora_b` [out_features, rank]."""

    def __init__(
        self, base_layer: nn.Linear, lora_a: Tensor, lora_b: Tensor, scale: float, profiler: Profiler | None
    ) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.lora_a = lora_a
        self.lora_b = lora_b
        self.scale = scale
        self.profiler = profiler

    @property
    def weight(self) -> Tensor:
        return self.base_layer.weight

    def forward(self, inputs: Tensor) -> Tensor:
        lora_a = self.lora_a.to(inputs.dtype)
        lora_b = self.lora_b.to(inputs.dtype)
        return apply_frozen_linear(self.base_layer, inputs, lora_a, lora_b, self.scale, self.profiler)


class LoraAdapters:
    """Adds PEFT adapters to `model`, in place.

    Args:
        extra_adapters: Names of further trainable adapters beside the default one.
        initial_state: Weights for the default adapter, of which the reference keeps a copy.

    Attributes:
        substitutes: For each adapter, the module that stands for each PEFT layer in a view of the model.
    """

    def __init__(
        self,
        model: Any,
        options: LoraOptions,
        profiler: Profiler | None = None,
        extra_adapters: Sequence[str] = (),
        initial_state: dict[str, Tensor] | None = None,
    ) -> None:
        self.options = options
        self.first_layer = min(options.layers, default=0)
        self.has_initial_state = initial_state is not None
        self.peft_model: Any = peft.get_peft_model(model, make_peft_config(model, options)).eval()
        for adapter in extra_adapters:
            self.peft_model.add_adapter(adapter, self.peft_model.peft_config[DEFAULT_ADAPTER])

        layer_names: dict[Any, str] = {}
        for path, module in model.named_modules():
            if isinstance(module, LoraLayer):
                layer_names[module] = _get_last_name(path)
        self.peft_layers = list(layer_names)
        self.whitened_layers = []
        if options.whitened_modules is not None:
            whitened_names = _select_names("--whitened-modules", options.whitened_modules, set(layer_names.values()))
            self.whitened_layers = [layer for layer, name in layer_names.items() if name in whitened_names]
        if initial_state is not None:
            self.load_state_dict(initial_state)

        self.substitutes: dict[str, dict[nn.Module, Any]] = {}
        for adapter in (DEFAULT_ADAPTER, *extra_adapters):
            self.substitutes[adapter] = {
                layer: self._make_trainable_linear(layer, adapter, profiler) for layer in self.peft_layers
            }
        self.substitutes[REFERENCE_ADAPTER] = {layer: self._make_reference_linear(layer) for layer in self.peft_layers}

    def _make_trainable_linear(self, layer: Any, adapter: str, profiler: Profiler | None) -> LoraLinear:
        lora_a = layer.lora_A[adapter].weight.requires_grad_(layer not in self.whitened_layers)
        lora_b = layer.lora_B[adapter].weight.requires_grad_()
        return LoraLinear(layer.base_layer, lora_a, lora_b, layer.scaling[DEFAULT_ADAPTER], profiler)

    def _make_reference_linear(self, layer: Any) -> nn.Module:
        if not self.has_initial_state:
            return layer.base_layer
        linear = self.substitutes[DEFAULT_ADAPTER][layer]
        lora_a = linear.lora_a.detach().clone()
        lora_b = linear.lora_b.detach().clone()
        return LoraLinear(layer.base_layer, lora_a, lora_b, linear.scale, linear.profiler)

    def parameters(self, adapter: str = DEFAULT_ADAPTER) -> list[nn.Parameter]:
        """Return the trainable weights of `adapter`."""
        linears = self.substitutes[adapter].values()
        weights = [weight for linear in linears for weight in (linear.lora_a, linear.lora_b)]
        return [weight for weight in weights if weight.requires_grad]

    def state_dict(self, adapter: str = DEFAULT_ADAPTER) -> dict[str, Tensor]:
        """Return the weights of `adapter` under PEFT's keys."""
        return peft.get_peft_model_state_dict(self.peft_model, adapter_name=adapter, save_embedding_layers=False)

    def load_state_dict(self, state: dict[str, Tensor], adapter: str = DEFAULT_ADAPTER) -> None:
        expected_shapes = {key: weight.shape for key, weight in self.state_dict().items()}
        if expected_shapes != {key: weight.shape for key, weight in state.items()}:
            raise UsageError("the saved adapter does not fit the model and LoRA settings in config.yaml; restore them.")
        peft.set_peft_model_state_dict(self.peft_model, state, adapter)

    @contextmanager
    def use_random_weights(self) -> Iterator[None]:
        """Temporarily randomize the default adapter, so that its effect is clear for any layer count and scale."""
        saved_state = {key: weight.clone() for key, weight in self.state_dict().items()}
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for linear in self.substitutes[DEFAULT_ADAPTER].values():
                target_norm = 2 * linear.weight.float().norm() / len(self.peft_layers) ** 0.5
                std = target_norm / len(linear.lora_b) ** 0.5 / linear.scale / linear.lora_a.norm()
                linear.lora_b.copy_(torch.randn(linear.lora_b.shape, generator=generator) * float(std))
        try:
            yield
        finally:
            self.load_state_dict(saved_state)
