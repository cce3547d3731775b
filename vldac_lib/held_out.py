"""The sets of held-out episodes: set 0 is for reporting, and the others for tuning."""

from vldac_lib.env_pool import EnvPool
from vldac_lib.env_server import EnvLimits
from vldac_lib.envs import EVAL_SEED_START, EVAL_SET_STRIDE, get_registration
from vldac_lib.errors import UsageError

TUNING_SET = 1  # of evaluation during training

# Where an environment's tuning tasks come from, by its data setting.
TUNING_SOURCES = {
    "alfworld_data": "the valid_train split under --alfworld-data",
    "svg_data": "the subdirectory vldac-tuning of --svg-data",
    "navigation_data": "the list `tuning_tasks` in --navigation-data",
}


def get_held_out_seeds(env_pool: EnvPool, set_index: int, episode_count: int) -> range:
    """Return the seeds of at most `episode_count` episodes of a set, for a pool of one environment.

    Raises `UsageError` if a set above 0 would repeat the tasks of set 0.
    """
    ((env_name, limits),) = env_pool.limits_by_name.items()
    if set_index > 0 and not has_tuning_set(limits):
        raise UsageError(
            f"--seed is {set_index}, but {describe_missing_tuning_set(env_name)}. Use --seed 0, the test set."
        )
    first_seed = EVAL_SEED_START + set_index * EVAL_SET_STRIDE
    return range(first_seed, first_seed + min(episode_count, get_task_count(limits, set_index) or episode_count))


def get_task_count(limits: EnvLimits, set_index: int) -> int | None:
    """Return the number of tasks in a set, or None if the environment generates them."""
    return limits.held_out_task_count if set_index == 0 else limits.tuning_task_count


def has_tuning_set(limits: EnvLimits) -> bool:
    return not limits.held_out_task_count or bool(limits.tuning_task_count)


def describe_missing_tuning_set(env_name: str) -> str:
    data_setting = get_registration(env_name).data_setting
    source = TUNING_SOURCES.get(data_setting or "", "a `tuning_tasks` attribute beside `held_out_tasks`")
    return f"{env_name} has no tuning tasks apart from its test tasks (they need {source})"
