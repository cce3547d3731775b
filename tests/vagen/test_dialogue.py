"""Tagged reply formats and multi-turn prompts: parsing, exact tokens, and caches that change no result."""

from dataclasses import replace

import pytest
import torch
from dialogue_helpers import sample_dialogues
from helpers import (
    ACTIONS,
    get_gradients,
    load_stock_model,
    make_image,
    make_mixed_prompts,
    make_perturbed_policy,
    make_tiny_config,
    sample_completions,
    score_completions,
)
from random_models import FAMILIES

import vldac_lib as lib
from vldac_lib.episode_files import summarize_episode
from vldac_lib.model import families
from vldac_lib.model.fallback_backend import FallbackBackend
from vldac_lib.model.lora import DEFAULT_ADAPTER
from vldac_lib.prompts import DialogueTurn, Prompt
from vldac_lib.samplers import TransformersSampler
from vldac_lib.vagen.config import DialogueConfig
from vldac_lib.vagen.demonstrations import encode_tagged_reply
from vldac_lib.vagen.dialogue import make_prompt_builder
from vldac_lib.vagen.tagged_format import SECTIONS_BY_FORMAT, TaggedFormat

TAGGED_SETTINGS = {"format": "world-modelling", "reply": "thoughts"}
WORLD_MODELLING = TaggedFormat(sections=SECTIONS_BY_FORMAT["world-modelling"])
VALID_REPLY = (
    "<perception>a</perception> <reasoning>1 < 2</reasoning>\n<prediction></prediction><answer>Up, left</answer>\n"
)
INVALID_REPLIES = {
    "second answer": VALID_REPLY + "<answer>up</answer>",
    "text after": VALID_REPLY + "Done.",
    "text before": "Well " + VALID_REPLY,
    "unclosed section": VALID_REPLY.replace("</prediction>", ""),
    "inadmissible action": VALID_REPLY.replace("left", "left left"),
    "nested answer": VALID_REPLY.replace(">a<", "><answer>up</answer><"),
    "no sections": "<answer>up</answer>",
    "wrong order": VALID_REPLY.replace("perception", "X")
    .replace("prediction", "perception")
    .replace("X", "prediction"),
}


def make_config_and_policy(model, **settings):
    config = make_tiny_config(model, DialogueConfig, **settings)
    return config, make_perturbed_policy(config)


def flatten(dialogues):
    return [completion for dialogue in dialogues for completion in dialogue]


# Tagged formats


def test_tagged_reply_parses_into_sections_and_action():
    assert WORLD_MODELLING.parse_action(VALID_REPLY, ["up", "up left"]) == "up left"
    expected_sections = {"perception": "a", "reasoning": "1 < 2", "prediction": "", "answer": "Up, left"}
    assert WORLD_MODELLING.parse_sections(VALID_REPLY) == expected_sections


def test_free_text_answer_keeps_its_markup_and_commas():
    no_think = TaggedFormat(sections=SECTIONS_BY_FORMAT["no-think"])
    assert no_think.parse_action("<answer><svg>a, b</svg></answer>", None) == "<svg>a, b</svg>"


@pytest.mark.parametrize("reply", INVALID_REPLIES.values(), ids=INVALID_REPLIES)
def test_malformed_tagged_reply_has_no_action(reply):
    assert WORLD_MODELLING.parse_action(reply, ["up", "up left"]) is None


@pytest.mark.parametrize("format_name", SECTIONS_BY_FORMAT)
def test_constrained_replies_are_valid_in_every_format(model, format_name):
    _, policy = make_config_and_policy(model, format=format_name, reply="thoughts", max_reply_tokens=90)
    reply_format = policy.reply_format
    for actions in (ACTIONS, None):
        for completion in sample_completions(policy, make_mixed_prompts(actions) * 2):
            assert reply_format.parse_action(completion.text, actions)

    section_texts = {section: f"the {section}" for section in reply_format.sections}
    token_ids = encode_tagged_reply(policy.grammar, section_texts, "go")
    assert policy.grammar.decode(token_ids).strip() == reply_format.format_sections({**section_texts, "answer": "go"})


