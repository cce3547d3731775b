"""Dwell (arXiv 2610.36925): the VLM as its own latent world model, with PPO in imagination.

    python dwell.py --env frozenlake

Real episodes train the world model and warm up the critic. The policy learns only from imagined ones.
vldac_lib/dwell/world_model.py has the model. docs/dwell.md gives the objective and each departure from the paper.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

import vldac_lib as lib
import vldac_lib.dwell as dwell_lib
from vldac_lib.distributed import get_world_size
from vldac_lib.presets import list_presets, split_preset_names

if TYPE_CHECKING:
    from torch import Tensor

    from vldac_lib.dwell import ClippedAdam, SequenceSampler, TransitionBatch, WorldModel
    from vldac_lib.runtime import Runtime

Metrics = dict[str, float]
Stage = Literal["prefill", "fit", "warm-up", "ppo"]


@dataclass
class Config(dwell_lib.WorldModelConfig):
    """Train a vision-language model as its own world model, and as an agent in that model's imagination."""

    method: Literal["dwell"] = "dwell"
    """The method's name in reports."""

    # Real episodes
    prefill_steps: int = lib.positive(50_000)
    """Number of the total_steps that a random policy takes first."""
    rollout_steps: int = lib.positive(16)
    """Approximate steps of each environment between updates. Only whole episodes are collected."""

    # World model
    teacher: str = "facebook/vjepa2-vitl-fpc64-256"
    """The frozen V-JEPA2 or DINOv2 that grounds the states: a Hugging Face name or a directory. Empty: no grounding."""
    teacher_size: int | None = lib.positive(None)
    """Pixels a side of the teacher's input. None: V-JEPA2's crop size, or 224."""
    fit_updates: int = lib.positive(20)
    """Number of updates after the prefill that train only the world model."""
    fit_steps: int = lib.positive(100)
    """Optimizer steps in each of those updates."""
    refresh_steps: int = lib.non_negative(1)
    """Optimizer steps of the world model in each PPO update. 0 freezes it after the fit."""
    world_batch: int = lib.positive(16)
    """Episodes in a batch of the world model."""
    window: int = lib.positive(2)
    """Consecutive steps of each episode in a batch: the length of backpropagation through time."""
    lookahead: float = lib.positive(2.0, maximum=1024)
    """Mean number of logged actions between a prior and its last posterior, from the second half of the fit on."""
    world_lr: float = lib.positive(1e-4, adjustable=True)
    """The world model's learning rate in the first half of the fit. The second half uses a quarter of it."""
    refresh_lr: float = lib.positive(1e-6, adjustable=True)
    """The world model's initial learning rate after the fit."""
    dynamics_coef: float = lib.non_negative(1.0)
    """Weight of the prior's squared error."""
    grounding_coef: float = lib.non_negative(0.1)
    """Weight of the posterior's cosine distance from the teacher's features."""
    outcome_coef: float = lib.non_negative(0.1)
    """Weight of the cross-entropy of the reward and the termination."""
    sigreg_coef: float = lib.non_negative(0.05)
    """Weight of SIGReg, which regularizes the posteriors towards a standard normal."""
    variance_coef: float = lib.non_negative(0.005)
    """Weight of the hinge loss on each dimension's standard deviation."""
    directions: int = lib.positive(1024)
    """Number of SIGReg's random projections."""
    check_every: int = lib.positive(5)
    """Updates between two evaluations of the world model on held-out episodes."""

    # Actor and critic
    warmup_updates: int = lib.non_negative(2)
    """Number of updates after the fit that train only the critic, on real episodes."""
    rounds: int = lib.positive(1)
    """Batches per update: imagined ones for PPO, or real ones in the warm-up."""
    starts: int = lib.positive(128)
    """Number of replay states that a round starts from."""
    horizon: int = lib.positive(4, maximum=1024)
    """Steps from each start state."""
    gamma: float = lib.non_negative(0.995, maximum=1)
    """Discount per step."""
    gae_lambda: float = lib.non_negative(0.99, maximum=1)
    """GAE's trade-off between bias (0) and variance (1)."""
    advantage_eps: float = lib.positive(1e-8)
    """Added to the advantages' standard deviation before dividing by it."""
    clip: float = lib.positive(0.1)
    """PPO's clip range."""
    value_coef: float = lib.non_negative(0.25)
    """Weight of the value loss."""
    entropy_coef: float = lib.non_negative(0.0)
    """Weight of the entropy bonus."""
    gate_states: int = lib.non_negative(128)
    """Number of held-out states on which an update must not rank the actions worse. 0: accept every update."""

    # Optimization
    epochs: int = lib.positive(2)
    """Passes over each round's batch."""
    minibatch_size: int = lib.positive(16)
    """Steps per optimizer step of the actor and the critic."""
    lr: float = lib.positive(5e-5, adjustable=True)
    """The actor's initial learning rate."""
    value_lr: float | None = lib.positive(None, adjustable=True)
    """The critic's initial learning rate. None: the same as lr."""
    lr_decay_updates: int | None = lib.positive(None, adjustable=True)
    """lr, value_lr and refresh_lr follow a cosine for this many PPO updates. None: over the steps after the prefill."""
    lr_final_ratio: float = lib.non_negative(0.01, maximum=1, adjustable=True)
    """The fraction of each learning rate that remains after the decay."""
    max_grad_norm: float = lib.positive(1.0, adjustable=True)
    """The gradients of the world model, the actor and the critic are each clipped to this norm."""

    def get_method_presets(self) -> list[str]:
        presets = ["dwell"]
        if self.small_worlds:
            presets.append("dwell-cpu")
            env_preset = f"dwell-cpu-{self.env.strip().lower()}"
            if env_preset in list_presets():
                presets.append(env_preset)
            if "smoke" in split_preset_names(self.config):
                presets.append("dwell-smoke")
        return presets

    def get_warmup_steps(self) -> int:
        return self.prefill_steps

    def validate(self) -> None:
        super().validate()
        if self.total_steps is not None and self.prefill_steps >= self.total_steps:
            raise lib.UsageError(
                f"--prefill-steps is {self.prefill_steps}, and leaves none of --total-steps ({self.total_steps}); "
                "lower it."
            )
        if self.lookahead < 1:
            raise lib.UsageError(f"--lookahead is {self.lookahead}; it must be 1 or more.")
        if get_world_size() > 1:
            raise lib.UsageError(f"Dwell runs in one process, not {get_world_size()}; start it without torchrun.")


