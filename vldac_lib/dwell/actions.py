"""Dwell's action space: one list of actions that never changes."""

from collections.abc import Sequence

from vldac_lib.env_pool import EnvPool
from vldac_lib.errors import UsageError

NO_ACTION = -1  # the index of the action before an episode's first observation
MAX_MESSAGE_CHARACTERS = 200


def get_fixed_actions(env_pool: EnvPool) -> tuple[str, ...]:
    """Reset every environment, and return the actions that all of them offer. Raise `UsageError` if they differ."""
    action_lists: list[tuple[str, ...] | None] = []
    while not action_lists:  # every worker may have crashed
        results = env_pool.reset({env_index: env_index for env_index in env_pool.env_indices})
        action_lists = [result.actions for result in results.values() if result is not None]
    expected_actions = action_lists[0] or ()
    for offered_actions in action_lists:
        check_actions(expected_actions, offered_actions)
    return tuple(dict.fromkeys(expected_actions))


def check_actions(expected_actions: Sequence[str], offered_actions: Sequence[str] | None) -> None:
    """Raise `UsageError` unless an observation's `offered_actions` are `expected_actions`, in any order."""
    if offered_actions is None:
        raise _make_error("this --env takes free text")
    if set(offered_actions) != set(expected_actions):
        offered_text = ", ".join(offered_actions)[:MAX_MESSAGE_CHARACTERS]
        expected_text = ", ".join(expected_actions)[:MAX_MESSAGE_CHARACTERS]
        raise _make_error(f"this --env offers [{offered_text}] as well as [{expected_text}]")


def _make_error(problem: str) -> UsageError:
    return UsageError(
        f"Dwell needs one fixed list of actions, and {problem}. "
        "The paper does not say how it would emit free text or coordinates. Use vldac.py or vagen.py."
    )
