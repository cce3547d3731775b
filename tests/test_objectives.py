"""The shared formulas against worked examples and closed forms."""

import math

import pytest
import torch

from vldac_lib.objectives import (
    compute_clipped_value_loss,
    compute_gae,
    compute_ppo_loss,
    estimate_kl,
    masked_mean,
    normalize_advantages,
)


def test_gae_bootstraps_on_truncation_and_at_the_end_of_a_rollout_but_not_on_termination():
    # Three segments of two steps: one terminates, one is truncated, and one reaches the end of the rollout.
    advantages = compute_gae(
        rewards=torch.tensor([0.0, 1, 0, 0, 1, 0]),
        values=torch.tensor([0.2, 0.4, 1, 2, 0, 4]),
        next_values=torch.tensor([0.4, 99, 2, 8, 4, 2]),
        terminated=torch.tensor([False, True, False, False, False, False]),
        segment_ends=torch.tensor([False, True] * 3),
        gamma=0.5,
        gae_lambda=0.5,
    )
    # The TD errors are (0, 0.6), (0, 2) and (3, -3).
    assert advantages.tolist() == pytest.approx([0.15, 0.6, 0.5, 2, 2.25, -3])


@pytest.mark.parametrize("seed", range(5))
def test_gae_at_lambda_one_is_the_discounted_return_minus_the_value(seed):
    step_count = 9
    gamma = 0.9
    generator = torch.Generator().manual_seed(seed)
    rewards, values = torch.randn(2, step_count, generator=generator)
    terminated = torch.arange(step_count) == step_count - 1
    returns = torch.zeros(step_count)
    for step in range(step_count):
        discounts = gamma ** torch.arange(step_count - step)
        returns[step] = discounts @ rewards[step:]

    next_values = values.roll(-1)
    advantages = compute_gae(rewards, values, next_values, terminated, terminated, gamma, gae_lambda=1)
    torch.testing.assert_close(advantages, returns - values)


def test_gae_ignores_a_nan_value_after_termination():
    advantages = compute_gae(
        rewards=torch.tensor([1.0]),
        values=torch.tensor([0.25]),
        next_values=torch.tensor([math.nan]),
        terminated=torch.tensor([True]),
        segment_ends=torch.tensor([True]),
        gamma=0.9,
        gae_lambda=0.9,
    )
    assert advantages.tolist() == [0.75]


def test_masked_mean_ignores_non_finite_padding():
    values = torch.tensor([[1, 3, math.nan], [math.inf, 5, 5]])
    mask = torch.tensor([[True, True, False], [False, False, False]])
    assert masked_mean(values, mask).tolist() == [2, 0]


def test_the_ppo_loss_clips_only_ratios_that_improve_the_objective():
    ratios = torch.tensor([1.5, 1.5, 0.5, 0.5])
    advantages = torch.tensor([2.0, -2, 2, -2])
    logprobs = ratios.log().requires_grad_()
    losses = compute_ppo_loss(logprobs, torch.zeros(4), advantages, clip=0.2)
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([-2.4, 3, -1, 1.6])
    assert logprobs.grad.tolist() == pytest.approx([0, 3, -1, 0])


def test_the_kl_estimate_is_unbiased():
    probs = torch.tensor([0.5, 0.5])
    ref_probs = torch.tensor([0.9, 0.1])
    estimates = estimate_kl(probs.log(), ref_probs.log())
    expected = 0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1)
    assert float(probs @ estimates) == pytest.approx(expected)


def test_the_value_loss_is_the_larger_of_the_clipped_and_unclipped_errors():
    values = torch.tensor([1.0, -1, 0.05])
    losses = compute_clipped_value_loss(values, old_values=torch.zeros(3), returns=torch.ones(3), clip=0.1)
    assert losses.tolist() == pytest.approx([0.81, 4, 0.9025])


def test_normalized_advantages_have_zero_mean_and_unit_variance():
    assert normalize_advantages(torch.tensor([1.0, 3]), eps=1e-8).tolist() == [-1, 1]


@pytest.mark.parametrize(("step_count", "advantage"), [(5, 0.0), (777, 0.1), (1, 1.0)])
def test_constant_advantages_normalize_to_zero(step_count, advantage):
    advantages = torch.full((step_count,), advantage)
    assert normalize_advantages(advantages, eps=1e-8).abs().max() < 1e-6