@dataclass
class StageSchedule:
    """The stages after the prefill: `fit_updates` of "fit", `warmup_updates` of "warm-up", and then "ppo"."""

    fit_updates: int
    warmup_updates: int
    update_index: int = 0  # counted from the end of the prefill

    @property
    def stage(self) -> Stage:
        if self.update_index < self.fit_updates:
            return "fit"
        return "warm-up" if self.update_index < self.fit_updates + self.warmup_updates else "ppo"

    @property
    def ppo_update_count(self) -> int:
        """The number of completed PPO updates."""
        return max(0, self.update_index - self.fit_updates - self.warmup_updates)

    @property
    def is_early_fit(self) -> bool:
        return self.update_index < self.fit_updates / 2

    def state_dict(self) -> int:
        return self.update_index

    def load_state_dict(self, update_index: int) -> None:
        self.update_index = update_index


def train(config: Config) -> Path:
    """Train, or resume, the run that `config` describes, and return its directory."""
    with (
        lib.start_run(config, __file__, make_prompt_builder) as run,
        lib.make_env_pool(run.config, runtime=run.runtime) as env_pool,
    ):
        config = run.config
        model = make_model(config, dwell_lib.get_fixed_actions(env_pool), run.runtime)
        agent = dwell_lib.DwellAgent(model, run.prompt_builder.reply_format)
        collector = lib.make_collector(config, env_pool, agent, run.prompt_builder, frame_recording="all")
        world_model_optimizer = dwell_lib.ClippedAdam([model.get_world_model_parameters()], config.max_grad_norm)
        agent_optimizer = make_agent_optimizer(config, model)
        schedule = StageSchedule(config.fit_updates, config.warmup_updates)
        replay = dwell_lib.ReplayBuffer(model, run.directory)
        fit_sampler = dwell_lib.SequenceSampler(model, replay.training_episodes, config.world_batch)
        start_sampler = dwell_lib.SequenceSampler(model, replay.training_episodes, config.starts)
        held_out_sampler = dwell_lib.SequenceSampler(model, replay.held_out_episodes, dwell_lib.HELD_OUT_CURSOR_COUNT)

        update_indices = run.iterate_updates(
            model,
            agent_optimizer,
            collector,
            is_unfinished=lambda: schedule.ppo_update_count == 0,
            open_eval_agent=agent.open_for_evaluation,
            # The remaining names are checkpoint keys.
            world=world_model_optimizer,
            replay=replay,
            clock=schedule,
            fitting=fit_sampler,
            starting=start_sampler,
            checking=held_out_sampler,
        )
        for update_index in update_indices:
            seed_update(config.seed, update_index)
            is_prefill = collector.step_count < config.prefill_steps or not replay.held_out_episodes
            stage = "prefill" if is_prefill else schedule.stage
            set_learning_rates(config, schedule, collector.step_count, world_model_optimizer, agent_optimizer)
            step_metrics: list[Metrics] = []

            # 1. Collect whole real episodes: random ones in the prefill, and the policy's during PPO.
            rollout = lib.Rollout()
            new_episodes = []
            if stage in ("prefill", "ppo"):
                agent.acts_randomly = is_prefill
                rollout = collector.collect_groups(group_size=1, min_steps=config.num_envs * config.rollout_steps)
                new_episodes = replay.add_episodes(rollout.finished_episodes)
            if stage == "fit" and schedule.update_index == 0:
                model.fit_feature_statistics()
            if not is_prefill and schedule.update_index % config.check_every == 0:
                step_metrics.append(dwell_lib.evaluate_open_loop(model, held_out_sampler, config.horizon))
                step_metrics.append(dwell_lib.compare_returns(model, new_episodes))

            # 2. Train the world model. Multi-step predictions start once single steps have been learned.
            if stage in ("fit", "ppo"):
                lookahead = 1 if schedule.is_early_fit else config.lookahead
                for _ in range(config.fit_steps if stage == "fit" else config.refresh_steps):
                    step_metrics.append(
                        update_world_model(config, model, world_model_optimizer, fit_sampler, lookahead)
                    )

            # 3. Warm up the critic on real returns, with everything else frozen.
            if stage == "warm-up":
                for _ in range(config.rounds):
                    batch = sample_real_batch(config, model, start_sampler)
                    step_metrics += update_agent(config, model, agent_optimizer, batch)

            # 4. Run PPO in imagination.
            if stage == "ppo":
                step_metrics += train_in_imagination(config, model, agent_optimizer, start_sampler, held_out_sampler)

            if not is_prefill:
                schedule.update_index += 1
            metrics: dict[str, Any] = {"stage": stage}
            metrics |= dict.fromkeys(["policy_loss", "value_loss", "kl", "logprob_gap"])  # every method logs these
            metrics |= average_metrics(step_metrics)
            run.log_update(rollout, metrics, progress_label=stage)
    return run.directory


