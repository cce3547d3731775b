"""Dwell's losses and advantages against values computed by hand."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from dwell_helpers import make_episode, make_perturbed_model
from scipy.integrate import quad

from vldac_lib.commands import dwell
from vldac_lib.dwell import SequenceSampler, TransitionBatch, compute_sigreg_loss
from vldac_lib.dwell.world_model import ImaginedStep


def test_the_world_model_losses_match_their_definitions():
    """Three cursors with one slot of size two. The third starts an episode, so its prior does not count."""
    posteriors = torch.tensor([[[1.0, 0]], [[0, 1]], [[-1, -1]]], requires_grad=True)
    priors = torch.tensor([[[0.0, 0]], [[0, 3]], [[9, 9]]], requires_grad=True)
    batch = TransitionBatch(
        states=torch.zeros(3, 1, 2),
        next_states=posteriors,
        actions=torch.tensor([0, 1, -1]),
        rewards=torch.tensor([9.0, 1.5, 0]),
        terminated=torch.tensor([True, False, False]),
        valid_mask=torch.tensor([True, True, False]),
        next_observations=[],
        tasks=["Go."] * 3,
    )
    sampler = SimpleNamespace(sample_transitions=lambda: batch, prior_states=priors)
    model = SimpleNamespace(
        device="cpu",
        hidden_size=2,
        reward_range=torch.tensor([-1.0, 9]),
        compute_prior=lambda *_: priors,
        compute_grounding_pair=lambda states, _: (states, torch.tensor([[[2.0, 0]]])),
        compute_outcome_logits=lambda _: torch.full((3, 2), math.log(3)),  # a probability of 3/4
    )
    config = dwell.Config.without_presets(
        window=1, dynamics_coef=2, grounding_coef=3, outcome_coef=5, sigreg_coef=0, variance_coef=7
    )

    loss, metrics = dwell.compute_world_model_loss(config, model, sampler, lookahead=1)
    positive_loss = -math.log(0.75)
    negative_loss = -math.log(0.25)
    first_outcome_loss = positive_loss + positive_loss
    second_outcome_loss = 0.25 * positive_loss + 0.75 * negative_loss + negative_loss
    expected = {
        "dynamics_loss": (0.5 + 2) / 2,
        "grounding_loss": (0 + 1 + 1 + 0.5**0.5) / 3,
        "outcome_loss": (first_outcome_loss + second_outcome_loss) / 2,
        "variance_loss": 1 - (2 / 3) ** 0.5,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert loss.item() == pytest.approx(np.dot([2, 3, 5, 7], list(expected.values())), abs=1e-4)

    dynamics_config = replace(config, grounding_coef=0, variance_coef=0)
    loss, _ = dwell.compute_world_model_loss(dynamics_config, model, sampler, lookahead=1)
    posterior_gradient, prior_gradient = torch.autograd.grad(loss, [posteriors, priors])
    assert not posterior_gradient.any()  # the target is detached
    assert prior_gradient.any()


def test_sigreg_matches_the_epps_pulley_integral():
    # The characteristic function of the samples -1 and 1 is the cosine.
    expected, _ = quad(lambda t: math.exp(-(t**2)) * (math.cos(t) - math.exp(-(t**2) / 2)) ** 2, -5, 5)
    actual = compute_sigreg_loss(torch.tensor([[1.0, 7], [-1, 7]]), torch.tensor([[3.0], [0]]))
    assert actual == pytest.approx(expected, rel=0.01)

    collapsed_loss = math.pi**0.5 * (1 - 2 / 1.5**0.5 + 0.5**0.5)
    assert compute_sigreg_loss(torch.zeros(5, 2), torch.ones(2, 3)) == pytest.approx(collapsed_loss, rel=0.01)

    torch.manual_seed(0)
    assert compute_sigreg_loss(torch.randn(5000, 4), torch.randn(4, 16)) < 0.001


def test_the_mean_depth_of_a_prior_is_the_lookahead(config):
    """Posteriors are 0 and the prior adds 1, so a prior's value is its depth."""
    config = replace(config, window=1)
    model = make_perturbed_model(config)
    model.compute_posterior = lambda states, *_: torch.zeros_like(states)
    model.compute_prior = lambda states, *_: states + 1
    sampler = SequenceSampler(model, [make_episode(model, [0] * 40)], 300)
    torch.manual_seed(0)
    depths = []
    for _ in range(20):
        dwell.compute_world_model_loss(config, model, sampler, lookahead=3)
        depths.append(sampler.prior_states[:, 0, 0])
    assert (depths[1] == 1).all()
    assert depths[-1].min() == 1
    assert depths[-1].mean().item() == pytest.approx(3, abs=0.4)


