"""Score a run, the base model, or the random or expert policy on fixed held-out episodes.

python eval.py runs/NAME
python eval.py --policy random --env miniworld
python eval.py runs/NAME --lmms-eval erqa,gqa
"""

import json
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro
from tqdm import tqdm

from vldac_lib.agent_loader import get_agent_loader
from vldac_lib.cli import run_command
from vldac_lib.config import BaseConfig, Device, SamplerName
from vldac_lib.controls import Control
from vldac_lib.env_factories import make_collector, make_env_pool
from vldac_lib.env_pool import EnvPool
from vldac_lib.envs import DATA_SETTINGS, EVAL_SET_STRIDE
from vldac_lib.episode_files import summarize_episode, write_episode
from vldac_lib.errors import RunError, UsageError
from vldac_lib.harnesses.config import HarnessConfig
from vldac_lib.held_out import get_held_out_seeds, get_task_count
from vldac_lib.presets import merge_presets
from vldac_lib.prompts import PromptBuilder
from vldac_lib.reply_formats import ReplyFormat
from vldac_lib.resolve import resolve_config, resolve_env_names
from vldac_lib.rollout import Agent, Collector, Episode, FrameRecording, ScriptedReply
from vldac_lib.run_directory import check_env_modules, read_adapter_step, save_score
from vldac_lib.scores import compute_scores, compute_scores_by_kind, describe_scores
from vldac_lib.settings import check_types_and_bounds, get_flag, non_negative, positive
from vldac_lib.task_data import check_task_data, get_task_data_digests
from vldac_lib.trained_run import AgentSpec, load_agent_spec
from vldac_lib.video import VideoWriter, check_video_path

OVERRIDES = (
    *("env", "seed", "model", "num_envs", "max_episode_steps", "frames", "image_size", "device", "sampler"),
    *DATA_SETTINGS,
)
HARNESS_OPTIONS = ("run", "checkpoint", "model", "seed", "blind", "json", "sampler", "harness")


@dataclass
class EvalConfig:
    """Score a policy on fixed held-out episodes. Settings left at None are the run's, or else the presets'."""

    run: tyro.conf.Positional[str | None] = None
    """A run directory."""
    policy: Literal["trained", "base", "random", "expert"] = "trained"
    """trained: the run's adapter. base: its model without the adapter."""
    script: str | None = None
    """The fork that trained the run, which is executed. Needed only if it has its own prompt builder."""
    checkpoint: str = "last"
    """Which of the run's adapters: last, best (on the tuning set during training), or the step of a kept one."""
    env: str | None = None
    """Another environment than the run's has its own step limit, and the run's frame count and image size."""
    episodes: int = positive(200, maximum=EVAL_SET_STRIDE)
    """Held-out episodes per environment, and at most as many as it has held-out tasks."""
    seed: int = non_negative(0, maximum=999)
    """The set of held-out episodes. Report on set 0, and tune on another."""
    blind: bool = False
    """Replace every frame with a black one."""
    other_frames: bool = False
    """Show the frames of another episode, in which the same actions are taken."""
    redrawn: bool = False
    """Change only the appearance: MiniWorld's random textures, colours, light and camera."""
    greedy: bool = False
    """Take the most likely token instead of sampling at the training temperature."""
    json: bool = False
    """Print one JSON object, with every episode's outcome, and nothing else."""
    save_episodes: str | None = None
    """Write each episode's replies and frames into this new directory."""
    video: str | None = None
    """Write the first episodes, captioned with reply, action and reward, to this new .gif, .webp or .mp4 file."""
    video_episodes: int = positive(4)
    """Episodes per environment in that video."""
    config: str = ""
    """Presets or YAML files, if no run directory is named."""
    model: str | None = None
    """The base model, by name or directory."""
    num_envs: int | None = None
    """Episodes run at once. It does not change which are run."""
    max_episode_steps: int | None = None
    """Step limit of an episode."""
    frames: int | None = None
    """Frames in a prompt."""
    image_size: int | None = None
    """Pixels a side."""
    alfworld_data: str | None = None
    """The directory that contains json_2.1.1. Like the next three, it may name other data than the run's."""
    webshop_data: str | None = None
    """The directory of WebShop's files."""
    svg_data: str | None = None
    """A directory of target images."""
    navigation_data: str | None = None
    """A JSON file of tasks."""
    device: Device = "auto"
    """auto: CUDA if it is available."""
    sampler: SamplerName = "auto"
    """auto: vLLM on a GPU, if it is installed and passes its start-up checks."""
    harness: tyro.conf.OmitArgPrefixes[HarnessConfig] = field(default_factory=HarnessConfig)

    @property
    def uses_model(self) -> bool:
        return self.policy in ("trained", "base")

    @property
    def control(self) -> Control | None:
        if self.other_frames:
            return "other_frames"
        return "redrawn" if self.redrawn else None

    def validate(self) -> None:
        check_types_and_bounds(self)
        if self.blind + self.other_frames + self.redrawn > 1:
            raise UsageError("--blind, --other-frames and --redrawn are separate controls; choose one.")
        if self.run and self.config:
            raise UsageError("a run directory has its own settings; leave out --config.")
        if not self.run and (self.policy == "trained" or self.script):
            raise UsageError("name a run directory, or choose --policy base, random or expert without --script.")
        if self.save_episodes and Path(self.save_episodes).exists():
            raise UsageError(f"{self.save_episodes} exists; name a new directory for --save-episodes.")
        if self.video is not None:
            check_video_path(self.video)


