"""Batches of consecutive replay steps, with the posterior state carried from one batch to the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vldac_lib.dwell.actions import NO_ACTION
from vldac_lib.dwell.features import EncodedObservation
from vldac_lib.dwell.replay import ReplayEpisode
from vldac_lib.dwell.world_model import WorldModel

Cursor = tuple[int, int]  # an episode's index, and the index of a step in it


@dataclass(frozen=True)
class TransitionBatch:
    """One step of each cursor."""

    states: Tensor  # posteriors, [cursors, slots, hidden_size], like the next
    next_states: Tensor
    actions: Tensor  # [cursors], like the next three
    rewards: Tensor
    terminated: Tensor
    valid_mask: Tensor  # False where an episode starts, in which case only the `next_` fields have a meaning
    next_observations: list[EncodedObservation]
    tasks: list[str]  # before the step

    def __len__(self) -> int:
        return len(self.tasks)


class SequenceSampler:
    """Advances `batch_size` cursors through `episodes`. At an episode's end, a cursor starts a random other one.

    So every step is equally likely, batches are always full, and the cost of a step is independent of episode length.

    Args:
        episodes: A list of the replay buffer, which may grow.

    Attributes:
        posterior_states: The state at each cursor, [batch_size, slots, hidden_size].
        prior_states: The open-loop predictions of those states, which the world model's loss maintains.
    """

    def __init__(self, model: WorldModel, episodes: Sequence[ReplayEpisode], batch_size: int) -> None:
        self.model = model
        self.episodes = episodes
        self.posterior_states = torch.zeros(batch_size, model.slot_count, model.hidden_size, device=model.device)
        self.prior_states = self.posterior_states
        self._cursors: Sequence[Cursor | None] = [None] * batch_size

    def sample_transitions(self) -> TransitionBatch:
        """Advance every cursor by one step, and compute its new posterior."""
        steps = []
        tasks = []
        for episode_index, step_index in self._advance_cursors():
            episode = self.episodes[episode_index]
            steps.append(episode[step_index])
            tasks.append(episode[max(step_index - 1, 0)].observation.task)

        device = self.model.device
        observations = [step.observation for step in steps]
        actions = torch.tensor([step.action for step in steps], device=device)
        states = self.posterior_states
        self.posterior_states = self.model.compute_posterior(states, actions, observations)
        return TransitionBatch(
            states=states,
            next_states=self.posterior_states,
            actions=actions,
            rewards=torch.tensor([step.reward for step in steps], device=device),
            terminated=torch.tensor([step.terminated for step in steps], device=device),
            valid_mask=actions != NO_ACTION,
            next_observations=observations,
            tasks=tasks,
        )

    def _advance_cursors(self) -> list[Cursor]:
        random_indices = torch.randint(len(self.episodes), (len(self._cursors),)).tolist()
        next_cursors = []
        for cursor, random_index in zip(self._cursors, random_indices, strict=True):
            next_cursor = (random_index, 0)
            if cursor is not None:
                episode_index, step_index = cursor
                if step_index + 1 < len(self.episodes[episode_index]):
                    next_cursor = (episode_index, step_index + 1)
            next_cursors.append(next_cursor)
        self._cursors = next_cursors
        return next_cursors

    @torch.no_grad()
    def sample_states(self, count: int) -> tuple[Tensor, list[str]]:
        """Return the next `count` non-terminal posteriors, [count, slots, hidden_size], and their tasks."""
        states = []
        tasks: list[str] = []
        while len(tasks) < count:
            batch = self.sample_transitions()
            indices = (~batch.terminated).nonzero()[:, 0]
            states.append(batch.next_states[indices])
            tasks += [batch.next_observations[index].task for index in indices.tolist()]
        return torch.cat(states)[:count], tasks[:count]

    def detach_states(self) -> None:
        """Truncate backpropagation through time at the current step."""
        self.posterior_states = self.posterior_states.detach()
        self.prior_states = self.prior_states.detach()

    def state_dict(self) -> dict[str, Any]:
        return {"places": self._cursors, "states": self.posterior_states, "dreams": self.prior_states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._cursors = state["places"]
        self.posterior_states = state["states"].to(self.model.device)
        self.prior_states = state["dreams"].to(self.model.device)
