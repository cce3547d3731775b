"""Evaluation on the tuning set during training. It has its own environments, so training is unaffected."""

import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from vldac_lib.checkpoint import AdaptedModel
from vldac_lib.config import BaseConfig
from vldac_lib.env_factories import make_collector, make_env_pool
from vldac_lib.episode_files import summarize_episode
from vldac_lib.errors import UsageError
from vldac_lib.held_out import TUNING_SET, describe_missing_tuning_set, get_held_out_seeds, has_tuning_set
from vldac_lib.rollout import Agent, Collector
from vldac_lib.rollout_metrics import average_over_envs

MAX_TIME_FRACTION = 0.09  # of the training time, if no interval is set
MAX_AUTOMATIC_EVALUATIONS = 20
STARTUP_SECONDS_ESTIMATE = 3  # of one environment's workers

AgentOpener = Callable[[], AbstractContextManager[Agent]]


@dataclass
class EvaluationSchedule:
    """Decides after which updates to evaluate. Its fields are saved in the checkpoint."""

    last_step: int = 0
    last_seconds: float | None = None  # the duration of the last evaluation
    total_seconds: float = 0.0

    def is_due_by_interval(self, interval: int, step: int, is_last_update: bool) -> bool:
        return step > self.last_step and (is_last_update or step // interval > self.last_step // interval)

    def is_due_by_time(
        self, step: int, total_steps: int, training_seconds: float, estimated_seconds: float, is_last_update: bool
    ) -> bool:
        """Return whether another evaluation fits in the time budget, and leaves enough of it for a final one."""
        duration = self.last_seconds or estimated_seconds
        if step <= self.last_step or self.total_seconds + duration > MAX_TIME_FRACTION * training_seconds:
            return False
        if is_last_update:
            return True
        final_training_seconds = training_seconds * max(1, total_steps / step)
        leaves_final_evaluation = self.total_seconds + 2 * duration <= MAX_TIME_FRACTION * final_training_seconds
        return leaves_final_evaluation and step - self.last_step >= total_steps / MAX_AUTOMATIC_EVALUATIONS


class PeriodicEvaluator:
    """Its episodes and its sampling are those of `eval.py --seed 1`.

    Args:
        training_collector: Supplies the prompt builder, the runtime and the step limits.
        open_agent: Returns a context in which an agent acts with the current weights.
        saved_state: The result of `state_dict`, if the run is resumed.
    """

    def __init__(
        self,
        config: BaseConfig,
        policy: AdaptedModel,
        training_collector: Collector,
        open_agent: AgentOpener,
        saved_state: Mapping[str, Any],
    ) -> None:
        self.config = config
        self.policy = policy
        self.prompt_builder = training_collector.prompt_builder
        self.training_pool = training_collector.env_pool
        self.process_group = training_collector.process_group
        self.open_agent = open_agent
        self.env_names = list(dict.fromkeys(config.env_names))
        self.schedule = EvaluationSchedule(**saved_state)
        self.is_enabled = config.eval_every != 0 and self._check_tuning_sets()

    def is_due(self, metrics: Mapping[str, Any], mean_episode_length: float | None, is_last_update: bool) -> bool:
        """Decide for all ranks, from the `metrics` of the update that just ended."""
        step = metrics["step"]
        if not self.is_enabled:
            return False
        if self.config.eval_every is not None:
            return self.schedule.is_due_by_interval(self.config.eval_every, step, is_last_update)
        if step <= self.config.get_warmup_steps() or metrics["steps_per_second"] == 0:
            return False
        estimated_seconds = self._estimate_seconds(metrics, mean_episode_length)
        arguments = (step, self.config.total_steps or 0, metrics["seconds"], estimated_seconds, is_last_update)
        return self.process_group.broadcast_from_main(lambda: self.schedule.is_due_by_time(*arguments))

    def evaluate(self, step: int) -> dict[str, float | None]:
        """Return the `eval/` metrics of the current weights."""
        start_time = time.perf_counter()
        with (
            torch.random.fork_rng(devices=[]),
            self.policy.prompt_encoder.use_temporary_cache(),
            self.open_agent() as agent,
        ):
            outcomes = {env_name: self._run_episodes(env_name, agent) for env_name in self.env_names}
        duration = time.perf_counter() - start_time
        self.schedule = EvaluationSchedule(step, duration, self.schedule.total_seconds + duration)

        metrics: dict[str, float | None] = {}
        for metric_name, key in (("eval/success_rate", "success"), ("eval/episode_return", "return")):
            values = {name: [outcome[key] for outcome in env_outcomes] for name, env_outcomes in outcomes.items()}
            metrics |= average_over_envs(metric_name, values)
        return metrics | {"eval/episodes": sum(map(len, outcomes.values())), "eval/seconds": duration}

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.schedule)

    def _check_tuning_sets(self) -> bool:
        """Return whether every environment has a tuning set. If not, an explicit interval raises `UsageError`."""
        # In a mixture, a rank may have only some of the environments.
        limits_by_name = dict(self.process_group.gather_items(self.training_pool.limits_by_name.items()))
        refused_names = [name for name, limits in limits_by_name.items() if not has_tuning_set(limits)]
        if refused_names:
            self.process_group.broadcast_from_main(lambda: self._report_missing_tuning_set(refused_names[0]))
        return not refused_names

    def _report_missing_tuning_set(self, env_name: str) -> None:
        problem = describe_missing_tuning_set(env_name)
        if self.config.eval_every:
            raise UsageError(f"--eval-every is {self.config.eval_every}, but {problem}. Use --eval-every 0.")
        print(f"Evaluation during training is off: {problem}.", file=sys.stderr)

    def _estimate_seconds(self, metrics: Mapping[str, Any], mean_episode_length: float | None) -> float:
        """Estimate the first evaluation's duration from the inference phases of an update."""
        inference_seconds = sum(metrics[f"seconds/{phase}"] for phase in ("simulator", "vision", "sampling"))
        update_seconds = inference_seconds + metrics["seconds/reference"] + metrics["seconds/update"]
        # If the policy did not act in the update, as in imitation, its sampling may cost as much as the training did.
        inference_fraction = inference_seconds / update_seconds if metrics["seconds/sampling"] else 1
        seconds_per_step = inference_fraction / metrics["steps_per_second"]
        episode_length = mean_episode_length or max(self.training_pool.max_episode_steps.values())
        seconds_per_env = STARTUP_SECONDS_ESTIMATE + self.config.eval_episodes * episode_length * seconds_per_step
        return len(self.env_names) * seconds_per_env

    def _run_episodes(self, env_name: str, agent: Agent) -> list[dict[str, Any]]:
        """Return the outcomes of all ranks, each of which runs its share of the episodes."""
        num_envs = max(min(self.config.num_envs, self.config.eval_episodes), self.process_group.world_size)
        config = replace(self.config, env=env_name, num_envs=num_envs, seed=TUNING_SET)
        runtime = self.training_pool.runtime
        include_state = self.training_pool.options.include_state
        with make_env_pool(config, "trained", runtime=runtime, include_state=include_state) as env_pool:
            seeds = get_held_out_seeds(env_pool, TUNING_SET, config.eval_episodes)
            collector = make_collector(config, env_pool, agent, self.prompt_builder, frame_recording="none")
            episodes = collector.iterate_episodes(seeds[self.process_group.rank :: self.process_group.world_size])
            return self.process_group.gather_items(map(summarize_episode, episodes))
