"""The update gate, which rolls back a policy update that ranks the actions worse on held-out states."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vldac_lib.checkpoint import Stateful, copy_to_cpu
from vldac_lib.dwell.world_model import WorldModel

MAX_STANDARD_ERRORS = 2  # the largest accepted decrease of the ranking agreement


def compute_ranking_agreement(logprobs: Tensor, action_values: Tensor) -> Tensor:
    """Return the fraction of action pairs that `logprobs` order as `action_values` do, [states].

    Both are [states, action_count]. A tie in `logprobs` counts half, and pairs of equal value are ignored.
    """
    policy_order = (logprobs[:, :, None] - logprobs[:, None]).sign()
    value_order = (action_values[:, :, None] - action_values[:, None]).sign()
    pair_counts = value_order.abs().sum((1, 2)).clamp(min=1)
    return 0.5 + 0.5 * (policy_order * value_order).sum((1, 2)) / pair_counts


@torch.no_grad()
def compute_action_values(model: WorldModel, states: Tensor, tasks: Sequence[str], gamma: float) -> Tensor:
    """Return the model's one-step lookahead value of every action, [states, action_count]."""
    columns = []
    for action in range(len(model.action_names)):
        actions = torch.full((len(states),), action, device=model.device)
        next_states = model.compute_prior(states, actions, tasks)
        rewards, continue_probs = model.predict_outcomes(next_states)
        columns.append(rewards + gamma * continue_probs * model.compute_values(next_states))
    return torch.stack(columns, dim=1)


class UpdateGate:
    """Create it before an update, and call `accept_or_rollback` after it. The action values are those from before.

    Args:
        optimizer: That of the actor and the critic.
        states: Held-out posteriors, [states, slots, hidden_size].
    """

    def __init__(
        self, model: WorldModel, optimizer: Stateful, states: Tensor, tasks: Sequence[str], gamma: float
    ) -> None:
        self._model = model
        self._states = states
        self._tasks = tasks
        self._components: list[Stateful] = [model.lora, model.actor_head, model.value_head, optimizer]
        self._snapshots = [copy_to_cpu(component.state_dict()) for component in self._components]
        self.action_values = compute_action_values(model, states, tasks, gamma)
        self._old_agreement = self._compute_agreement()

    def accept_or_rollback(self) -> dict[str, float]:
        """Restore the actor, the critic and the optimizer if the agreement fell significantly. Return the metrics."""
        agreement = self._compute_agreement()
        changes = agreement - self._old_agreement
        standard_error = changes.std(correction=0) / len(changes) ** 0.5
        is_accepted = bool(changes.mean() >= -MAX_STANDARD_ERRORS * standard_error)
        if not is_accepted:
            for component, snapshot in zip(self._components, self._snapshots, strict=True):
                component.load_state_dict(snapshot)
            agreement = self._old_agreement
        return {"accepted": float(is_accepted), "action_ranking": float(agreement.mean())}

    @torch.no_grad()
    def _compute_agreement(self) -> Tensor:
        logprobs = self._model.compute_action_logprobs(self._states, self._tasks)
        return compute_ranking_agreement(logprobs, self.action_values)
