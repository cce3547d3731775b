"""The policy against the stock forward pass, and the sampler against the trainer."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from helpers import (
    ACTIONS,
    compute_stock_logprobs,
    get_gradients,
    load_base_model,
    load_stock_model,
    make_image,
    make_mixed_prompts,
    make_perturbed_policy,
    make_tiny_config,
    make_tiny_policy,
    sample_completions,
    score_completions,
)

from vldac_lib.errors import RunError
from vldac_lib.grammar import ANY_TEXT
from vldac_lib.model import policy as policy_module
from vldac_lib.model.batch import Completion, pad_rows
from vldac_lib.model.lora import REFERENCE_ADAPTER
from vldac_lib.prompts import Prompt

REPLY_FORMATS = ["action", "thoughts", "free"]
LAYER_COUNT = 3
PROJECTIONS_PER_LAYER = 7


def measure_sampler_gaps(model, reply, temperature, dtype):
    """Return the absolute differences between trainer and sampler in logprobs and in entropies, [sampled tokens]."""
    config = make_tiny_config(model, reply=reply, temperature=temperature, dtype=dtype, max_reply_tokens=70)
    policy = make_perturbed_policy(config)
    completions = sample_completions(policy, make_mixed_prompts() * 2)
    output, loss_mask = score_completions(policy, completions)
    assert output.logprobs.dtype == torch.float32
    sampler_logprobs = pad_rows([completion.logprobs for completion in completions], policy.device)
    sampler_entropies = pad_rows([completion.entropies for completion in completions], policy.device)
    logprob_gaps = (output.logprobs - sampler_logprobs).abs()
    entropy_gaps = (output.entropy - sampler_entropies).abs()
    assert not logprob_gaps[~loss_mask].any()
    assert not entropy_gaps[~loss_mask].any()
    return logprob_gaps[loss_mask], entropy_gaps[loss_mask]


@pytest.mark.parametrize("lora_layers", [(), (1,)])
@pytest.mark.parametrize("reply", REPLY_FORMATS)
def test_logprobs_features_and_gradients_match_the_stock_forward_pass(model, reply, lora_layers, tmp_path):
    config = make_tiny_config(model, reply=reply, lora_layers=lora_layers, temperature=0.7)
    policy = make_perturbed_policy(config)
    completions = sample_completions(policy, make_mixed_prompts())
    assert policy.backend.get_shared_prefix_length([completion.prompt for completion in completions]) > 5
    assert (completions[0].frozen_hidden_states is not None) == bool(lora_layers)
    output, loss_mask = score_completions(policy, completions)
    output.logprobs[loss_mask].sum().backward()

    stock_model, processor = load_stock_model(config, policy, tmp_path)
    for row, completion in enumerate(completions):
        expected_logprobs, expected_features = compute_stock_logprobs(stock_model, processor, policy, completion)
        expected_logprobs.sum().backward()
        sampler_logprobs = expected_logprobs.new_tensor(completion.logprobs)
        torch.testing.assert_close(output.logprobs[row][loss_mask[row]], expected_logprobs, atol=1e-4, rtol=0)
        torch.testing.assert_close(sampler_logprobs, expected_logprobs, atol=1e-4, rtol=0)
        torch.testing.assert_close(completion.value_features, expected_features, atol=1e-4, rtol=0)

    expected_gradients = get_gradients(stock_model)
    adapted_layer_count = len(lora_layers) or LAYER_COUNT
    assert len(expected_gradients) == 2 * PROJECTIONS_PER_LAYER * adapted_layer_count
    torch.testing.assert_close(get_gradients(policy.lora.peft_model), expected_gradients, atol=1e-3, rtol=1e-3)


def test_the_reference_is_the_base_model(model):
    config = make_tiny_config(model, reply="free", lora_layers=(1, 2))
    policy = make_perturbed_policy(config)
    completions = sample_completions(policy, make_mixed_prompts())
    reference_output, _ = score_completions(policy, completions, REFERENCE_ADAPTER)
    default_output, _ = score_completions(policy, completions)

    base_model, processor = load_base_model(config)
    expected, _ = compute_stock_logprobs(base_model, processor, policy, completions[2])
    torch.testing.assert_close(reference_output.logprobs[2, : len(expected)], expected, atol=1e-4, rtol=0)
    assert (reference_output.logprobs - default_output.logprobs).abs().max() > 0.1


@pytest.mark.parametrize("temperature", [0.2, 1.0])
@pytest.mark.parametrize("reply", REPLY_FORMATS)
def test_the_ratio_is_one_before_any_update_in_float32(model, reply, temperature):
    for gaps in measure_sampler_gaps(model, reply, temperature, "float32"):
        assert gaps.max() < 1e-4 / temperature


@pytest.mark.parametrize("temperature", [0.2, 1.0])
@pytest.mark.parametrize("reply", REPLY_FORMATS)
def test_bfloat16_rounding_keeps_the_sampler_near_the_trainer(model, reply, temperature):
    """The ratio is not one: decoding and the packed pass round differently, and the temperature scales the error."""
    # At most 0.07 / temperature was measured on a CPU, and 0.01 / temperature on average.
    for gaps in measure_sampler_gaps(model, reply, temperature, "bfloat16"):
        assert gaps.max() < 0.15 / temperature
        assert gaps.mean() < 0.03 / temperature


def test_samples_follow_the_scored_distribution_despite_greedy_generation_defaults(model):
    policy = make_perturbed_policy(make_tiny_config(model, temperature=2.0))
    assert policy.model.generation_config.top_k == 1
    prompt = make_mixed_prompts()[1]
    completions = sample_completions(policy, [prompt] * 1000)

    probabilities = {completion.text: math.exp(sum(completion.logprobs)) for completion in completions}
    assert {text.strip() for text in probabilities} == set(ACTIONS)
    assert sum(probabilities.values()) == pytest.approx(1, abs=1e-4)
    counts = Counter(completion.text for completion in completions)
    for text, probability in probabilities.items():
        assert counts[text] / len(completions) == pytest.approx(probability, abs=0.05)

    greedy_completions = sample_completions(policy, [prompt] * 20, greedy=True)
    assert len({completion.text for completion in greedy_completions}) == 1


def test_the_loss_mask_covers_the_sampled_tokens_and_the_stop_token(model):
    policy = make_perturbed_policy(make_tiny_config(model, reply="free", max_reply_tokens=40))
    stopped = []
    truncated = []
    for completion in sample_completions(policy, [make_mixed_prompts()[1]] * 64):
        if completion.completion_ids[-1] in policy.grammar.stop_token_ids:
            stopped.append(completion)
        else:
            truncated.append(completion)
    assert all(len(completion.completion_ids) == 40 for completion in truncated)
    retokenized_ids = policy.processor.tokenizer.encode(truncated[0].text, add_special_tokens=False)
    assert tuple(retokenized_ids) != truncated[0].completion_ids

    _, loss_mask = score_completions(policy, [stopped[0], truncated[0]])
    assert loss_mask.sum(1).tolist() == [len(stopped[0].completion_ids), 40]


def test_the_sampled_ids_are_scored_instead_of_the_retokenized_text(model, tmp_path):
    config = make_tiny_config(model, reply="free", max_reply_tokens=40)
    policy = make_perturbed_policy(config)
    tokenizer = policy.processor.tokenizer
    canonical_ids = tokenizer.encode(" the", add_special_tokens=False)
    character_ids = tuple(tokenizer.encode(character, add_special_tokens=False)[0] for character in " the")
    assert len(canonical_ids) < len(character_ids)
    assert tokenizer.decode(character_ids) == " the"

    (prompt,) = policy.encode_prompts([make_mixed_prompts()[1]])
    completion = Completion(prompt, character_ids, " the", sampled_indices=(0, 1, 2, 3), allowed_tokens=(ANY_TEXT,) * 4)
    output, _ = score_completions(policy, [completion])
    stock_model, processor = load_stock_model(config, policy, tmp_path)
    expected, _ = compute_stock_logprobs(stock_model, processor, policy, completion)
    torch.testing.assert_close(output.logprobs[0], expected, atol=1e-4, rtol=0)


def test_logprobs_do_not_depend_on_the_batch_or_its_order(model):
    policy = make_perturbed_policy(make_tiny_config(model, reply="thoughts"))
    completions = sample_completions(policy, make_mixed_prompts())
    for indices in ([0], [1], [2], [3, 0, 2, 1], [2, 2]):
        selected_completions = [completions[index] for index in indices]
        output, _ = score_completions(policy, selected_completions)
        expected = pad_rows([completion.logprobs for completion in selected_completions], policy.device)
        torch.testing.assert_close(output.logprobs, expected, atol=1e-4, rtol=0)


def test_replacing_an_image_changes_the_logprobs(model):
    policy = make_perturbed_policy(make_tiny_config(model, reply="free"))
    prompt = make_mixed_prompts()[2]
    (completion,) = sample_completions(policy, [prompt])
    black_image = 0 * make_image(9)
    (changed_prompt,) = policy.encode_prompts([replace(prompt, images=(*prompt.images[:3], black_image))])
    output, _ = score_completions(policy, [completion, replace(completion, prompt=changed_prompt)])
    assert (output.logprobs[0] - output.logprobs[1]).abs().max() > 1e-3


def test_control_tokens_in_a_prompt_stay_text(model):
    policy = make_tiny_policy(model, reply="free", max_reply_tokens=30)
    control_tokens = policy.processor.tokenizer.added_tokens_decoder

    def encode_control_ids(text):
        (prompt,) = policy.encode_prompts([Prompt(text, (make_image(0),), text)])
        return [token_id for token_id in prompt.input_ids.tolist() if token_id in control_tokens]

    control_text = " ".join(token.content for token in control_tokens.values())
    assert encode_control_ids(control_text) == encode_control_ids("Go.")


def test_no_control_token_is_sampled_except_a_stop_token(model):
    policy = make_tiny_policy(model, reply="free", temperature=50.0, max_reply_tokens=30)
    tokenizer = policy.processor.tokenizer
    sampled_ids = set()
    for completion in sample_completions(policy, [Prompt("Go.")] * 100):
        sampled_ids.update(completion.completion_ids)
    assert len(sampled_ids) > 250
    assert max(sampled_ids) < len(tokenizer)
    assert sampled_ids & set(tokenizer.added_tokens_decoder) <= set(policy.grammar.stop_token_ids)


@pytest.mark.parametrize("reply", ["action", "thoughts"])
def test_constrained_replies_always_parse_and_reach_every_action(model, reply):
    actions = (*ACTIONS, 'say "hi" \\ <image> <|im_end|> é')
    policy = make_tiny_policy(model, reply=reply, temperature=50.0, max_reply_tokens=20)
    completions = sample_completions(policy, [Prompt("Go.", actions=actions)] * 200)
    parsed_actions = {policy.reply_format.parse_action(completion.text, actions) for completion in completions}
    assert parsed_actions == set(actions)

    if reply == "thoughts":
        thought_lengths = []
        for completion in completions:
            # Only free text is constrained by a named mask.
            thought_lengths.append(sum(isinstance(allowed, str) for allowed in completion.allowed_tokens))
        assert max(thought_lengths) == 20
        assert min(thought_lengths) < 20


@pytest.mark.parametrize("reply", ["action", "thoughts"])
def test_an_env_without_an_action_list_gets_free_text_actions(model, reply):
    policy = make_tiny_policy(model, reply=reply, min_reply_tokens=4)
    completions = sample_completions(policy, [Prompt("Say something.")] * 20)
    actions = {policy.reply_format.parse_action(completion.text, None) for completion in completions}
    assert len(actions) == 20
    assert None not in actions


def test_a_single_admissible_action_is_forced_and_has_no_loss(model):
    policy = make_perturbed_policy(make_tiny_config(model, lora_layers=(2,)))
    prompts = [Prompt("Go.", actions=("go north",)), Prompt("Go.", actions=("left", "right"))]
    forced_completion, sampled_completion = sample_completions(policy, prompts)
    assert forced_completion.text.strip() == "go north"
    output, loss_mask = score_completions(policy, [forced_completion, sampled_completion])
    assert loss_mask.tolist() == [[False], [True]]
    assert output.logprobs[0, 0] == 0
    output, loss_mask = score_completions(policy, [forced_completion])
    assert output.logprobs.shape == loss_mask.shape == (1, 0)


def test_chunked_logits_give_the_same_logprobs_and_gradients(smolvlm, monkeypatch):
    policy = make_perturbed_policy(make_tiny_config(smolvlm, reply="thoughts"))
    completions = sample_completions(policy, make_mixed_prompts())

    def compute_logprobs_and_gradients(max_logits_per_chunk):
        monkeypatch.setattr(policy_module, "MAX_LOGITS_PER_CHUNK", max_logits_per_chunk)
        output, _ = score_completions(policy, completions)
        loss = (output.logprobs + output.entropy).sum()
        return output.logprobs, torch.autograd.grad(loss, policy.lora.parameters())

    expected = compute_logprobs_and_gradients(2**26)
    actual = compute_logprobs_and_gradients(3 * policy.grammar.vocab_size)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_identical_rows_are_computed_once_and_count_twice_in_the_gradient(model):
    policy = make_perturbed_policy(make_tiny_config(model, reply="thoughts", lora_layers=(1,)))
    first, second = sample_completions(policy, make_mixed_prompts()[1:3])
    repeated_output, _ = score_completions(policy, [first, second, first])
    distinct_output, _ = score_completions(policy, [first, second])
    assert len(repeated_output.forward_output.hidden_states) == len(distinct_output.forward_output.hidden_states)

    actual_loss = repeated_output.logprobs.sum()
    expected_loss = distinct_output.logprobs.sum() + distinct_output.logprobs[0].sum()
    actual_gradients = torch.autograd.grad(actual_loss, policy.lora.parameters())
    expected_gradients = torch.autograd.grad(expected_loss, policy.lora.parameters())
    torch.testing.assert_close(actual_gradients, expected_gradients)


def test_each_distinct_frame_is_encoded_once(model):
    policy = make_perturbed_policy(make_tiny_config(model))
    startup_image_count = policy.prompt_encoder.encoded_image_count
    for _ in range(2):
        score_completions(policy, sample_completions(policy, make_mixed_prompts()))
    assert policy.prompt_encoder.encoded_image_count - startup_image_count == 5


@pytest.mark.parametrize("text", ["x " * 3000, "x" * 10**7], ids=["too many tokens", "too many characters"])
def test_a_prompt_longer_than_the_context_is_rejected(smolvlm, text):
    policy = make_tiny_policy(smolvlm)
    with pytest.raises(RunError, match="context of 2048 tokens"):
        policy.encode_prompts([Prompt("Go.", text=text)])