def evaluate(options: EvalConfig) -> dict[str, Any]:
    """Return the scores, and save them in the run directory. A mixture has each environment's under `worlds`."""
    spec = make_agent_spec(options)
    config = spec.config
    prompt_builder = spec.make_prompt_builder(config)
    env_names = list(dict.fromkeys(config.env_names))
    adapter_step = get_adapter_step(options)
    if options.run:
        check_task_data(options.run, config, ignored_settings=get_overrides(options))

    outcomes = []
    video_episodes = []
    scores_by_env = {}
    with ExitStack() as resources:
        env_pools = []
        seeds_by_env = {}
        for env_name in env_names:
            env_pool = make_env_pool(
                replace(config, env=env_name),
                options.policy,
                control=options.control,
                include_state=spec.has_custom_prompts or spec.loader.needs_state(config),
            )
            env_pools.append(resources.enter_context(env_pool))
            seeds_by_env[env_name] = select_seeds(options, env_name, env_pool)
        task_data_digests = get_task_data_digests(config)
        agent = resources.enter_context(open_agent(options, spec, prompt_builder))

        for env_number, (env_name, env_pool) in enumerate(zip(env_names, env_pools, strict=True), start=1):
            frame_recording: FrameRecording = "all" if options.save_episodes else "none"
            collector = make_collector(config, env_pool, agent, prompt_builder, options.blind, frame_recording)
            file_prefix = f"{env_number}-" if len(env_names) > 1 else ""
            env_outcomes, episodes = run_episodes(options, spec, collector, seeds_by_env[env_name], file_prefix)
            check_prompts_fit(config, env_name, env_outcomes)
            outcomes += env_outcomes
            video_episodes += episodes
            scores_by_env[env_name] = {
                "tasks": env_outcomes[0].get("tasks"),
                "max_episode_steps": env_pool.max_episode_steps[0],
                **compute_scores(env_outcomes),
                "kinds": compute_scores_by_kind(env_outcomes),
            }

    result = {
        "env": config.env,
        "policy": options.policy,
        "model": config.model if options.uses_model else None,
        "step": adapter_step,
        **{name: getattr(options, name) for name in ("seed", "blind", "other_frames", "redrawn", "greedy")},
        "frames": getattr(config, "frames", 1),
        "image_size": config.image_size,
        "task_data": task_data_digests,
        **(scores_by_env.get(config.env) or {**compute_scores(outcomes), "worlds": scores_by_env}),
        "restarts": sum(env_pool.restart_count for env_pool in env_pools),
        "outcomes": outcomes,
    }
    if options.run:
        save_score(Path(options.run), result)
    if options.video:
        with VideoWriter(options.video) as video:
            for episode in video_episodes:
                video.add_episode(episode)
    return result


def make_agent_spec(options: EvalConfig) -> AgentSpec:
    """Return the run's or the presets' agent, with the overrides in `options` applied to its resolved config."""
    options.validate()
    if options.run:
        spec = load_agent_spec(options.run, options.script, needs_prompts=options.uses_model)
        sources = [options.run]
        if options.env is None:
            check_env_modules(options.run, spec.config.env_names)
    else:
        loader = get_agent_loader("imitate")  # its settings include every reply format that a preset may name
        preset_config, sources = merge_presets(loader.config_class, {"config": options.config} | get_overrides(options))
        spec = AgentSpec(preset_config, loader, loader.make_prompt_builder)
    if options.policy == "base" and not spec.loader.has_text_policy:
        raise UsageError(f"before training, the policy of {options.run} is uniform. Use --policy random.")

    config = spec.config
    changes: dict[str, Any] = {}
    if options.run and options.env and not is_trained_on(config, options.env):
        changes = dict.fromkeys(("max_episode_steps", "max_answer_tokens"))  # None: the other environment's default
        if options.frames is None:
            changes["frames"] = get_trained_frame_count(spec)
    changes |= get_overrides(options)
    config = resolve_config(replace(config, **{name: changes[name] for name in changes if hasattr(config, name)}))
    print(f"Settings: {' + '.join(sources)} + flags ({config.env}, {options.policy} policy)", file=sys.stderr)
    return replace(spec, config=replace(config, num_envs=min(config.num_envs, options.episodes)))


