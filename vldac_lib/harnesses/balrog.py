"""BALROG, which scores an agent's progression in six games. Both models run the same seeds, one per round."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from vldac_lib.envs import EVAL_SEED_START, EVAL_SET_STRIDE
from vldac_lib.errors import RunError, UsageError
from vldac_lib.harnesses.base import find_harness_python, run_check_command, split_harness_args
from vldac_lib.harnesses.config import HarnessConfig
from vldac_lib.intervals import compute_t_half_width

# BALROG imports a game's module only when its first episode starts.
GAME_MODULES = {
    "babyai": "balrog.environments.babyai_text.babyai_env",
    "babaisai": "balrog.environments.babaisai.babaisai_env",
    "textworld": "balrog.environments.textworld.textworld_env",
    "crafter": "balrog.environments.crafter.crafter_env",
    "nle": "balrog.environments.nle.nle_env",
    "minihack": "balrog.environments.minihack.minihack_env",
}
GAMES = tuple(GAME_MODULES)
MAX_ROUNDS = 1000
MAX_SEED = 999


class EpisodeKey(NamedTuple):
    game: str
    seed: str
    task: str


class ScorePair(NamedTuple):
    base: float
    tuned: float


class BalrogHarness:
    """
    Args:
        seed: Selects the set of held-out episode seeds.
        blind: Have BALROG send frames even without `config.images`. The proxy replaces them with black ones.
    """

    name = "balrog"

    def __init__(self, config: HarnessConfig, seed: int, blind: bool) -> None:
        self.working_directory = Path(config.balrog).expanduser()
        if not (self.working_directory / "balrog" / "evaluator.py").is_file():
            raise UsageError(f"--balrog {config.balrog} is no checkout of github.com/balrog-ai/BALROG.")
        if not 1 <= config.rounds <= MAX_ROUNDS:
            raise UsageError(f"--rounds is {config.rounds}; it must be from 1 to {MAX_ROUNDS}.")
        if not 0 <= seed <= MAX_SEED:
            raise UsageError(f"--seed is {seed}; it must be from 0 to {MAX_SEED}.")
        self.python = find_harness_python(config, "hydra", self.working_directory)

        first_seed = EVAL_SEED_START + seed * EVAL_SET_STRIDE
        self.episode_seeds = range(first_seed, first_seed + config.rounds)
        image_count = 1 if config.images or blind else 0
        self.overrides = [f"agent.type={config.agent}", f"agent.max_image_history={image_count}"]
        self.overrides += [f"eval.num_episodes.{game}=1" for game in GAMES]
        self.overrides += split_harness_args(config)

    def check_tasks(self) -> None:
        games = list(GAMES)
        for override in self.overrides:
            key, _, value = override.partition("=")
            if key.lstrip("+") == "envs.names":
                games = value.strip("'\"").split("-")
        for game in games:
            if game not in GAMES:
                raise UsageError(f"envs.names in --harness-args has {game!r}; BALROG has {', '.join(GAMES)}.")
        modules = ["balrog.agents", "balrog.evaluator", *(GAME_MODULES[game] for game in games)]
        command = [self.python, "-c", f"import {', '.join(modules)}"]
        run_check_command(command, f"--balrog {self.working_directory} ({', '.join(games)})", self.working_directory)

    def build_commands(self, base_url: str, output_directory: Path) -> list[list[str]]:
        """Return one command per seed, because BALROG uses a given seed for every episode of a task."""
        commands = []
        for seed in self.episode_seeds:
            quoted_directory = json.dumps(str(output_directory / str(seed)), ensure_ascii=False)
            command = [
                self.python,
                "eval.py",
                "client.client_name=vllm",
                "client.model_id=served",
                f"client.base_url={base_url}",
                f"envs.env_kwargs.seed={seed}",
                f"envs.crafter_kwargs.seed={seed}",
                f"eval.output_dir={quoted_directory}",
            ]
            commands.append(command + self.overrides)
        return commands

    @staticmethod
    def compute_metrics(output_directory: Path) -> dict[str, dict[str, Any]]:
        """Return progression in percent, per game and `overall`. As in BALROG, that is the mean of the games' means."""
        base_scores = _read_episode_scores(output_directory / "base")
        tuned_scores = _read_episode_scores(output_directory / "tuned")
        # BALROG's workers log an error and continue, which would leave a game out of the mean.
        for log_path in output_directory.glob("*/*/*/eval.log"):
            if "Error in task" in log_path.read_text(errors="replace"):
                raise RunError(f"BALROG could not run every task. See {log_path}.")
        if not base_scores or base_scores.keys() != tuned_scores.keys():
            raise RunError(f"BALROG could not run every task. See {output_directory}.")

        task_pairs: dict[tuple[str, str], list[ScorePair]] = defaultdict(list)  # by game and seed
        for key in sorted(base_scores):
            task_pairs[key.game, key.seed].append(ScorePair(base_scores[key], tuned_scores[key]))
        round_pairs: dict[str, list[ScorePair]] = defaultdict(list)  # by game, with one pair per seed
        for (game, _), pairs in task_pairs.items():
            round_pairs[game].append(_average_pairs(pairs))
        game_pairs_by_round = zip(*round_pairs.values(), strict=True)
        round_pairs["overall"] = [_average_pairs(game_pairs) for game_pairs in game_pairs_by_round]
        return {game: _summarize_pairs(pairs) for game, pairs in round_pairs.items()}


def _read_episode_scores(variant_directory: Path) -> dict[EpisodeKey, float]:
    """Return each episode's progression in percent. BALROG writes a CSV file at its start, and JSON at its end."""
    scores = {}
    for trajectory_path in variant_directory.glob("*/*/*/**/*_run_*.csv"):
        result_path = trajectory_path.with_suffix(".json")
        if not result_path.exists():
            raise RunError(f"BALROG did not finish the episode {trajectory_path}; eval.log above it has the cause.")
        seed, _, game, *task_parts = result_path.relative_to(variant_directory).parts
        progression = json.loads(result_path.read_text()).get("progression", 0.0)
        scores[EpisodeKey(game, seed, "/".join(task_parts))] = 100 * progression
    return scores


def _average_pairs(pairs: Sequence[ScorePair]) -> ScorePair:
    return ScorePair(base=fmean(pair.base for pair in pairs), tuned=fmean(pair.tuned for pair in pairs))


def _summarize_pairs(pairs: Sequence[ScorePair]) -> dict[str, Any]:
    """Return both means, and Student's 95% interval for their difference if there are two or more `pairs`."""
    means = _average_pairs(pairs)
    difference = means.tuned - means.base
    interval = None
    if len(pairs) > 1:
        half_width = compute_t_half_width([pair.tuned - pair.base for pair in pairs])
        interval = [difference - half_width, difference + half_width]
    return {"base": means.base, "tuned": means.tuned, "difference": difference, "ci95": interval, "pairs": len(pairs)}
