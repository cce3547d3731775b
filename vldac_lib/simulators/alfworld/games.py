"""ALFWorld's official game files: their location, their selection, and the message that starts a game."""

import json
import random
import re
from functools import cache
from pathlib import Path
from typing import Any

from vldac_lib.envs import ALFWORLD_GAMES_DIRECTORY, EVAL_SET_STRIDE
from vldac_lib.errors import UsageError
from vldac_lib.simulators.alfworld.generator import TASK_TYPES, ChoiceSampler

DOWNLOAD_HINT = f"Run alfworld-download, and name the parent of {ALFWORLD_GAMES_DIRECTORY} with --alfworld-data"
MISSING_GAMES_MESSAGE = f"it needs the official games, and --alfworld-data names none. {DOWNLOAD_HINT}."
TUNING_SPLIT = "valid_train"
OTHER_SPLITS = ("train", "valid_seen", "valid_unseen")
SHUFFLE_SEED = 0


def find_games_directory(data_path: str) -> Path | None:
    """Return the directory that contains the splits, or None if `data_path` is empty."""
    if not data_path:
        return None
    games_directory = Path(data_path, ALFWORLD_GAMES_DIRECTORY)
    if not games_directory.is_dir():
        raise UsageError(f"--alfworld-data (or ALFWORLD_DATA) is {data_path}, which holds no games. {DOWNLOAD_HINT}.")
    return games_directory


def load_game(game_path: Path) -> dict[str, Any]:
    """Parse a `game.tw-pddl` file, which is JSON."""
    try:
        return json.loads(game_path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"{game_path} is not a readable game ({error}). Download it again.") from None


def get_task_name(game_path: Path) -> str:
    """Return `<task type>-<arguments>` from `<split>/<task type>-<arguments>/<trial>/game.tw-pddl`."""
    return game_path.parent.parent.name


def get_task_type(game_path: Path) -> str:
    return get_task_name(game_path).partition("-")[0]


@cache
def list_games(split_directory: Path) -> list[Path]:
    """Return ALFWorld's selection from a split: the solvable games of the six task types, without sliced objects.

    The order is a fixed shuffle, so that any prefix is an unbiased sample.
    """
    game_paths = []
    for game_path in sorted(split_directory.glob("*/*/game.tw-pddl")):
        if get_task_type(game_path) not in TASK_TYPES or "Sliced" in get_task_name(game_path):
            continue
        if load_game(game_path).get("solvable"):
            game_paths.append(game_path)
    return random.Random(SHUFFLE_SEED).sample(game_paths, len(game_paths))


@cache
def list_tuning_games(games_directory: Path) -> list[Path]:
    """Return the games of `TUNING_SPLIT`, without any trial that another split also has."""
    split_directory = games_directory / TUNING_SPLIT
    game_paths = []
    for game_path in list_games(split_directory):
        relative_path = game_path.relative_to(split_directory)
        if not any((games_directory / split / relative_path).exists() for split in OTHER_SPLITS):
            game_paths.append(game_path)
    return game_paths


def select_game(
    games_directory: Path, eval_split: str, eval_index: int | None, sample_choice: ChoiceSampler
) -> tuple[Path, str]:
    """Return the path of an episode's game, and the label of its split for `info["tasks"]`.

    Args:
        eval_split: Name of the split that contains the games of held-out set 0.
        eval_index: Index of a held-out episode, or None for a training episode.
        sample_choice: Samples a training game with the episode's random generator.
    """
    if eval_index is not None and eval_index >= EVAL_SET_STRIDE:
        split = TUNING_SPLIT
        game_paths = list_tuning_games(games_directory)
    else:
        split = "train" if eval_index is None else eval_split
        game_paths = list_games(games_directory / split)
    if not game_paths:
        raise UsageError(f"{games_directory / split} holds no games. {DOWNLOAD_HINT}.")
    if eval_index is None:
        game_path = sample_choice(game_paths)
    else:
        index_in_set = eval_index % EVAL_SET_STRIDE
        game_path = game_paths[index_in_set % len(game_paths)]
    return game_path, f"official {split}, {len(game_paths)} games"


def parse_intro(intro: str) -> tuple[str, str]:
    """Split a game's first message into the task and the description of the room."""
    without_banner = re.sub(r"-=.*=-", "", intro)
    room_description, _, task = without_banner.rpartition("Your task is to: ")
    return task.strip(), room_description.strip()
