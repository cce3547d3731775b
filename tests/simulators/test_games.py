"""The rules of the card and grid games against worked examples, and their held-out splits."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

from vldac_lib.envs import EVAL_SEED_START, make_env
from vldac_lib.simulators.blackjack_strategy import CARD_VALUES, compute_action_values, get_best_total
from vldac_lib.simulators.deck import ACE, Card
from vldac_lib.simulators.formulas import evaluate_formula, find_formula
from vldac_lib.simulators.sokoban import INTERIOR_CELLS, Level

MALFORMED_FORMULAS = ("2 4", "10 * * 10", "9 / / 2", "1 / ( 2 - 2 )", "( )", "2 ( 3 )", "", "1 +")
OPEN_LEVEL = Level(floor=tuple(INTERIOR_CELLS), target=(2, 4), box=(2, 2), player=(2, 1))


def make_env_in_state(name, **attributes):
    """Return the unwrapped environment `name`, reset and then overwritten with `attributes`."""
    env = make_env(name).unwrapped
    env.reset(seed=0)
    for attribute, value in attributes.items():
        assert hasattr(env, attribute)
        setattr(env, attribute, value)
    return env


def run_actions(env, actions):
    """Return (reward, terminated) for each of `actions`."""
    outcomes = []
    for action in actions:
        _, reward, terminated, _, _ = env.step(action)
        outcomes.append((reward, terminated))
    return outcomes


def test_numberline_rewards_the_target_and_penalizes_moving_away_or_past_the_boundary():
    env = make_env_in_state("numberline", current=1, target=2)
    assert run_actions(env, ["-", "-", "+", "+"]) == [(-1, False), (-1, False), (0, False), (1, True)]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("8 / ( 3 - 8 / 3 )", 24),  # 23.99999999999999 in floating point
        ("2 + 3 * 4", 14),
        ("1 / 3", Fraction(1, 3)),
        ("- 1 + 5", 4),
    ],
)
def test_formula_is_evaluated_exactly(formula, expected):
    assert evaluate_formula(formula.split()) == expected


@pytest.mark.parametrize("formula", MALFORMED_FORMULAS)
def test_malformed_formula_has_no_value(formula):
    assert evaluate_formula(formula.split()) is None


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        pytest.param("10 + 2 =", [(0, False)] * 3 + [(10, True)], id="correct"),
        pytest.param("10 * 2 =", [(0, False)] * 3 + [(-1, True)], id="wrong value"),
        pytest.param("10 10 + 2 =", [(0, False), (-1, False), (0, False), (0, False), (10, True)], id="reused card"),
        pytest.param("2 =", [(0, False), (-1, True)], id="unused card"),
        pytest.param("10 + + + + 2 =", [(0, False)] * 6 + [(-1, True)], id="correct but too long"),
    ],
)
def test_ezpoints_rewards_only_a_correct_formula_within_the_length_limit(actions, expected):
    env = make_env_in_state("ezpoints", cards=[Card(12, "S"), Card(2, "H")])
    assert run_actions(env, actions.split()) == expected


@pytest.mark.slow
def test_points24_solver_finds_the_566_solvable_deals():
    deals = list(itertools.combinations_with_replacement(range(1, 11), 4))
    assert len(deals) == 715
    solved_count = 0
    for deal in deals:
        formula = find_formula(deal, "+-*/", 24)
        if formula:
            solved_count += 1
            assert evaluate_formula(formula) == 24
            assert len(formula) <= 20
    assert solved_count == 566


def find_lowest_stand_total(upcard_value, has_ace):
    """Return the lowest total on which the optimal Blackjack policy stands."""
    hard_totals = range(2, 12) if has_ace else range(4, 22)
    stand_totals = []
    for hard_total in hard_totals:
        action_values = compute_action_values(hard_total, has_ace, upcard_value)
        if action_values["stand"] >= action_values["hit"]:
            stand_totals.append(get_best_total(hard_total, has_ace))
    return min(stand_totals)


@pytest.mark.parametrize(
    ("has_ace", "expected"),
    [
        (False, [17, 13, 13, 12, 12, 12, 17, 17, 17, 17]),
        (True, [19, 18, 18, 18, 18, 18, 18, 18, 19, 19]),
    ],
)
def test_blackjack_expert_follows_basic_strategy(has_ace, expected):
    stand_totals = [find_lowest_stand_total(upcard_value, has_ace) for upcard_value in range(1, 11)]
    assert stand_totals == expected


def test_blackjack_expected_returns_of_optimal_and_always_stand_policies():
    optimal_values = []
    stand_values = []
    for first_value, second_value, upcard_value in itertools.product(CARD_VALUES, repeat=3):
        has_ace = ACE in (first_value, second_value)
        action_values = compute_action_values(first_value + second_value, has_ace, upcard_value)
        optimal_values.append(max(action_values.values()))
        stand_values.append(action_values["stand"])
    assert np.mean(optimal_values) == pytest.approx(-0.047, abs=0.001)
    assert np.mean(stand_values) == pytest.approx(-0.19, abs=0.01)


def test_blackjack_observation_does_not_leak_the_face_down_card():
    """The same visible cards give the same observation and info, whichever cards the RNG deals next."""
    observations = set()
    rewards = set()
    for seed in range(20):
        env = make_env_in_state("blackjack", upcard=Card(7, "C"), hand=[Card(11, "H"), Card(8, "S")])
        env.np_random = np.random.default_rng(seed)
        observation, info = env._get_observation()
        observations.add((observation["image"].tobytes(), repr(info)))
        _, reward, _, _, _ = env.step("stand")
        rewards.add(reward)
    assert len(observations) == 1
    assert rewards == {-1, 0, 1}


def test_sokoban_wall_blocks_the_player_and_the_box():
    assert OPEN_LEVEL.apply_move("left") == OPEN_LEVEL
    box_below_wall = OPEN_LEVEL._replace(box=(1, 1))
    assert box_below_wall.apply_move("up") == box_below_wall


def test_sokoban_ignores_the_moves_after_the_solving_push():
    env = make_env_in_state("sokoban-vagen", level=OPEN_LEVEL)
    assert run_actions(env, ["right right left"]) == [(pytest.approx(10.8), True)]
    assert env.level.player == (2, 3)


def reset_with_hole_on_the_right(env):
    for seed in range(50):
        _, info = env.reset(seed=seed)
        row, column = info["state"]["player"]
        if (row, column + 1) in info["state"]["holes"]:
            return
    pytest.fail("no seed below 50 has a hole to the right of the start")


def test_frozenlake_terminates_without_success_in_a_hole():
    env = make_env("frozenlake")
    reset_with_hole_on_the_right(env)
    _, reward, terminated, truncated, info = env.step("right")
    assert (reward, terminated, truncated, info["success"]) == (0, True, False, False)


def test_frozenlake_frame_does_not_depend_on_earlier_episodes():
    env = make_env("frozenlake")
    reset_with_hole_on_the_right(env)
    env.step("right")
    actual, _ = env.reset(seed=99)
    expected, _ = make_env("frozenlake").reset(seed=99)
    assert np.array_equal(actual["image"], expected["image"])


def collect_task_contents(env, get_content, first_seed):
    contents = set()
    for seed in range(first_seed, first_seed + 300):
        _, info = env.reset(seed=seed)
        contents.add(repr(get_content(info["state"])))
    return contents


@pytest.mark.parametrize(
    ("name", "get_content"),
    [
        ("ezpoints", lambda state: sorted(state["cards"])),
        ("points24", lambda state: sorted(state["numbers"])),
        ("sokoban", lambda state: (state["floor"], state["target"])),
        ("frozenlake", lambda state: (state["holes"], state["goal"])),
    ],
)
def test_training_and_held_out_tasks_are_disjoint_by_content(name, get_content):
    env = make_env(name)
    training_tasks = collect_task_contents(env, get_content, first_seed=0)
    held_out_tasks = collect_task_contents(env, get_content, first_seed=EVAL_SEED_START)
    assert training_tasks.isdisjoint(held_out_tasks)
    assert len(held_out_tasks) > 20