def make_prompt_builder(config: Config) -> lib.PromptBuilder:
    """The model reads observations, not prompts. The builder only formats and parses the actions."""
    return dwell_lib.make_action_prompt_builder(config.env_names)


def make_model(config: Config, action_names: Sequence[str], runtime: Runtime) -> WorldModel:
    teacher = None
    if config.teacher:
        teacher = dwell_lib.Teacher(config.teacher, config.teacher_size, config.dtype, config.device, runtime.profiler)
    return dwell_lib.make_world_model(config, action_names, teacher, runtime)


def make_agent_optimizer(config: Config, model: WorldModel) -> ClippedAdam:
    return dwell_lib.ClippedAdam([model.get_actor_parameters(), model.get_critic_parameters()], config.max_grad_norm)


def seed_update(run_seed: int, update_index: int) -> None:
    """Seed torch for one update, so that a checkpoint needs no generator state."""
    import numpy as np
    import torch

    rng = np.random.default_rng([run_seed, update_index])
    torch.manual_seed(int(rng.integers(2**63)))


def set_learning_rates(
    config: Config,
    schedule: StageSchedule,
    step_count: int,
    world_model_optimizer: ClippedAdam,
    agent_optimizer: ClippedAdam,
) -> None:
    from vldac_lib.optimizer import CosineSchedule

    ppo_steps = (config.total_steps or 0) - config.prefill_steps
    lr_schedule = CosineSchedule(config.lr_decay_updates, ppo_steps, config.lr_final_ratio)
    ppo_step_count = step_count - config.prefill_steps if schedule.ppo_update_count else 0
    multiplier = lr_schedule.get_lr_multiplier(schedule.ppo_update_count, ppo_step_count)
    agent_optimizer.set_learning_rates([config.lr * multiplier, (config.value_lr or config.lr) * multiplier])
    if schedule.stage == "ppo":
        world_model_lr = config.refresh_lr * multiplier
    elif schedule.is_early_fit:
        world_model_lr = config.world_lr
    else:  # multi-step predictions need a lower rate
        world_model_lr = config.world_lr / 4
    world_model_optimizer.set_learning_rates([world_model_lr])


