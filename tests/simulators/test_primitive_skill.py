"""PrimitiveSkill on the real ManiSkill."""

import math

import pytest

from vldac_lib.envs import make_env

pytestmark = pytest.mark.slow


def parse_skills(action):
    # Imported here because the package imports ManiSkill, which the fast tests must be collected without.
    from vldac_lib.simulators.primitive_skill import skills

    return skills.parse_skills(action)


def test_parser_ignores_case_and_whitespace():
    expected = [("pick", [(1, -2, 30)]), ("push", [(0, 0, 20), (5, 5, 20)])]
    assert parse_skills("Pick(1, -2, 30) | push(0,0,20,5,5,20)") == expected


@pytest.mark.parametrize(
    "action",
    [
        pytest.param("pick(1,2)", id="too few coordinates"),
        pytest.param("pick(1,2,30,4,5,60)", id="too many coordinates"),
        pytest.param("pick(1,2,0)", id="outside the limits"),
        pytest.param("pick(1,2,30)|", id="empty second skill"),
        pytest.param("pick(1,2,30)|pick(1,2,30)|pick(1,2,30)", id="three skills"),
    ],
)
def test_parser_rejects_the_whole_action_if_any_part_is_invalid(action):
    assert parse_skills(action) == []


def test_stack_rewards_each_stage_once_and_only_in_order():
    env = make_env("primitive-skill-stack").unwrapped
    observation, info = env.reset(seed=0)
    red = info["state"]["red cube"]
    purple = info["state"]["purple cube"]
    green_x, green_y, _ = info["state"]["green cube"]
    assert "({},{},{})".format(*red) in observation["text"]
    assert "red" not in observation["text"]

    def execute_skill(name, x, y, z):
        _, reward, terminated, _, info = env.step(f"{name}({x},{y},{z})")
        return round(reward, 1), terminated, info["state"]["held"]

    # The purple cube is not rewarded before the red cube is stacked.
    assert execute_skill("pick", *purple) == (-0.1, False, "purple cube")
    assert execute_skill("place", *purple) == (-0.1, False, None)
    # Only the first pick of the red cube is rewarded.
    assert execute_skill("pick", *red) == (1.9, False, "red cube")
    assert execute_skill("place", *red) == (-0.1, False, None)
    assert execute_skill("pick", *red) == (-0.1, False, "red cube")

    assert execute_skill("place", green_x, green_y, 62) == (1.9, False, None)
    assert execute_skill("pick", *purple) == (1.9, False, "purple cube")
    assert execute_skill("place", green_x, green_y, 102) == (3.9, True, None)


def test_pushing_a_cube_to_its_goal_rewards_both_stages():
    env = make_env("primitive-skill-align").unwrapped
    _, info = env.reset(seed=0)
    x, y, _ = info["state"]["red cube"]
    sign = int(math.copysign(1, x))

    _, reward, _, _, info = env.step(f"push({x + 55 * sign},{y},15,{30 * sign},{y},15)")

    assert abs(info["state"]["red cube"][0]) <= 10
    assert reward == pytest.approx(3.9)


def test_closing_an_empty_drawer_is_not_rewarded():
    env = make_env("primitive-skill-drawer").unwrapped
    _, info = env.reset(seed=0)
    x, y, _ = info["state"]["drawer"]

    _, reward, _, _, info = env.step(f"push({x - 95},{y},30,{x + 41},{y},30)")

    assert info["state"]["drawer"][0] > x + 95
    assert reward == -0.1
