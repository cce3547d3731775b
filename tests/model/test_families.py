"""Each model family against its stock processor and forward pass, under stock PEFT."""

import pytest
import torch
from helpers import (
    ACTIONS,
    SMOLVLM,
    compute_stock_logprobs,
    get_gradients,
    load_stock_model,
    make_image,
    make_mixed_prompts,
    make_perturbed_policy,
    make_tiny_config,
    make_tiny_policy,
    read_jsonl,
    sample_completions,
    score_completions,
)
from random_models import FAMILIES

import vldac
from vldac_lib import checkpoint
from vldac_lib.errors import UsageError
from vldac_lib.model import families
from vldac_lib.model.fallback_backend import FallbackBackend
from vldac_lib.model.packed_backend import PackedBackend
from vldac_lib.prompts import Prompt

FALLBACK_FAMILIES = {"lfm2_vl"}


def get_expected_backend_class(family):
    return FallbackBackend if family in FALLBACK_FAMILIES else PackedBackend


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("settings", [{}, {"lora_layers": (1, 2), "gradient_checkpointing": True}], ids=["all", "top"])
def test_logprobs_features_and_gradients_match_the_stock_forward_pass(family, settings, make_random_model, tmp_path):
    model = make_random_model(family)
    config = make_tiny_config(model, reply="thoughts", temperature=0.7, max_reply_tokens=14, **settings)
    policy = make_perturbed_policy(config)
    assert isinstance(policy.backend, get_expected_backend_class(family))
    prompts = make_mixed_prompts()
    # The repeated prompt shares a row in the prefill, and gets its own while decoding.
    completions = sample_completions(policy, [*prompts, prompts[1]])[: len(prompts)]
    batch_output, loss_mask = score_completions(policy, completions)
    batch_output.logprobs[loss_mask].sum().backward()
    batch_gradients = {name: gradient.clone() for name, gradient in get_gradients(policy.lora.peft_model).items()}
    policy.model.zero_grad()

    stock_model, processor = load_stock_model(config, policy, tmp_path)
    for row, completion in enumerate(completions):
        assert policy.reply_format.parse_action(completion.text, ACTIONS)
        expected_logprobs, expected_features = compute_stock_logprobs(stock_model, processor, policy, completion)
        expected_logprobs.sum().backward()
        single_output, _ = score_completions(policy, [completion])
        single_output.logprobs.sum().backward()
        batch_logprobs = batch_output.logprobs[row][loss_mask[row]]
        sampler_logprobs = expected_logprobs.new_tensor(completion.logprobs)
        for actual_logprobs in (batch_logprobs, single_output.logprobs[0], sampler_logprobs):
            torch.testing.assert_close(actual_logprobs, expected_logprobs, atol=2e-4, rtol=0)
        torch.testing.assert_close(batch_output.value_features[row], expected_features, atol=2e-4, rtol=0)

    assert len(batch_gradients) == 2 * len(policy.lora.peft_layers)
    accumulated_gradients = get_gradients(policy.lora.peft_model)
    for actual_gradients in (batch_gradients, accumulated_gradients):
        torch.testing.assert_close(actual_gradients, get_gradients(stock_model), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_bfloat16_logprobs_are_near_the_stock_ones_and_depend_on_the_image(family, make_random_model, tmp_path):
    config = make_tiny_config(make_random_model(family), reply="free", dtype="bfloat16")
    policy = make_perturbed_policy(config)
    assert isinstance(policy.backend, get_expected_backend_class(family))
    completions = sample_completions(policy, make_mixed_prompts())
    output, loss_mask = score_completions(policy, completions)
    trainer_logprobs = output.logprobs[loss_mask]

    stock_model, processor = load_stock_model(config, policy, tmp_path)
    stock_rows = []
    sampler_rows = []
    for completion in completions:
        stock_row, _ = compute_stock_logprobs(stock_model, processor, policy, completion)
        stock_rows.append(stock_row.float())
        sampler_rows.append(trainer_logprobs.new_tensor(completion.logprobs))
    stock_logprobs = torch.cat(stock_rows)
    sampler_logprobs = torch.cat(sampler_rows)
    for actual, expected in [
        (trainer_logprobs, stock_logprobs),
        (sampler_logprobs, stock_logprobs),
        (sampler_logprobs, trainer_logprobs),
    ]:
        gaps = (actual - expected).abs()
        assert gaps.mean() < 0.05  # at most 0.02 was measured on a CPU
        assert gaps.max() < 0.2  # and here 0.06

    image = make_image(0)
    features = policy.compute_value_features([Prompt("Go.", (image,)), Prompt("Go.", (0 * image,))], batch_size=2)
    assert not torch.equal(features[0], features[1])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_trains_by_its_name_alone(family, make_random_model, tmp_path):
    model = make_random_model(family)
    vldac.main(["--env", "toy_envs:LongColors-v0", "--config", "smoke", "--model", model, "--out", str(tmp_path)])
    logprob_gaps = [metrics["logprob_gap"] for metrics in read_jsonl(tmp_path / "metrics.jsonl")]
    assert len(logprob_gaps) == 3
    assert all(gap < 1e-3 for gap in logprob_gaps)
    assert all(weight.any() for weight in checkpoint.load_adapter(tmp_path).values())


@pytest.mark.parametrize(
    ("family", "prompt_start", "prompt_end", "reply_prefix", "stop_token"),
    [
        ("smolvlm", "user: Go.", "assistant:", " ", "<end_of_utterance>"),
        ("qwen3_vl", "<|im_start|>", "assistant\n<think>\n\n</think>\n\n", "", "<|im_end|>"),
        ("qwen3_5", "<|im_start|>", "assistant\n<think>\n\n</think>\n\n", "", "<|im_end|>"),
        ("glm", "[gMASK]<sop>", "<|assistant|>\n<think></think>\n", "", "<|user|>"),
        ("gemma3", "<bos><start_of_turn>user\nGo.\n\n", "model\n", "", "<end_of_turn>"),
        ("llava", "<s>USER: ", "ASSISTANT:", " ", "</s>"),
    ],
)
def test_a_reply_starts_and_stops_as_the_chat_template_specifies(
    family, prompt_start, prompt_end, reply_prefix, stop_token, make_random_model
):
    chat_template = make_tiny_policy(make_random_model(family)).chat_template
    text = chat_template.render_message("Go.\n\n", image_count=0, text="")
    assert text.startswith(prompt_start)
    assert text.endswith(prompt_end)
    assert chat_template.reply_prefix == reply_prefix
    assert chat_template.control_tokens[chat_template.stop_token_ids[0]] == stop_token


def test_a_model_that_fails_the_packed_check_uses_the_fallback(make_random_model, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(families, "BIDIRECTIONAL_IMAGE_MODELS", set())
    config = make_tiny_config(make_random_model("gemma3"), reply="free")
    policy = make_perturbed_policy(config)
    assert "unpacked: its logits would be off by" in capsys.readouterr().err
    assert isinstance(policy.backend, FallbackBackend)

    (completion,) = sample_completions(policy, [make_mixed_prompts()[2]])
    stock_model, processor = load_stock_model(config, policy, tmp_path)
    expected, _ = compute_stock_logprobs(stock_model, processor, policy, completion)
    torch.testing.assert_close(expected.new_tensor(completion.logprobs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2_vl"])
def test_whitening_is_rejected_for_recurrent_and_unpacked_models(family, make_random_model):
    with pytest.raises(UsageError, match="--lora-init whitened"):
        make_tiny_policy(make_random_model(family), lora_init="whitened")


def test_a_text_only_model_is_rejected(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(UsageError, match="is a llama model"):
        make_tiny_policy(str(tmp_path))


@pytest.mark.parametrize(
    "model_name",
    [
        SMOLVLM,
        pytest.param("HuggingFaceTB/SmolVLM-500M-Instruct", marks=pytest.mark.slow),
        pytest.param("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", marks=pytest.mark.slow),
    ],
)
def test_a_pretrained_model_matches_its_stock_forward_pass(model_name, tmp_path):
    config = make_tiny_config(model_name, reply="thoughts", image_size=64, lora_layers=(11,))
    policy = make_perturbed_policy(config)
    assert isinstance(policy.backend, PackedBackend)
    stock_model, processor = load_stock_model(config, policy, tmp_path)
    for completion in sample_completions(policy, make_mixed_prompts()[1:3]):
        expected, _ = compute_stock_logprobs(stock_model, processor, policy, completion)
        torch.testing.assert_close(expected.new_tensor(completion.logprobs), expected, atol=1e-3, rtol=0)
        assert completion.text.startswith(' {"thoughts": "')
        assert policy.reply_format.parse_action(completion.text, ACTIONS)
