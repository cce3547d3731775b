"""The frozen linear layer's kernels against stock torch."""

import copy

import pytest
import torch

from vldac_lib.linear import SMALL_BATCH_ROWS, FrozenLinear, apply_frozen_linear, freeze_and_enable_cpu_kernels


@pytest.mark.parametrize("row_count", [0, 1, SMALL_BATCH_ROWS + 1])
@pytest.mark.parametrize(
    "trainable_names", [("inputs", "lora_a", "lora_b"), ("lora_a", "lora_b"), ("inputs", "lora_b")], ids="+".join
)
def test_a_lora_layer_has_the_output_and_gradients_of_its_formula(row_count, trainable_names):
    torch.manual_seed(row_count)
    stock_layer = torch.nn.Linear(7, 5)
    model = torch.nn.Sequential(copy.deepcopy(stock_layer))
    freeze_and_enable_cpu_kernels(model)
    frozen_layer = model[0]
    assert isinstance(frozen_layer, FrozenLinear)

    inputs = torch.randn(1, row_count, 7, requires_grad="inputs" in trainable_names)
    lora_a = torch.randn(3, 7, requires_grad="lora_a" in trainable_names)
    lora_b = torch.randn(5, 3, requires_grad="lora_b" in trainable_names)
    scale = 1.5
    actual = apply_frozen_linear(frozen_layer, inputs, lora_a, lora_b, scale)
    expected = stock_layer(inputs) + scale * inputs @ lora_a.T @ lora_b.T
    torch.testing.assert_close(actual, expected)

    trainable_tensors = [tensor for tensor in (inputs, lora_a, lora_b) if tensor.requires_grad]
    grad_output = torch.randn_like(expected)
    actual_gradients = torch.autograd.grad(actual, trainable_tensors, grad_output)
    expected_gradients = torch.autograd.grad(expected, trainable_tensors, grad_output)
    torch.testing.assert_close(actual_gradients, expected_gradients)

    with torch.no_grad():
        assert torch.equal(apply_frozen_linear(frozen_layer, inputs, lora_a, lora_b, scale), actual)


def test_enabling_cpu_kernels_keeps_every_weight_and_a_tied_embedding():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 9))
    model[2].weight = model[0].weight
    stock_model = copy.deepcopy(model)
    freeze_and_enable_cpu_kernels(model)

    input_ids = torch.arange(9)
    torch.testing.assert_close(model(input_ids), stock_model(input_ids))
    torch.testing.assert_close(model.state_dict(), stock_model.state_dict(), rtol=0, atol=0)
    assert model[2].weight is model[0].weight
    assert not any(parameter.requires_grad for parameter in model.parameters())
