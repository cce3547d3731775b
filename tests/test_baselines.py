"""RL4VLM, LOOP and GRPO: their objectives, presets and training."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    ROOT,
    assert_runs_are_identical,
    make_mixed_prompts,
    make_perturbed_policy,
    make_tiny_config,
    make_tiny_policy,
    read_jsonl,
    resume_run,
    sample_completions,
    start_two_ranks,
    wait_for_success,
    write_settings_file,
)

import baselines
import vldac
import vldac_lib as lib
from vldac_lib.errors import UsageError
from vldac_lib.runtime import Runtime


def make_baseline_config(model, method, **settings):
    return make_tiny_config(model, baselines.Config, method=method, warmup_updates=0, **settings)


def parse_flags(flags):
    return lib.parse_config(baselines.Config, flags.split())


def prepare_batch(config, policy, completions):
    return lib.make_learner(config, policy).prepare_batch(completions, with_reference=False)


def set_ratios(batch, ratios):
    """Return `batch` with old log-probabilities that give each sampled token its PPO ratio in `ratios`."""
    log_ratios = lib.pad_rows([list(map(math.log, row)) for row in ratios], batch.loss_mask.device)
    old_logprobs = batch.old_logprobs - log_ratios
    return batch.with_columns(old_logprobs=old_logprobs, sampler_logprobs=old_logprobs)


def make_episode(seed, rewards, penalty=0.0):
    transitions = [SimpleNamespace(reward=reward, penalty=penalty) for reward in rewards]
    return SimpleNamespace(env_name="env", seed=seed, transitions=transitions)


# RL4VLM


@pytest.mark.parametrize(
    ("thought_coef", "advantage", "expected_policy_loss"),
    [(0.5, -3, 3 * 4 * 0.5), (0.5, 3, -3 * 1.1), (0, 3, -3 * 0.5), (0, -3, 3 * 0.9), (1, -3, 3 * 16 * 0.5)],
)
def test_the_rl4vlm_loss_equals_a_worked_example(smolvlm, thought_coef, advantage, expected_policy_loss):
    """Two thought tokens with ratios 2 and 8, and one action token with 0.5. The value is 0 and its target 2."""
    config = make_baseline_config(
        smolvlm,
        "rl4vlm",
        thought_coef=thought_coef,
        kl_coef=0,
        reply="thoughts",
        min_reply_tokens=2,
        max_reply_tokens=2,
    )
    policy = make_perturbed_policy(config)
    completions = sample_completions(policy, make_mixed_prompts(("left", "right"))[:1])
    batch = set_ratios(prepare_batch(config, policy, completions), [(2, 8, 0.5)])
    ones = torch.ones(1, device=policy.device)
    batch = batch.with_columns(
        token_weights=baselines.compute_token_weights(config, policy, completions),
        advantages=advantage * ones,
        old_values=0 * ones,
        returns=2 * ones,
    )
    loss, _ = baselines.compute_rl4vlm_loss(config, policy, batch)
    assert loss.item() == pytest.approx(expected_policy_loss + 0.25 * 4, rel=1e-3)


@pytest.mark.parametrize(
    ("reply", "thought", "action"),
    [
        ("free", '{"thoughts": "the "action": key", "', 'action": "left"}'),
        ("free", "no key at all", ""),
        ("thoughts", '{"thoughts": "an action", "', 'action": "action"}'),
        ("action", "", 'say "action": now'),
    ],
)
def test_thoughts_end_at_the_last_action_key(smolvlm, reply, thought, action):
    policy = make_tiny_policy(smolvlm, reply=reply)
    token_ids = policy.chat_template.encode(thought) + policy.chat_template.encode(action)
    thought_length = policy.grammar.count_thought_tokens(token_ids)
    assert policy.grammar.decode(token_ids[:thought_length]) == thought


@pytest.mark.parametrize("stop_gradient", [False, True])
def test_the_rl4vlm_value_loss_trains_the_adapter_unless_its_gradient_is_stopped(smolvlm, stop_gradient):
    config = make_baseline_config(smolvlm, "rl4vlm", stop_gradient=stop_gradient, kl_coef=0)
    policy = make_perturbed_policy(config)
    torch.nn.init.normal_(policy.value_head.mlp[-1].weight)
    completions = sample_completions(policy, make_mixed_prompts()[:1])
    batch = prepare_batch(config, policy, completions)
    values = policy.value_head(batch.value_features).detach()
    batch = batch.with_columns(
        token_weights=baselines.compute_token_weights(config, policy, completions),
        advantages=torch.zeros_like(values),
        old_values=values,
        returns=torch.full_like(values, 9),
    )
    loss, _ = baselines.compute_rl4vlm_loss(config, policy, batch)
    loss.backward()
    adapter_has_gradient = any(parameter.grad.any() for parameter in policy.lora.parameters())
    assert adapter_has_gradient != stop_gradient


# LOOP and GRPO


@pytest.mark.parametrize(("method", "advantage"), [("loop", 4.5), ("grpo", 1)])
def test_group_advantages_equal_a_worked_example(method, advantage):
    episodes = (
        # Returns of 6, 0 and 3, penalties included.
        make_episode(1, [2, 4]),
        make_episode(1, [1], penalty=1),
        make_episode(1, [3]),
        # Equal returns.
        make_episode(2, [5]),
        make_episode(2, [5]),
        # The only episode of its group that finished.
        make_episode(3, [9]),
    )
    config = baselines.Config.without_presets(method=method)
    policy = SimpleNamespace(runtime=Runtime(), device="cpu")
    batch = lib.TokenBatch([None] * 7, {"loss_mask": torch.ones(7, 1, dtype=torch.bool)})
    batch = baselines.add_group_advantages(config, policy, lib.Rollout(finished_episodes=episodes), batch)
    assert batch.advantages.tolist() == pytest.approx([advantage, advantage, -advantage, 0, 0, 0, 0])


@pytest.mark.parametrize(
    ("method", "kl_coef", "expected"),
    [
        ("loop", 0, (-2 * (1.1 + 1 + 1 + 0.5) / 4 + 2 * (1 / 1.1 + 2) / 2) / 2),
        ("grpo", 0.05, (0.5**0.5 * (-(1.1 + 1 + 1 + 0.5) / 4 + (0.9 + 2) / 2) + 0.05 * (1 - math.log(2)) / 4) / 2),
    ],
    ids=["loop", "grpo"],
)
def test_the_group_loss_equals_a_worked_example(smolvlm, method, kl_coef, expected):
    """One episode returns 2 with replies of one and three tokens, and the other 0 with one reply of two."""
    ratios = [(2,), (1, 1, 0.5), (0.5, 2)]
    config = make_baseline_config(smolvlm, method, reply="free", kl_coef=kl_coef)
    completions = []
    for length in map(len, ratios):  # the seed gives these policies the same weights
        policy = make_perturbed_policy(replace(config, min_reply_tokens=length, max_reply_tokens=length))
        completions += sample_completions(policy, make_mixed_prompts()[:1])

    batch = prepare_batch(config, policy, completions)
    ref_logprobs = batch.old_logprobs.clone()
    ref_logprobs[0, 0] += math.log(2)
    batch = set_ratios(batch, ratios).with_columns(ref_logprobs=ref_logprobs)
    rollout = lib.Rollout(finished_episodes=(make_episode(0, [0, 2]), make_episode(0, [0])))
    batch = baselines.add_group_advantages(config, policy, rollout, batch)
    losses, _ = baselines.compute_group_loss(config, policy, batch)
    assert losses.mean().item() == pytest.approx(expected, abs=2e-4)


@pytest.mark.slow
def test_groups_span_ranks(smolvlm, tmp_path):
    run_directory = tmp_path / "run"
    config = make_baseline_config(smolvlm, "loop", env="toy_envs:LongColors-v0", out=str(run_directory), total_steps=56)
    wait_for_success(*start_two_ranks(1, ROOT / "baselines.py", "--config", write_settings_file(config, tmp_path)))
    seeds = [episode["seed"] for episode in read_jsonl(run_directory / "episodes.jsonl")]
    assert [seeds.count(seed) for seed in set(seeds)] == [4, 4]
    assert [line["step"] for line in read_jsonl(run_directory / "metrics.jsonl")] == [28, 56]


# Settings


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--method rl4vlm --config paper", ("rl4vlm", 0, 0, False)),
        ("--config paper,rl4vlm-kl", ("rl4vlm", 0.05, 0, False)),
        ("--config paper,rl4vlm-warmup", ("rl4vlm", 0, 2, False)),
        ("--config paper,RL4VLM-stop-gradient", ("rl4vlm", 0, 0, True)),
        ("--method rl4vlm --config cpu,rl4vlm-all", ("rl4vlm", 0.02, 1, True)),
        ("--method loop --config smoke", ("loop", 0, 0, False)),
        ("--method loop --config paper --kl-coef 0.3", ("loop", 0.3, 0, False)),
        ("--method grpo --config paper", ("grpo", 0.05, 0, False)),
    ],
)
def test_presets_select_the_kl_penalty_the_warmup_and_the_stop_gradient(flags, expected):
    config = parse_flags(flags)
    assert (config.method, config.kl_coef, config.warmup_updates, config.stop_gradient) == expected


@pytest.mark.parametrize(
    "flags", ["--group-size 1", "--group-size 5", "--warmup-updates 1", "--env sokoban,sokoban,sokoban"]
)
def test_settings_that_are_incompatible_with_groups_are_refused(flags):
    with pytest.raises(UsageError, match=r"--group-size|--warmup-updates"):
        parse_flags(f"--method grpo {flags}")


# Training


@pytest.mark.parametrize("method", ["rl4vlm", "loop", "grpo"])
def test_each_method_learns_an_image_task_and_resumes_exactly(smolvlm, method, tmp_path):
    sizes = {"num_envs": 16, "rollout_steps": 2, "minibatch_size": 16, "total_steps": 896}
    config = make_baseline_config(smolvlm, method, lr=3e-3, **sizes)
    whole_directory = baselines.train(replace(config, out=str(tmp_path / "whole")))
    assert vldac.evaluate(whole_directory, episodes=100)["success_rate"] > 0.85

    resumed_directory = baselines.train(replace(config, out=str(tmp_path / "resumed"), total_steps=832))
    resume_run(resumed_directory, "--total-steps", 896, script=baselines)
    assert_runs_are_identical(whole_directory, resumed_directory)
    with pytest.raises(UsageError, match="is a run of baselines, and this script is vldac, which lacks the setting"):
        resume_run(resumed_directory, script=vldac)


def test_a_run_of_vldac_cannot_be_resumed_as_a_baseline(smolvlm, tmp_path):
    vldac.train(make_tiny_config(smolvlm, out=str(tmp_path), total_steps=16))
    with pytest.raises(UsageError, match="is a run of vldac, and this script is baselines"):
        resume_run(tmp_path, script=baselines)
