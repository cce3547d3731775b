"""The held-out diagnostics and the update gate."""

import pytest
import torch
from dwell_helpers import make_episode, make_perturbed_model, make_random_states

from vldac_lib import checkpoint
from vldac_lib.commands import dwell
from vldac_lib.dwell import SequenceSampler, UpdateGate
from vldac_lib.dwell.diagnostics import compute_balanced_accuracy, compute_effective_rank, evaluate_open_loop
from vldac_lib.dwell.gate import compute_action_values, compute_ranking_agreement


def test_ranking_agreement_counts_ordered_pairs_and_half_of_the_ties():
    logprobs = torch.tensor([[3.0, 2, 1], [0, 0, 0], [1, 2, 3]])
    action_values = torch.tensor([[5.0, 1, 2], [1, 2, 3], [1, 1, 0]])
    assert compute_ranking_agreement(logprobs, action_values).tolist() == pytest.approx([2 / 3, 0.5, 0])


def test_balanced_accuracy_is_the_mean_recall():
    assert compute_balanced_accuracy(torch.tensor([1, 0, 0, 0, 1]), torch.tensor([1, 0, 0, 0, 0])) == (1 + 0.75) / 2


def test_effective_rank_ignores_constant_dimensions():
    samples = torch.tensor([[1.0, 0, 5], [-1, 0, 5], [0, 1, 5], [0, -1, 5]])
    assert compute_effective_rank(samples) == pytest.approx(2)


def test_open_loop_errors_are_reported_by_depth(config):
    """A posterior counts its steps, and the prior advances half as fast."""
    model = make_perturbed_model(config)
    model.compute_posterior = lambda states, actions, _: torch.where(actions[:, None, None] < 0, 0, states + 1)
    model.compute_prior = lambda states, *_: states + 0.5
    sampler = SequenceSampler(model, [make_episode(model, [0, 1, 2, 3])], 2)
    metrics = evaluate_open_loop(model, sampler, horizon=3)
    assert [metrics[f"open_loop_error/{depth}"] for depth in (1, 2, 3)] == [0.25, 1, 2.25]
    assert [metrics[f"no_change_error/{depth}"] for depth in (1, 2, 3)] == [1, 4, 9]


@pytest.mark.parametrize("improves_ranking", [True, False])
def test_the_gate_keeps_a_better_ranking_and_rolls_back_a_worse_one(config, improves_ranking):
    model = make_perturbed_model(config)
    optimizer = dwell.make_agent_optimizer(config, model)
    states = make_random_states(model, 64)
    tasks = ["Go."] * 64

    def train_on_actions(actions):
        for _ in range(30):
            logprobs = model.compute_action_logprobs(states, tasks).gather(1, actions[:, None])
            optimizer.step(1e-3 * model.compute_values(states).mean() - logprobs.mean())

    def copy_all_state():
        model_state = model.state_dict()
        del model_state["actions"]
        return checkpoint.copy_to_cpu({"model": model_state, "optimizer": optimizer.state_dict()["state"]})

    if improves_ranking:
        optimizer.step(model.compute_values(states).mean() + model.compute_action_logprobs(states, tasks).mean())
    else:
        train_on_actions(compute_action_values(model, states, tasks, config.gamma).argmax(1))
    gate = UpdateGate(model, optimizer, states, tasks, config.gamma)
    old_state = copy_all_state()
    train_on_actions(gate.action_values.argmax(1) if improves_ranking else gate.action_values.argmin(1))
    new_state = copy_all_state()

    assert not torch.equal(old_state["model"]["value"]["1.weight"], new_state["model"]["value"]["1.weight"])
    assert gate.accept_or_rollback()["accepted"] == improves_ranking
    torch.testing.assert_close(copy_all_state(), new_state if improves_ranking else old_state, rtol=0, atol=0)