def test_imagined_steps_are_discounted_and_kept_by_their_continue_probability():
    """A state counts its steps, and its value is 10 times that. Each reward is 1, and half of the episodes continue."""
    ones = torch.ones(1000)
    model = SimpleNamespace(
        device="cpu",
        compute_values=lambda states: 10 * states[:, 0, 0],
        imagine_step=lambda states, _: ImaginedStep(states + 1, torch.zeros(1000).long(), -ones, ones, ones / 2),
    )
    config = dwell.Config.without_presets(horizon=2, gamma=0.8, gae_lambda=0.5)
    torch.manual_seed(0)
    batch = dwell.imagine_batch(config, model, torch.zeros(1000, 1, 1), ["Go."] * 1000)

    second_advantage = 1 + 0.8 * 0.5 * 20 - 10
    first_advantage = 1 + 0.8 * 0.5 * 10 - 0 + 0.8 * 0.5 * 0.5 * second_advantage
    is_second_step = batch.states[:, 0, 0] == 1
    assert (~is_second_step).sum() == 1000
    assert 450 < is_second_step.sum() < 550
    assert len(batch.tasks) == len(batch)
    torch.testing.assert_close(batch.advantages, torch.where(is_second_step, second_advantage, first_advantage))


@pytest.mark.parametrize(("terminated", "expected_returns"), [(True, [0.5, 1]), (False, [2.5, 5])])
def test_real_returns_bootstrap_on_truncation_only(config, terminated, expected_returns):
    config = replace(config, horizon=6, gamma=0.5, gae_lambda=1)
    model = make_perturbed_model(config)
    model.compute_values = lambda states: torch.full((len(states),), 8.0, device=model.device)
    episode = make_episode(model, [0, 1, 2])
    episode[-1] = episode[-1]._replace(terminated=terminated)
    batch = dwell.sample_real_batch(config, model, SequenceSampler(model, [episode], 1))
    assert batch.returns.tolist() == expected_returns * 2


def test_the_agent_loss_matches_its_definition():
    model = SimpleNamespace(
        reward_scale=2.0,
        compute_values=lambda _: torch.tensor([1.0, 1]),
        compute_action_logprobs=lambda *_: torch.tensor([[0.75, 0.25], [0.75, 0.25]]).log(),
    )
    batch = dwell.AgentBatch(
        states=torch.zeros(2, 1, 1),
        old_values=torch.tensor([0.0, 2]),
        advantages=torch.tensor([5.0, -3]),
        tasks=["Go."] * 2,
        actions=torch.tensor([0, 1]),
        old_logprobs=torch.tensor([0.5, 0.2]).log(),
    )
    config = dwell.Config.without_presets(clip=0.2, value_coef=0.5, entropy_coef=0.1)
    loss, metrics = dwell.compute_agent_loss(config, model, batch, [0, 1])

    policy_loss = (-1.2 + 1.25) / 2  # the advantages become 1 and -1, and only the first ratio is clipped
    value_loss = (2**2 + 1**2) / 2
    entropy = -(0.75 * math.log(0.75) + 0.25 * math.log(0.25))
    assert metrics["policy_loss"] == pytest.approx(policy_loss, abs=1e-6)
    assert metrics["value_loss"] == pytest.approx(value_loss, abs=1e-6)
    assert loss.item() == pytest.approx(policy_loss + 0.5 * value_loss - 0.1 * entropy)