# Encoding and scoring


def make_chat_message(role, *parts):
    """A part is a text, or None for an image."""
    content = [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]
    return {"role": role, "content": content}


@pytest.mark.parametrize("family", FAMILIES)
def test_dialogue_encoding_matches_the_chat_template(family, make_random_model):
    _, policy = make_config_and_policy(make_random_model(family), context="dialogue")
    template = policy.chat_template
    images = [make_image(0), make_image(1)]
    reply = template.reply_prefix + "left"
    completion_ids = (*policy.grammar.encode(reply), template.stop_token_ids[0])
    first_prompt = Prompt("Walk.\nActions: left.", (images[0],))
    history = (DialogueTurn(first_prompt, completion_ids, 0),)
    second_prompt = Prompt("Walk.\nActions: go.", (images[1],), "A wall.", history=history)
    actual = template.tokenizer.decode(policy.encode_prompts([second_prompt])[0].input_ids)

    messages = [
        make_chat_message("user", first_prompt.instruction, None),
        make_chat_message("assistant", "left"),
        make_chat_message("user", "Actions: go.", None, "A wall."),
    ]
    after_instruction = template.apply_template(messages, add_generation_prompt=True).partition("left.")[2]
    after_reply = after_instruction.partition("left")[2]
    text = template.render_message(first_prompt.instruction, 1, "") + reply + after_reply + template.generation_suffix
    expected = template.tokenizer.decode(families.run_processor(template.processor, [text], [images])["input_ids"][0])

    if template.end_of_turn_ids:
        assert actual == expected
    else:  # the template has no token for the end of a turn, so the model's own stop token remains
        stop_text = template.tokenizer.decode(template.stop_token_ids[:1])
        assert actual == expected or actual.replace(stop_text, "").split() == expected.split()


@pytest.mark.parametrize("family", FAMILIES)
def test_cached_sampling_and_merged_scoring_match_a_stock_pass_per_turn(family, make_random_model, tmp_path):
    config, policy = make_config_and_policy(
        make_random_model(family), context="dialogue", lora_layers=(1, 2), **TAGGED_SETTINGS
    )
    dialogues = sample_dialogues(config, TransformersSampler(policy, cache_dialogues=True), turn_count=3)
    for first_turn, _, last_turn in dialogues:  # the tokenizer would not reproduce these tokens from their text
        ids_after_first_prompt = tuple(last_turn.prompt.input_ids[len(first_turn.prompt) :].tolist())
        assert ids_after_first_prompt[: len(first_turn.completion_ids)] == first_turn.completion_ids

    completions = flatten(dialogues)
    actual, mask = score_completions(policy, completions)
    actual.logprobs[mask].sum().backward()
    second_dialogue, second_mask = score_completions(policy, dialogues[1])
    torch.testing.assert_close(
        second_dialogue.logprobs[second_mask], actual.logprobs[3:6][mask[3:6]], atol=3e-4, rtol=0
    )

    stock_model, _ = load_stock_model(config, policy, tmp_path)
    policy.backend = FallbackBackend({DEFAULT_ADAPTER: stock_model.get_base_model()}, policy.chat_template)
    for completion in completions:
        (stock_prompt,) = policy.encode_prompts([completion.source_prompt])
        assert torch.equal(stock_prompt.input_ids, completion.prompt.input_ids)
    expected, _ = score_completions(policy, completions)
    expected.logprobs[mask].sum().backward()

    sampler_logprobs = lib.pad_rows([completion.logprobs for completion in completions], policy.device)
    torch.testing.assert_close(actual.logprobs[mask], expected.logprobs[mask], atol=3e-4, rtol=0)
    torch.testing.assert_close(sampler_logprobs[mask], expected.logprobs[mask], atol=3e-4, rtol=0)
    torch.testing.assert_close(get_gradients(policy.lora.peft_model), get_gradients(stock_model), atol=4e-3, rtol=2e-3)


