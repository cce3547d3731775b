"""Dwell's agent in a real environment. It tracks each episode's posterior state, and samples the policy there."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vldac_lib.dwell.actions import NO_ACTION, check_actions
from vldac_lib.dwell.world_model import WorldModel
from vldac_lib.model.prompt_encoder import MAX_CACHE_BYTES
from vldac_lib.objectives import compute_entropy
from vldac_lib.reply_formats import ReplyFormat
from vldac_lib.rollout import Episode


@dataclass(frozen=True)
class ActionReply:
    text: str
    entropies: tuple[float]  # of the distribution over actions


class DwellAgent:
    """An `Agent` for the collector.

    Args:
        greedy: Take the most likely action instead of sampling.
        evicts_features: Clear the model's feature cache above MAX_CACHE_BYTES. No replay buffer may refer to it.

    Attributes:
        acts_randomly: Sample actions uniformly, without the model. Change it only between episodes.
        posterior_states: The latest state of each active episode, [slots, hidden_size], by episode index.
    """

    def __init__(
        self, model: WorldModel, reply_format: ReplyFormat, greedy: bool = False, evicts_features: bool = False
    ) -> None:
        self.model = model
        self.reply_format = reply_format
        self.greedy = greedy
        self.evicts_features = evicts_features
        self.acts_randomly = False
        self.posterior_states: dict[int, Tensor] = {}

    def __call__(self, episodes: Sequence[Episode], rngs: Sequence[np.random.Generator]) -> list[ActionReply]:
        action_names = self.model.action_names
        for episode in episodes:
            check_actions(action_names, episode.observation.actions)
        if self.acts_randomly:
            logprobs = torch.full((len(episodes), len(action_names)), -math.log(len(action_names)))
        else:
            with self.model.profiler.measure("sampling"), torch.no_grad():
                states = self._update_posterior_states(episodes)
                tasks = [episode.observation.task for episode in episodes]
                logprobs = self.model.compute_action_logprobs(states, tasks).cpu()

        scores = logprobs.numpy()
        if not self.greedy:  # the Gumbel-max trick, with each episode's own generator
            scores = scores + np.stack([rng.gumbel(size=len(action_names)) for rng in rngs])
        replies = []
        for action, entropy in zip(scores.argmax(1), compute_entropy(logprobs).tolist(), strict=True):
            replies.append(ActionReply(self.reply_format.format_reply(action_names[action]), (entropy,)))
        return replies

    @contextmanager
    def open_for_evaluation(self) -> Iterator["DwellAgent"]:
        """Yield an agent with the same weights, whose frames stay out of the replay buffer's feature cache."""
        model = copy.copy(self.model)
        model.feature_cache = self.model.feature_cache.make_empty_copy()
        yield DwellAgent(model, self.reply_format, evicts_features=True)

    def _update_posterior_states(self, episodes: Sequence[Episode]) -> Tensor:
        """Advance each episode's state by its last action and observation. Return [episodes, slots, hidden_size]."""
        model = self.model
        if self.evicts_features and model.feature_cache.byte_count > MAX_CACHE_BYTES:
            model.feature_cache.clear()
        observations = model.feature_cache.encode_observations([episode.observation for episode in episodes])

        previous_states = []
        previous_actions = []
        for episode in episodes:
            if episode.transitions:
                previous_states.append(self.posterior_states[episode.index])
                previous_actions.append(model.action_names.index(episode.transitions[-1].action))
            else:
                previous_states.append(model.dynamics.initial)
                previous_actions.append(NO_ACTION)
        actions = torch.tensor(previous_actions, device=model.device)
        states = model.compute_posterior(torch.stack(previous_states), actions, observations)
        self.posterior_states = {episode.index: state for episode, state in zip(episodes, states, strict=True)}
        return states
