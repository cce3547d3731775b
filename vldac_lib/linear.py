"""A frozen linear layer, with or without LoRA, on the fastest kernel for its shape. Most of the time is spent here."""

import ctypes
import platform
from typing import Any

import torch
from torch import Tensor, nn

from vldac_lib.profiler import Profiler

USE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
SMALL_BATCH_ROWS = 32
M_TRIM_THRESHOLD = -1  # from malloc.h
M_MMAP_MAX = -4


def compute_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `inputs @ weight.T + bias` for `inputs` of shape [rows, in_features], without autograd support."""
    # On AMD CPUs torch's BLAS does not use AVX-512, and oneDNN is twice as fast. With AVX2, oneDNN is slower.
    if USE_ONEDNN and inputs.is_cpu and inputs.dtype == torch.float32 and inputs.numel():
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    # With few rows, that BLAS is faster on the transposed product.
    if inputs.is_cpu and len(inputs) <= SMALL_BATCH_ROWS and bias is None:
        return (weight @ inputs.T).T.contiguous()
    return nn.functional.linear(inputs, weight, bias)


def _compute_counted_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, profiler: Profiler | None) -> Tensor:
    if profiler is not None and not torch.compiler.is_compiling():
        profiler.flop_count += 2 * len(inputs) * weight.numel()
    return compute_linear(inputs, weight, bias)


def _compute_lora_linear(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora_a: Tensor | None,
    lora_b: Tensor | None,
    scale: float,
    profiler: Profiler | None,
) -> tuple[Tensor, Tensor | None]:
    """Return the output, [rows, out_features], and the LoRA activation, [rows, rank]."""
    outputs = _compute_counted_linear(inputs, weight, bias, profiler)
    if lora_a is None or lora_b is None:
        return outputs, None
    if len(inputs) > SMALL_BATCH_ROWS:
        low_rank = compute_linear(inputs, lora_a)
    else:
        low_rank = nn.functional.linear(inputs, lora_a)
    return outputs.addmm_(low_rank, lora_b.T, alpha=scale), low_rank


class _FrozenLinearFunction(torch.autograd.Function):
    """Accumulates the LoRA term in place in both directions, which saves several passes over the output."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        lora_a: Tensor | None,
        lora_b: Tensor | None,
        scale: float,
        profiler: Profiler | None,
    ) -> Tensor:
        outputs, low_rank = _compute_lora_linear(inputs, weight, bias, lora_a, lora_b, scale, profiler)
        ctx.scale = scale
        ctx.profiler = profiler
        trains_lora_a = ctx.needs_input_grad[3]
        ctx.save_for_backward(weight, inputs if trains_lora_a else None, lora_a, lora_b, low_rank)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad_output,) = grad_outputs
        weight, inputs, lora_a, lora_b, low_rank = ctx.saved_tensors
        grad_inputs = grad_a = grad_b = None
        if ctx.needs_input_grad[0]:
            grad_inputs = _compute_counted_linear(grad_output, weight.T, None, ctx.profiler)
        if lora_a is not None:
            grad_low_rank = compute_linear(grad_output, lora_b.T).mul_(ctx.scale)
            grad_b = compute_linear(low_rank.T, grad_output.T).mul_(ctx.scale).T
            if inputs is not None:
                grad_a = compute_linear(grad_low_rank.T, inputs.T)
            if grad_inputs is not None:
                grad_inputs.addmm_(grad_low_rank, lora_a)
        return grad_inputs, None, None, grad_a, grad_b, None, None


def apply_frozen_linear(
    layer: nn.Linear,
    inputs: Tensor,
    lora_a: Tensor | None = None,
    lora_b: Tensor | None = None,
    scale: float = 1.0,
    profiler: Profiler | None = None,
) -> Tensor:
    """Return `layer(inputs) + scale * inputs @ lora_a.T @ lora_b.T`, with no gradient for the weights of `layer`."""
    arguments = (inputs.flatten(0, -2), layer.weight, layer.bias, lora_a, lora_b, scale, profiler)
    if torch.is_grad_enabled():
        outputs = _FrozenLinearFunction.apply(*arguments)
    else:
        outputs, _ = _compute_lora_linear(*arguments)
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


class FrozenLinear(nn.Linear):
    """Replaces `layer`, whose parameters it shares."""

    def __init__(self, layer: nn.Linear, profiler: Profiler | None) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.weight = layer.weight
        self.bias = layer.bias
        self.profiler = profiler
        self.train(layer.training)

    def forward(self, input: Tensor) -> Tensor:
        return apply_frozen_linear(self, input, profiler=self.profiler)


def _retain_freed_memory() -> None:
    """By default glibc returns each large tensor to the kernel, and the page faults cost a fifth of the time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def _store_column_major(weight: Tensor) -> None:
    """Reorder `weight` within its storage, so that oneDNN does not transpose it on every call."""
    transposed = weight.T.contiguous()
    weight.data = weight.data.view_as(transposed).copy_(transposed).T


def freeze_and_enable_cpu_kernels(model: nn.Module, profiler: Profiler | None = None) -> None:
    """Freeze `model`, which has no adapters yet. On a CPU, also replace its linear layers with `FrozenLinear`."""
    model.requires_grad_(False)
    if not next(model.parameters()).is_cpu:
        return
    _retain_freed_memory()
    embedding_weights = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer) is not nn.Linear:
                continue
            if USE_ONEDNN and layer.weight.dtype == torch.float32 and layer.weight not in embedding_weights:
                _store_column_major(layer.weight)
            setattr(parent, name, FrozenLinear(layer, profiler))
