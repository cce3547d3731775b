"""Dwell's model: one frozen VLM as the posterior, the prior and the policy over a latent state, and its heads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from vldac_lib.dwell.actions import NO_ACTION
from vldac_lib.dwell.backbone import POLICY_ADAPTER, WORLD_MODEL_ADAPTER, Backbone
from vldac_lib.dwell.features import EncodedObservation, FeatureCache
from vldac_lib.dwell.networks import DynamicsModules, Standardizer, make_state_head
from vldac_lib.dwell.teacher import Teacher

RECURRENT_WEIGHT = 0.25  # of the backbone's prediction in a posterior, in which the frame has weight 1
RESIDUAL_SCALE = 0.3  # of the update that one pass adds to a state
STATISTICS_TILE_COUNT = 1024  # the most tiles from which feature statistics are estimated


def normalize_slots(slots: Tensor) -> Tensor:
    """Apply a layer norm without weights to the last dimension."""
    return layer_norm(slots, slots.shape[-1:])


class ImaginedStep(NamedTuple):
    next_states: Tensor  # [batch, slots, hidden_size]
    actions: Tensor  # [batch], like the rest
    logprobs: Tensor
    rewards: Tensor
    continue_probs: Tensor


class WorldModel:
    """The world model, with the actor and the critic that read its states.

    In all methods `states` is [batch, slots, hidden_size], `actions` is [batch] of indices into `action_names`, and
    `tasks` has one instruction per state.

    Args:
        teacher: None disables grounding.
        grid_size: A state has grid_size**2 slots.
        use_tiles: Encode each slot's region of a frame as a separate image.
    """

    adapter_is_policy = False

    def __init__(
        self,
        backbone: Backbone,
        action_names: Sequence[str],
        teacher: Teacher | None,
        *,
        grid_size: int,
        use_tiles: bool,
        temperature: float,
    ) -> None:
        self.backbone = backbone
        self.model = backbone.prompt_encoder.model
        self.lora = backbone.lora
        self.prompt_encoder = backbone.prompt_encoder
        self.processor = backbone.processor
        self.device = backbone.device
        self.profiler = backbone.prompt_encoder.runtime.profiler
        self.action_names = tuple(action_names)
        self.temperature = temperature
        self.feature_cache = FeatureCache(backbone.prompt_encoder, teacher, grid_size, use_tiles)
        self.slot_count = grid_size**2
        self.hidden_size = self.feature_cache.hidden_size

        self.dynamics = DynamicsModules(self.hidden_size, grid_size, len(action_names)).to(self.device)
        self.grounding: Any = nn.ModuleList()  # the slots' projection and the teacher's standardizer, if any
        if teacher:
            self.grounding.append(nn.Linear(self.hidden_size, teacher.feature_size, bias=False))
            self.grounding.append(Standardizer(teacher.feature_size))
        self.grounding.to(self.device)
        self.actor_head = make_state_head(self.hidden_size, self.slot_count, len(action_names)).to(self.device)
        self.value_head = make_state_head(self.hidden_size, self.slot_count, 1).to(self.device)

    # Dynamics

    def compute_prior(self, states: Tensor, actions: Tensor, tasks: Sequence[str]) -> Tensor:
        """Return the next states, predicted without their observations."""
        return self._advance_states(states, actions, tasks, visual_tokens=None)

    def compute_posterior(self, states: Tensor, actions: Tensor, observations: Sequence[EncodedObservation]) -> Tensor:
        """Return the next states, given their `observations`. Where an action is NO_ACTION, its state is ignored."""
        visual_features = self.feature_cache.get_features(observations)[..., : self.hidden_size]
        visual_features = normalize_slots(self.dynamics.scale(visual_features))
        states = torch.where(actions[:, None, None] == NO_ACTION, self.dynamics.initial, states)
        texts = [f"{observation.task}\n{observation.text}".strip() for observation in observations]
        visual_tokens = visual_features + self.dynamics.places + self.dynamics.visual
        predicted_states = self._advance_states(states, actions, texts, visual_tokens)
        return normalize_slots(visual_features + RECURRENT_WEIGHT * predicted_states)

    def _advance_states(
        self, states: Tensor, actions: Tensor, texts: Sequence[str], visual_tokens: Tensor | None
    ) -> Tensor:
        action_tokens = self.dynamics.actions[actions][:, None]
        slot_tokens = states + self.dynamics.places + action_tokens
        token_groups = [action_tokens, slot_tokens]
        if visual_tokens is not None:
            token_groups.insert(0, visual_tokens)
        tokens = torch.cat(token_groups, dim=1)
        hidden_states = self.backbone.forward(texts, tokens, WORLD_MODEL_ADAPTER, self.slot_count)
        residuals = self.dynamics.change(normalize_slots(hidden_states))
        return normalize_slots(states + RESIDUAL_SCALE * residuals)

    # Grounding

    def compute_grounding_pair(
        self, states: Tensor, observations: Sequence[EncodedObservation]
    ) -> tuple[Tensor, Tensor]:
        """Return the states' projections and the teacher's standardized features, each [batch, slots, size]."""
        projection, standardizer = self.grounding
        teacher_features = self.feature_cache.get_features(observations)[..., self.hidden_size :]
        return projection(states), standardizer(teacher_features)

    def fit_feature_statistics(self) -> None:
        """Fit the standardizers of the visual tokens and the teacher's features to the tiles encoded so far."""
        stride = 1 + len(self.feature_cache.features) // STATISTICS_TILE_COUNT
        features = torch.cat(self.feature_cache.features[::stride]).float()
        self.dynamics.scale.fit_statistics(features[:, : self.hidden_size])
        if self.grounding:
            _, standardizer = self.grounding
            standardizer.fit_statistics(features[:, self.hidden_size :])

    # Rewards and termination

    @property
    def reward_range(self) -> Tensor:
        """The minimum and the maximum reward so far, [2]. The range always includes 0."""
        return self.dynamics.rewards

    @property
    def reward_scale(self) -> Tensor:
        """The largest absolute reward so far."""
        return self.reward_range.abs().max().clamp(min=1e-6)

    def extend_reward_range(self, rewards: Sequence[float]) -> None:
        all_rewards = [*self.reward_range.tolist(), *rewards]
        self.reward_range.copy_(torch.tensor([min(all_rewards), max(all_rewards)]))

    def compute_outcome_logits(self, states: Tensor) -> Tensor:
        """Return [batch, 2]: the logits of the reward, as a fraction of `reward_range`, and of termination."""
        return self.dynamics.outcome(states).sum(1)

    def predict_outcomes(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the expected reward for reaching each state, and the probability of continuing. Both are [batch]."""
        reward_fractions, termination_probs = self.compute_outcome_logits(states).sigmoid().unbind(-1)
        min_reward, max_reward = self.reward_range
        return torch.lerp(min_reward, max_reward, reward_fractions), 1 - termination_probs

    # Actor and critic

    def compute_action_logprobs(self, states: Tensor, tasks: Sequence[str]) -> Tensor:
        """Return the policy's log-probabilities, [batch, action_count]."""
        slot_tokens = states + self.dynamics.places.detach()
        hidden_states = self.backbone.forward(tasks, slot_tokens, POLICY_ADAPTER, self.slot_count)
        logits = self.actor_head(states + normalize_slots(hidden_states))
        return (logits / self.temperature).log_softmax(-1)

    def compute_values(self, states: Tensor) -> Tensor:
        """Return values in the environment's reward units, [batch]. The head's unit is `reward_scale`."""
        return self.value_head(states)[:, 0] * self.reward_scale

    def imagine_step(self, states: Tensor, tasks: Sequence[str]) -> ImaginedStep:
        """Sample the policy's action in each state, and predict its result with the prior."""
        all_logprobs = self.compute_action_logprobs(states, tasks)
        actions = all_logprobs.exp().multinomial(1)[:, 0]
        logprobs = all_logprobs.gather(1, actions[:, None])[:, 0]
        next_states = self.compute_prior(states, actions, tasks)
        rewards, continue_probs = self.predict_outcomes(next_states)
        return ImaginedStep(next_states, actions, logprobs, rewards, continue_probs)

    # Parameters

    def get_world_model_parameters(self) -> list[nn.Parameter]:
        return [*self.lora.parameters(WORLD_MODEL_ADAPTER), *self.dynamics.parameters(), *self.grounding.parameters()]

    def get_actor_parameters(self) -> list[nn.Parameter]:
        return [*self.lora.parameters(POLICY_ADAPTER), *self.actor_head.parameters()]

    def get_critic_parameters(self) -> list[nn.Parameter]:
        return list(self.value_head.parameters())

    @torch.no_grad()
    def has_finite_outputs(self, replies: Sequence[Any]) -> bool:
        """Return whether one imagined step from the initial state is finite. `replies` are not needed."""
        states = self.dynamics.initial[None]
        next_states = self.compute_prior(states, torch.zeros(1, dtype=torch.long, device=self.device), ["Act."])
        outputs = (next_states, self.compute_action_logprobs(next_states, ["Act."]), self.compute_values(next_states))
        return all(output.isfinite().all() for output in outputs)

    def state_dict(self) -> dict[str, Any]:
        return {
            "adapters": self.lora.state_dict(POLICY_ADAPTER),
            "world_adapter": self.lora.state_dict(WORLD_MODEL_ADAPTER),
            "world": self.dynamics.state_dict(),
            "grounding": self.grounding.state_dict(),
            "actor": self.actor_head.state_dict(),
            "value": self.value_head.state_dict(),
            "actions": self.action_names,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lora.load_state_dict(state["adapters"], POLICY_ADAPTER)
        self.lora.load_state_dict(state["world_adapter"], WORLD_MODEL_ADAPTER)
        self.dynamics.load_state_dict(state["world"])
        self.grounding.load_state_dict(state["grounding"])
        self.actor_head.load_state_dict(state["actor"])
        self.value_head.load_state_dict(state["value"])
