"""A trained agent in the user's own episode loop."""

import itertools
from dataclasses import replace
from typing import Any

from vldac_lib import envs
from vldac_lib.env_server import to_json_value
from vldac_lib.envs import GymnasiumAdapter, StepResult
from vldac_lib.errors import RunError, UsageError
from vldac_lib.prompts import PromptBuilder
from vldac_lib.rollout import Agent, Episode, Reply, make_sampling_rng, make_transition, parse_reply

MAX_REPLIES_PER_ACTION = 32


class InteractiveAgent:
    """Acts in one episode at a time, under the prompt, the reply constraint and the temperature of its run.

    Args:
        env_names: The environments of the run.
        seed: The run's seed.
    """

    def __init__(self, agent: Agent, prompt_builder: PromptBuilder, env_names: list[str], seed: int) -> None:
        self._agent = agent
        self._prompt_builder = prompt_builder
        self._env_names = env_names
        self._run_seed = seed
        self._episode_indices = itertools.count()
        self._adapters: dict[str, GymnasiumAdapter] = {}
        self.reset()

    def reset(self, seed: int | None = None, env: str | None = None) -> None:
        """Start a new episode.

        Args:
            seed: Determines the sampling. With the environment's own seed, the episode is the one in `evaluate`.
            env: The environment's name, for a run on a mixture whose environments have different frame counts.
        """
        if env is not None and env not in self._env_names:
            raise UsageError(f"env is {env!r}; this run's environments are {', '.join(self._env_names)}.")
        self._env_name = env
        self._episode_index = next(self._episode_indices)
        self._episode_seed = self._episode_index if seed is None else seed
        self._episode: Episode | None = None
        self._last_reply_and_action: tuple[Reply, str] | None = None

    def act(self, observation: Any, info: dict[str, Any], reward: float = 0.0) -> Any:
        """Return the action to pass to the environment's `step`, given what its `reset` or last `step` returned.

        An invalid reply is sampled again, as in training. `reward` matters only if a fork's prompt shows it.
        """
        adapter = None
        if not (envs.follows_observation_contract(observation) and "actions" in info):
            adapter = self._get_adapter(observation)
            observation, info = adapter.convert_observation(observation)
        result = envs.validate_step_result(observation, info, reward)
        episode = self._advance_episode(replace(result, state=to_json_value(info.get("state"))))

        for _ in range(MAX_REPLIES_PER_ACTION):
            (reply,) = self._agent([episode], [make_sampling_rng(self._run_seed, episode)])
            action = parse_reply(self._prompt_builder, episode, reply)
            if action:
                self._last_reply_and_action = (reply, action)
                return adapter.action_values[action] if adapter else action
            episode.append_transition(make_transition(episode, reply, action, None), reply, self._prompt_builder)
        raise RunError(f"the policy gave {MAX_REPLIES_PER_ACTION} invalid replies in a row; the last: {reply.text!r}")

    def _get_env_name(self) -> str:
        if self._env_name is None and len(set(self._prompt_builder.frame_counts.values())) > 1:
            raise UsageError(f"call reset(env=NAME) with one of this run's environments: {', '.join(self._env_names)}.")
        return self._env_name or self._env_names[0]

    def _advance_episode(self, result: StepResult) -> Episode:
        if self._episode is None:
            env_name = self._get_env_name()
            prompt = self._prompt_builder.build_first_prompt(env_name, result)
            self._episode = Episode(env_name, 0, self._episode_index, self._episode_seed, 0, result, prompt)
        elif self._last_reply_and_action:
            reply, action = self._last_reply_and_action
            transition = make_transition(self._episode, reply, action, result)
            self._episode.append_transition(transition, reply, self._prompt_builder)
        self._last_reply_and_action = None
        return self._episode

    def _get_adapter(self, raw_observation: Any) -> GymnasiumAdapter:
        """Return the adapter that translates the images and actions of the run's plain Gymnasium environment."""
        env_name = self._get_env_name()
        is_adaptable = envs.is_image(raw_observation) and env_name not in envs.REGISTRY
        if is_adaptable and env_name not in self._adapters:
            env = envs.make_env(env_name)
            env.close()  # only its task and action names are used
            if isinstance(env, GymnasiumAdapter):
                self._adapters[env_name] = env
        if not is_adaptable or env_name not in self._adapters:
            raise UsageError(
                f"the observation is a {type(raw_observation).__name__}, not what the policy was trained on. "
                f"Create the environment with vldac.make_env({env_name!r})."
            )
        return self._adapters[env_name]
