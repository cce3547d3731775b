"""What both backends guarantee: adapter selection, gradient checkpointing, and an unmodified model."""

import pytest
import torch
from helpers import (
    compute_stock_logprobs,
    load_stock_model,
    make_mixed_prompts,
    make_perturbed_policy,
    make_prompt_builder,
    make_tiny_config,
    sample_completions,
    score_completions,
)

from vldac_lib.factories import make_policy
from vldac_lib.model.fallback_backend import FallbackBackend
from vldac_lib.model.lora import DEFAULT_ADAPTER, REFERENCE_ADAPTER
from vldac_lib.model.packed_backend import PackedBackend

BACKEND_CLASSES = {"qwen2_vl": PackedBackend, "qwen3_5": PackedBackend, "lfm2_vl": FallbackBackend}


def run_training_pass(policy, completions):
    """Return the adapter's gradients, the bytes saved for the backward pass, and the number of decoder layer calls."""
    saved_sizes = []
    called_classes = []

    def record_call(module, _):
        called_classes.append(type(module))

    def record_size(tensor):
        saved_sizes.append(tensor.nbytes)
        return tensor

    with torch.nn.modules.module.register_module_forward_pre_hook(record_call):
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            output, _ = score_completions(policy, completions)
        gradients = torch.autograd.grad(output.logprobs.sum(), policy.lora.parameters())
    layer_class = type(policy.model.get_decoder().layers[0])
    return gradients, sum(saved_sizes), called_classes.count(layer_class)


@pytest.mark.parametrize("family", BACKEND_CLASSES)
def test_gradient_checkpointing_recomputes_each_layer_instead_of_saving_activations(family, make_random_model):
    model = make_random_model(family)
    plain_policy = make_perturbed_policy(make_tiny_config(model, reply="free", gradient_checkpointing=False))
    checkpointed_policy = make_perturbed_policy(make_tiny_config(model, reply="free", gradient_checkpointing=True))
    checkpointed_policy.lora.load_state_dict(plain_policy.lora.state_dict())
    assert isinstance(checkpointed_policy.backend, BACKEND_CLASSES[family])
    completions = sample_completions(plain_policy, [make_mixed_prompts()[2]])

    plain_gradients, plain_bytes, plain_call_count = run_training_pass(plain_policy, completions)
    gradients, saved_bytes, call_count = run_training_pass(checkpointed_policy, completions)
    layer_count = len(plain_policy.model.get_decoder().layers)
    assert plain_call_count == layer_count
    assert call_count == 2 * layer_count
    assert saved_bytes < plain_bytes / 4
    torch.testing.assert_close(gradients, plain_gradients)


@pytest.mark.parametrize("family", BACKEND_CLASSES)
def test_the_reference_stays_the_initial_adapter_when_the_default_one_changes(family, make_random_model, tmp_path):
    config = make_tiny_config(make_random_model(family), reply="free", lora_layers=(1, 2))
    source_policy = make_perturbed_policy(config)
    stock_model, processor = load_stock_model(config, source_policy, tmp_path)
    policy = make_policy(config, make_prompt_builder(config), initial_adapter=source_policy.lora.state_dict())
    assert isinstance(policy.backend, BACKEND_CLASSES[family])
    (completion,) = sample_completions(policy, [make_mixed_prompts()[2]])
    expected, _ = compute_stock_logprobs(stock_model, processor, policy, completion)
    torch.testing.assert_close(expected.new_tensor(completion.logprobs), expected, atol=1e-4, rtol=0)

    for parameter in policy.lora.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    reference_output, _ = score_completions(policy, [completion], REFERENCE_ADAPTER)
    default_output, _ = score_completions(policy, [completion], DEFAULT_ADAPTER)
    torch.testing.assert_close(reference_output.logprobs[0], expected, atol=1e-4, rtol=0)
    assert not reference_output.logprobs.requires_grad
    assert (default_output.logprobs[0] - expected).abs().max() > 0.1


@pytest.mark.parametrize("family", BACKEND_CLASSES)
def test_the_model_is_not_patched_and_still_gives_stock_outputs(family, make_random_model, tmp_path):
    config = make_tiny_config(make_random_model(family), reply="free", lora_layers=(1, 2), gradient_checkpointing=True)
    policy = make_perturbed_policy(config)
    (completion,) = sample_completions(policy, [make_mixed_prompts()[2]])
    score_completions(policy, [completion], REFERENCE_ADAPTER)

    if isinstance(policy.backend, PackedBackend):
        views = [layer for layers in policy.backend.decoder._layers.values() for layer in layers]
    else:
        views = list(policy.backend.models.values())
    for root_module in (policy.lora.peft_model, policy.value_head, *views):
        for name, module in root_module.named_modules():
            assert "forward" not in vars(module), name

    stock_model, processor = load_stock_model(config, policy, tmp_path)
    actual = compute_stock_logprobs(policy.model, processor, policy, completion)
    expected = compute_stock_logprobs(stock_model, processor, policy, completion)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_the_fallback_backend_decodes_the_same_with_and_without_a_kv_cache(make_random_model):
    policy = make_perturbed_policy(make_tiny_config(make_random_model("lfm2_vl"), reply="thoughts"))
    assert policy.backend.use_cache
    cached_completions = sample_completions(policy, make_mixed_prompts())
    policy.backend = FallbackBackend(policy.backend.models, policy.chat_template, use_cache=False)
    uncached_completions = sample_completions(policy, make_mixed_prompts())

    for actual, expected in zip(uncached_completions, cached_completions, strict=True):
        assert len(actual.sampled_indices) > 1
        assert actual.completion_ids == expected.completion_ids
        assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert actual.entropies == pytest.approx(expected.entropies, abs=1e-4)