def average_metrics(step_metrics: Sequence[Metrics]) -> Metrics:
    """Return the mean of each metric over the entries that have it."""
    values_by_name = defaultdict(list)
    for metrics in step_metrics:
        for name, value in metrics.items():
            values_by_name[name].append(value)
    return {name: fmean(values_by_name[name]) for name in sorted(values_by_name)}


# World model


def update_world_model(
    config: Config, model: WorldModel, optimizer: ClippedAdam, sampler: SequenceSampler, lookahead: float
) -> Metrics:
    """Take one optimizer step."""
    with model.profiler.measure("update"):
        loss, metrics = compute_world_model_loss(config, model, sampler, lookahead)
        optimizer.step(loss)
    sampler.detach_states()
    return metrics


def compute_world_model_loss(
    config: Config, model: WorldModel, sampler: SequenceSampler, lookahead: float
) -> tuple[Tensor, Metrics]:
    """Return the weighted sum of the five losses over the next `config.window` steps of `sampler`.

    Args:
        lookahead: The mean number of actions between a prior and the posterior that it was unrolled from.
    """
    import torch

    sample_losses = defaultdict(list)
    posterior_states = []
    for _ in range(config.window):
        batch = sampler.sample_transitions()
        posterior_states.append(batch.next_states)

        # Each prior continues from the cursor's previous prior, or with probability 1 / lookahead from its posterior.
        restart_mask = torch.rand(len(batch)).to(model.device) < 1 / lookahead
        input_states = torch.where(restart_mask[:, None, None], batch.states, sampler.prior_states)
        prior_states = model.compute_prior(input_states, batch.actions, batch.tasks)
        sampler.prior_states = torch.where(batch.valid_mask[:, None, None], prior_states, batch.next_states)

        dynamics_losses = (prior_states - batch.next_states.detach()).square().mean((1, 2))
        sample_losses["dynamics"].append(dynamics_losses[batch.valid_mask])
        # The posteriors train the outcome head while the priors are still inaccurate.
        for states in (prior_states, batch.next_states):
            sample_losses["outcome"].append(compute_outcome_losses(model, states, batch)[batch.valid_mask])
        if config.teacher:
            projections, targets = model.compute_grounding_pair(batch.next_states, batch.next_observations)
            similarities = torch.cosine_similarity(projections, targets, dim=-1)
            sample_losses["grounding"].append(1 - similarities.mean(1))

    losses = {}
    for name, tensors in sample_losses.items():
        values = torch.cat(tensors)  # empty if every cursor has just started an episode
        losses[name] = values.sum() / max(1, len(values))
    slots = torch.cat(posterior_states).flatten(0, 1)
    directions = torch.randn(model.hidden_size, config.directions).to(model.device)
    losses["sigreg"] = dwell_lib.compute_sigreg_loss(slots, directions)
    losses["variance"] = dwell_lib.compute_variance_loss(slots)

    coefficients = {
        "dynamics": config.dynamics_coef,
        "outcome": config.outcome_coef,
        "grounding": config.grounding_coef,
        "sigreg": config.sigreg_coef,
        "variance": config.variance_coef,
    }
    total_loss = torch.stack([coefficients[name] * loss for name, loss in losses.items()]).sum()
    return total_loss, {f"{name}_loss": loss.item() for name, loss in losses.items()}


