"""The learner's checks, and parameters that a fork adds to it."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import (
    assert_runs_are_identical,
    make_mixed_prompts,
    make_perturbed_policy,
    make_tiny_config,
    read_jsonl,
    sample_completions,
)

import vldac
import vldac_lib as lib
from vldac_lib import checkpoint
from vldac_lib.errors import RunError, UsageError

HEAD_LR = 0.03


@pytest.fixture
def learner(smolvlm):
    config = make_tiny_config(smolvlm, lora_layers=(2,), epochs=1, lr_decay_updates=4, lr_final_ratio=0.2)
    return lib.make_learner(config, make_perturbed_policy(config))


@pytest.fixture
def batch(learner):
    completions = sample_completions(learner.policy, make_mixed_prompts())
    return learner.prepare_batch(completions, with_reference=False)


def compute_likelihood_loss(policy, batch):
    return -lib.masked_sum(policy.compute_logprobs(batch).logprobs, batch.loss_mask), {}


def make_auxiliary_head(policy):
    hidden_size = len(policy.value_head.mean)
    return torch.nn.Linear(hidden_size, 1).to(policy.device)


# Checks


def test_a_stale_sampler_stops_the_run(learner, batch):
    assert batch.metrics["logprob_gap"] < 1e-4
    for parameter in learner.policy.lora.parameters():
        torch.nn.init.zeros_(parameter)
    with pytest.raises(RunError, match="log-probabilities differ"):
        learner.prepare_batch(batch.completions, with_reference=False)


def test_a_non_finite_loss_stops_the_run_with_a_finite_checkpoint(smolvlm, tmp_path):
    with pytest.raises(RunError, match=r"loss is not finite \(value_loss\)"):
        vldac.train(make_tiny_config(smolvlm, env="toy_envs:HugeReward-v0", out=str(tmp_path)))
    value_head_state = checkpoint.load_checkpoint(tmp_path)["policy"]["value"]
    assert all(weight.isfinite().all() for weight in value_head_state.values())


@pytest.mark.parametrize(
    ("reshape", "shape"),
    [(torch.mean, "[]"), (lambda losses: losses[:, None], "[4, 1]"), (lambda losses: losses[:1], "[1]")],
    ids=["scalar", "per-token", "too-short"],
)
def test_a_loss_without_one_entry_per_step_is_refused(learner, batch, reshape, shape):
    def compute_misshapen_loss(micro_batch):
        losses, metrics = compute_likelihood_loss(learner.policy, micro_batch)
        return reshape(losses), metrics

    with pytest.raises(UsageError, match=re.escape(f"has shape {shape}; it must have one entry per step, [4]")):
        learner.update(batch, compute_misshapen_loss, 0)
    assert not learner.optimizer.state


@pytest.mark.parametrize("route", ["add_parameters", "add_param_group", "requires_grad"])
def test_training_the_projector_is_refused_by_name(learner, batch, route):
    projector = learner.policy.model.model.connector
    with pytest.raises(UsageError, match=r"connector\.\S+\.weight is in the optimizer or requires a gradient"):
        if route == "add_parameters":
            learner.add_parameters(projector.parameters(), HEAD_LR)
        elif route == "add_param_group":
            learner.optimizer.add_param_group({"params": list(projector.parameters())})
        else:
            projector.requires_grad_()
        learner.update(batch, partial(compute_likelihood_loss, learner.policy), 0)
    assert not learner.optimizer.state


def test_a_parameter_group_without_a_scheduled_rate_is_refused(learner, batch):
    head = make_auxiliary_head(learner.policy)
    learner.optimizer.add_param_group({"params": list(head.parameters())})
    with pytest.raises(UsageError, match=r"use Learner\.add_parameters"):
        learner.update(batch, partial(compute_likelihood_loss, learner.policy), 0)


# Auxiliary parameters


@pytest.mark.parametrize(("update_index", "multiplier"), [(0, 1), (2, 0.6), (9, 0.2)])
def test_added_parameters_train_at_their_own_scheduled_rate(learner, batch, update_index, multiplier):
    head = make_auxiliary_head(learner.policy)
    learner.add_parameters(head.parameters(), HEAD_LR)
    initial_bias = head.bias.item()
    metrics = learner.update(batch, lambda micro_batch: (head(micro_batch.value_features)[:, 0], {}), update_index)
    # Adam's first step has the size of the learning rate.
    assert initial_bias - head.bias.item() == pytest.approx(HEAD_LR * multiplier, rel=1e-3)
    assert metrics["lr"] == pytest.approx(1e-2 * multiplier)


def compute_loss_with_reward_head(config, policy, head, batch):
    losses, metrics = vldac.compute_loss(config, policy, batch)
    metrics["reward_loss"] = (head(batch.value_features)[:, 0] - batch.rewards) ** 2
    return losses + metrics["reward_loss"], metrics


def train_with_reward_head(config):
    """VL-DAC without a warm-up, and with an auxiliary head that predicts each step's reward."""
    with lib.start_run(config, __file__, vldac.make_prompt_builder) as run, lib.make_env_pool(run.config) as env_pool:
        config = run.config
        policy = lib.make_policy(config, run.prompt_builder, run.runtime)
        head = make_auxiliary_head(policy)
        learner = lib.make_learner(config, policy)
        learner.add_parameters(head.parameters(), HEAD_LR)
        sampler = lib.make_sampler(config, policy, run.prompt_builder)
        collector = lib.make_collector(config, env_pool, lib.SamplerAgent(sampler), run.prompt_builder)
        loss_fn = partial(compute_loss_with_reward_head, config, policy, head)

        for update_index in run.iterate_updates(policy, learner, collector, reward_head=head):
            with sampler:
                rollout = collector.collect_steps(config.rollout_steps)
            batch = learner.prepare_batch(rollout.completions, with_reference=True)
            batch = vldac.add_advantages(config, policy, rollout, batch)
            rewards = batch.returns.new_tensor([transition.reward for transition in rollout.transitions])
            run.log_update(rollout, learner.update(batch.with_columns(rewards=rewards), loss_fn, update_index))
    return checkpoint.load_checkpoint(run.directory)["reward_head"]


def test_a_run_with_an_auxiliary_head_resumes_exactly(smolvlm, tmp_path):
    config = make_tiny_config(smolvlm, lr_decay_updates=4)
    whole_directory = tmp_path / "whole"
    resumed_directory = tmp_path / "resumed"
    expected_head = train_with_reward_head(replace(config, out=str(whole_directory)))
    halfway_head = train_with_reward_head(replace(config, out=str(resumed_directory), total_steps=32))
    actual_head = train_with_reward_head(vldac.Config(resume=resumed_directory, total_steps=64))

    assert not torch.equal(halfway_head["weight"], expected_head["weight"])
    torch.testing.assert_close(actual_head, expected_head, rtol=0, atol=0)
    assert_runs_are_identical(whole_directory, resumed_directory)
    assert all(line["reward_loss"] > 0 for line in read_jsonl(resumed_directory / "metrics.jsonl"))