def get_adapter_step(options: EvalConfig) -> int | None:
    if not (options.run and options.policy == "trained"):
        return None
    step = read_adapter_step(Path(options.run), options.checkpoint)
    if step == 0:
        raise UsageError(f"{options.run} was saved at step 0, before any training. Resume it, or use --policy base.")
    return step


def get_trained_frame_count(spec: AgentSpec) -> int:
    frame_counts = spec.make_prompt_builder(resolve_config(spec.config)).frame_counts
    if len(set(frame_counts.values())) > 1:
        raise UsageError(f"the run was trained with several frame counts, {dict(frame_counts)}; choose with --frames.")
    return next(iter(frame_counts.values()))


def get_overrides(options: EvalConfig) -> dict[str, Any]:
    return {name: getattr(options, name) for name in OVERRIDES if getattr(options, name) is not None}


def is_trained_on(config: BaseConfig, env: str) -> bool:
    return set(resolve_env_names(replace(config, env=env))) <= set(config.env_names)


def open_agent(options: EvalConfig, spec: AgentSpec, prompt_builder: PromptBuilder) -> AbstractContextManager[Agent]:
    if not options.uses_model:
        return nullcontext(partial(get_scripted_replies, prompt_builder.reply_format))
    run_directory = Path(options.run) if options.run and options.policy == "trained" else None
    return spec.loader.open_agent(spec.config, prompt_builder, run_directory, options.greedy, options.checkpoint)


def get_scripted_replies(
    reply_format: ReplyFormat, episodes: Sequence[Episode], rngs: Sequence[np.random.Generator]
) -> list[ScriptedReply]:
    """An agent that takes the environment's scripted action, or else a uniformly random one."""
    replies = []
    for episode, rng in zip(episodes, rngs, strict=True):
        actions = episode.observation.actions or ("",)
        action = episode.observation.scripted_action or actions[rng.integers(len(actions))]
        replies.append(ScriptedReply(reply_format.format_reply(action)))
    return replies


def select_seeds(options: EvalConfig, env_name: str, env_pool: EnvPool) -> range:
    if options.other_frames and get_task_count(env_pool.limits_by_name[env_name], options.seed) == 1:
        raise UsageError(f"--other-frames needs two tasks, and set {options.seed} of {env_name} has one. Use --blind.")
    return get_held_out_seeds(env_pool, options.seed, options.episodes)


def run_episodes(
    options: EvalConfig, spec: AgentSpec, collector: Collector, seeds: range, file_prefix: str
) -> tuple[list[dict[str, Any]], list[Episode]]:
    """Return the outcome of each held-out episode of one environment, and the video's episodes, ordered by seed."""
    video_seeds = seeds[: options.video_episodes] if options.video else range(0)
    episodes = collector.iterate_episodes(seeds, recorded_seeds=video_seeds)
    outcomes = []
    video_episodes = []
    for episode in tqdm(episodes, total=len(seeds), unit="episode", leave=False, disable=None):
        if episode.seed in video_seeds:
            video_episodes.append(episode)
        outcome = summarize_episode(episode)
        grade = spec.loader.grade_episode(spec.config, episode)
        if grade:
            outcome["f1"] = grade.f1
        outcomes.append(outcome)
        if options.save_episodes:
            path_stem = Path(options.save_episodes, f"{file_prefix}{episode.seed}")
            write_episode(path_stem, episode, grade.annotations if grade else None)
    outcomes.sort(key=lambda outcome: outcome["seed"])
    video_episodes.sort(key=lambda episode: episode.seed)
    return outcomes, video_episodes


def check_prompts_fit(config: BaseConfig, env_name: str, outcomes: Sequence[dict[str, Any]]) -> None:
    """Raise `RunError` if the model gave no reply at all, because the score would not measure the policy."""
    if all(outcome.get("overlong_prompt") and outcome["steps"] == 0 for outcome in outcomes):
        raise RunError(
            f"no prompt of {env_name} fits the context of --model {config.model}, so there is no score. "
            f"Lower --image-size ({config.image_size}) or --frames, or shorten the environment's text."
        )


def run_harness(options: EvalConfig) -> None:
    from vldac_lib.harnesses.runner import compare_models, describe_comparison

    default_options = EvalConfig()
    for name, value in vars(options).items():
        if name not in HARNESS_OPTIONS and value != getattr(default_options, name):
            raise UsageError(f"{get_flag(name)} is for environments; a harness takes its settings in --harness-args.")
    model_name = options.model or ""
    result = compare_models(
        options.harness, options.run, options.seed, options.blind, options.sampler, options.checkpoint, model_name
    )
    print(json.dumps(result) if options.json else describe_comparison(result))


def main(argv: Sequence[str] | None = None) -> None:
    options = tyro.cli(EvalConfig, args=argv)
    if options.harness != HarnessConfig():
        run_harness(options)
        return
    result = evaluate(options)
    if options.json:
        print(json.dumps(result))
    else:
        print("\n".join(describe_scores(f"{result['env']}, {options.policy} policy", result)))


if __name__ == "__main__":
    run_command(main)