def compute_outcome_losses(model: WorldModel, next_states: Tensor, batch: TransitionBatch) -> Tensor:
    """Return the cross-entropy of the reward, scaled to [0, 1], plus that of the termination, [cursors]."""
    import torch
    from torch.nn.functional import binary_cross_entropy_with_logits

    min_reward, max_reward = model.reward_range
    reward_fractions = (batch.rewards - min_reward) / (max_reward - min_reward + 1e-12)
    targets = torch.stack([reward_fractions, batch.terminated.float()], dim=1)
    logits = model.compute_outcome_logits(next_states)
    return binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)


# Actor and critic


@dataclass(frozen=True)
class AgentBatch:
    """Steps to train on. Real steps train only the critic, and leave out the last three fields."""

    states: Tensor  # [steps, slots, hidden_size]
    old_values: Tensor  # [steps], like the tensors below
    advantages: Tensor
    tasks: list[str] | None = None
    actions: Tensor | None = None
    old_logprobs: Tensor | None = None

    @property
    def returns(self) -> Tensor:
        return self.old_values + self.advantages

    def __len__(self) -> int:
        return len(self.states)


def train_in_imagination(
    config: Config,
    model: WorldModel,
    optimizer: ClippedAdam,
    start_sampler: SequenceSampler,
    held_out_sampler: SequenceSampler,
) -> list[Metrics]:
    """Run `config.rounds` rounds of PPO, and roll them back if the policy then ranks the actions worse."""
    gate = None
    if config.gate_states:
        gate_states, gate_tasks = held_out_sampler.sample_states(config.gate_states)
        gate = dwell_lib.UpdateGate(model, optimizer, gate_states, gate_tasks, config.gamma)
    step_metrics = []
    for _ in range(config.rounds):
        start_states, tasks = start_sampler.sample_states(config.starts)
        with model.profiler.measure("sampling"):
            batch = imagine_batch(config, model, start_states, tasks)
        step_metrics += update_agent(config, model, optimizer, batch)
    if gate:
        step_metrics.append(gate.accept_or_rollback())
    return step_metrics


def imagine_batch(config: Config, model: WorldModel, start_states: Tensor, tasks: Sequence[str]) -> AgentBatch:
    """Unroll the policy through the prior for `config.horizon` steps from `start_states`, [rows, slots, size]."""
    import torch

    steps = []
    state_sequence = [start_states]
    with torch.no_grad():
        for _ in range(config.horizon):
            steps.append(model.imagine_step(state_sequence[-1], tasks))
            state_sequence.append(steps[-1].next_states)
    states = torch.stack(state_sequence, dim=1)
    actions = torch.stack([step.actions for step in steps], dim=1)
    logprobs = torch.stack([step.logprobs for step in steps], dim=1)
    rewards = torch.stack([step.rewards for step in steps], dim=1)
    continue_probs = torch.stack([step.continue_probs for step in steps], dim=1)

    segment_ends = torch.zeros_like(rewards, dtype=torch.bool)
    segment_ends[:, -1] = True
    values, advantages = compute_values_and_advantages(config, model, states, rewards, continue_probs, segment_ends)

    # A step is kept with the probability that its episode has not terminated before it.
    survival_probs = torch.ones_like(continue_probs)
    survival_probs[:, 1:] = continue_probs[:, :-1].cumprod(1)
    keep_mask = survival_probs > torch.rand(len(start_states), 1).to(model.device)
    kept_rows = keep_mask.nonzero()[:, 0].tolist()
    return AgentBatch(
        states=states[:, :-1][keep_mask],
        old_values=values[keep_mask],
        advantages=advantages[keep_mask],
        tasks=[tasks[row] for row in kept_rows],
        actions=actions[keep_mask],
        old_logprobs=logprobs[keep_mask],
    )