def test_each_dialogue_token_is_computed_once_in_sampling_and_once_per_epoch(smolvlm):
    config, policy = make_config_and_policy(smolvlm, context="dialogue", micro_batch_tokens=64, **TAGGED_SETTINGS)
    token_counts = []
    final_norm = policy.model.get_decoder().norm
    final_norm.register_forward_hook(lambda module, inputs, output: token_counts.append(output.shape[1]))

    sampler = lib.make_sampler(replace(config, sampler="transformers"), policy, make_prompt_builder(config))
    dialogues = sample_dialogues(config, sampler, turn_count=8)
    total_length = sum(dialogue[-1].token_count for dialogue in dialogues)
    first_prompt_length = len(dialogues[0][0].prompt)
    assert total_length <= sum(token_counts) <= total_length + 3 * first_prompt_length

    def compute_loss(micro_batch):
        return policy.compute_logprobs(micro_batch).logprobs[:, 0], {}

    token_counts.clear()
    batch = lib.TokenBatch.from_completions(flatten(dialogues), policy.device)
    lib.make_learner(config, policy).update(batch, compute_loss, update_index=0)
    assert sum(token_counts) == config.epochs * total_length


# Context limits


def collect_episode(config, policy, **settings):
    """Return the completions and the episode of the first of two environments, after checks on both."""
    config = replace(config, env="toy_envs:LongColors-v0", num_envs=2, **settings)
    sampler = TransformersSampler(policy, cache_dialogues=True)
    with lib.make_env_pool(config, include_state=True) as env_pool:
        collector = lib.make_collector(config, env_pool, lib.SamplerAgent(sampler), make_prompt_builder(config))
        rollout = collector.collect_groups(group_size=1, min_steps=2)

    assert collector.step_count == 14
    assert [summarize_episode(episode)["steps"] for episode in rollout.finished_episodes] == [7, 7]
    batch = lib.make_learner(config, policy).prepare_batch(rollout.completions, with_reference=False)
    assert batch.metrics["logprob_gap"] < 1e-3
    for completion in rollout.completions:  # the environment's info["state"]
        assert "SECRET" not in policy.chat_template.tokenizer.decode(completion.prompt.input_ids)

    episode = rollout.finished_episodes[0]
    return rollout.completions[: len(episode.transitions)], episode


def test_full_dialogue_drops_whole_turns_and_keeps_the_instruction(smolvlm):
    config, policy = make_config_and_policy(smolvlm, context="dialogue", **TAGGED_SETTINGS)
    unlimited_completions, _ = collect_episode(config, policy)
    assert [len(completion.prompt.images) for completion in unlimited_completions] == [1, 2, 3, 4, 5, 6, 7]

    context_tokens = len(unlimited_completions[4].prompt)
    completions, _ = collect_episode(config, policy, context_tokens=context_tokens)
    assert [len(completion.prompt.images) for completion in completions[:5]] == [1, 2, 3, 4, 3]
    for completion in completions:
        assert completion.token_count < context_tokens
        assert policy.chat_template.tokenizer.decode(completion.prompt.input_ids).count("Name the colour") == 1
    kept_ids = [turn.completion_ids for turn in completions[4].source_prompt.history]
    assert kept_ids == [completion.completion_ids for completion in completions[2:4]]


def test_summary_is_a_trained_step_without_reward_that_starts_a_new_dialogue(smolvlm):
    config, policy = make_config_and_policy(smolvlm, context="summary", **TAGGED_SETTINGS)
    unlimited_completions, _ = collect_episode(config, policy)
    completions, episode = collect_episode(config, policy, context_tokens=len(unlimited_completions[3].prompt))
    is_summary = [transition.prompt.is_summary for transition in episode.transitions[:5]]
    assert is_summary == [False, False, False, True, False]

    summary = episode.transitions[3]
    assert summary.reward == summary.penalty == 0
    assert completions[3].sampled_indices
    assert len(completions[3].prompt.images) == 3

    next_prompt = completions[4].source_prompt
    assert summary.reply.strip() in next_prompt.text
    assert not next_prompt.history
    assert len(next_prompt.images) == 1
