"""Groups of episodes that share a seed, for methods that compare returns instead of learning values."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev

from vldac_lib.distributed import ProcessGroup
from vldac_lib.errors import UsageError
from vldac_lib.rollout import Episode


def check_group_size(group_size: int, num_envs: int, mixture_size: int) -> None:
    if group_size >= 2 and num_envs % (group_size * mixture_size) == 0:
        return
    mixture_clause = f" times the {mixture_size} environments in --env" if mixture_size > 1 else ""
    raise UsageError(
        f"--group-size is {group_size}; it must be 2 or more, and --num-envs ({num_envs}) "
        f"a multiple of it{mixture_clause}."
    )


def gather_group_returns(
    episodes: Sequence[Episode], returns: Sequence[float], process_group: ProcessGroup
) -> list[list[float]]:
    """Return, for each of this rank's `episodes`, the `returns` of its whole group on all ranks."""
    keys = [(episode.env_name, episode.seed) for episode in episodes]
    returns_by_group = defaultdict(list)
    for key, episode_return in process_group.gather_items(zip(keys, returns, strict=True)):
        returns_by_group[key].append(episode_return)
    return [returns_by_group[key] for key in keys]


def compute_grpo_advantage(episode_return: float, group_returns: Sequence[float], eps: float) -> float:
    """Return `episode_return` standardized within its group, or 0 if the group's returns do not vary."""
    std = stdev(group_returns) if len(group_returns) > 1 else 0.0
    if std == 0:
        return 0.0
    return (episode_return - fmean(group_returns)) / (std + eps)