def sample_real_batch(config: Config, model: WorldModel, sampler: SequenceSampler) -> AgentBatch:
    """Return the next `config.horizon` real steps of each cursor of `sampler`, for the critic."""
    import torch

    with torch.no_grad():
        steps = [sampler.sample_transitions() for _ in range(config.horizon)]
    states = torch.stack([steps[0].states, *(step.next_states for step in steps)], dim=1)
    rewards = torch.stack([step.rewards for step in steps], dim=1)
    terminated = torch.stack([step.terminated for step in steps], dim=1)
    valid_mask = torch.stack([step.valid_mask for step in steps], dim=1)

    # A segment ends at the horizon, and where the cursor starts another episode next.
    segment_ends = torch.ones_like(valid_mask)
    segment_ends[:, :-1] = ~valid_mask[:, 1:]
    continue_probs = (~terminated).float()
    values, advantages = compute_values_and_advantages(config, model, states, rewards, continue_probs, segment_ends)
    return AgentBatch(states[:, :-1][valid_mask], values[valid_mask], advantages[valid_mask])


def compute_values_and_advantages(
    config: Config, model: WorldModel, states: Tensor, rewards: Tensor, continue_probs: Tensor, segment_ends: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each step's value and its GAE advantage under the discount `gamma * continue_probs`.

    `states` is [rows, steps + 1, slots, hidden_size]. The other tensors and both results are [rows, steps].
    """
    import torch

    with torch.no_grad():
        all_values = model.compute_values(states.flatten(0, 1)).view(len(states), -1)
    values = all_values[:, :-1]
    advantages = lib.compute_gae(
        rewards=rewards.flatten(),
        values=values.flatten(),
        next_values=all_values[:, 1:].flatten(),
        terminated=torch.zeros_like(segment_ends).flatten(),  # the discount accounts for termination
        segment_ends=segment_ends.flatten(),
        gamma=config.gamma * continue_probs.flatten(),
        gae_lambda=config.gae_lambda,
    )
    return values, advantages.view_as(values)


def update_agent(config: Config, model: WorldModel, optimizer: ClippedAdam, batch: AgentBatch) -> list[Metrics]:
    """Train on `batch` for `config.epochs` epochs, and return the metrics of each optimizer step."""
    import torch

    if len(batch) == 0:
        return []
    with model.profiler.measure("update"):
        step_metrics = [{"explained_variance": lib.compute_explained_variance(batch.old_values, batch.returns)}]
        minibatch_count = math.ceil(len(batch) / config.minibatch_size)
        for _ in range(config.epochs):
            for indices in torch.randperm(len(batch)).tensor_split(minibatch_count):
                loss, metrics = compute_agent_loss(config, model, batch, indices.tolist())
                optimizer.step(loss)
                step_metrics.append(metrics)
    return step_metrics


def compute_agent_loss(
    config: Config, model: WorldModel, batch: AgentBatch, indices: list[int]
) -> tuple[Tensor, Metrics]:
    """Return PPO's loss + value_coef * value loss - entropy_coef * entropy, averaged over the steps at `indices`."""
    states = batch.states[indices]
    value_errors = model.compute_values(states) - batch.returns[indices]
    value_loss = (value_errors / model.reward_scale).square().mean()
    loss = config.value_coef * value_loss
    if batch.tasks is None or batch.actions is None or batch.old_logprobs is None:
        return loss, {"value_loss": value_loss.item()}

    all_logprobs = model.compute_action_logprobs(states, [batch.tasks[index] for index in indices])
    logprobs = all_logprobs.gather(1, batch.actions[indices, None])[:, 0]
    old_logprobs = batch.old_logprobs[indices]
    advantages = lib.normalize_advantages(batch.advantages / model.reward_scale, config.advantage_eps)[indices]
    policy_loss = lib.compute_ppo_loss(logprobs, old_logprobs, advantages, config.clip).mean()
    kl = lib.estimate_kl(old_logprobs, logprobs.detach()).mean()
    entropy = lib.compute_entropy(all_logprobs).mean()
    loss = loss + policy_loss - config.entropy_coef * entropy
    clip_fraction = lib.compute_clip_fraction(logprobs, old_logprobs, config.clip).mean()
    metrics = {"value_loss": value_loss, "policy_loss": policy_loss, "kl": kl, "clip_fraction": clip_fraction}
    return loss, {name: value.item() for name, value in metrics.items()}


def main(argv: Sequence[str] | None = None) -> None:
    train(lib.parse_config(Config, argv))


if __name__ == "__main__":
    lib.run_command(main)
