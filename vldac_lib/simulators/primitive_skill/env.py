"""The PrimitiveSkill environment: rewards, observations and scripted policies."""

from vldac_lib.errors import UsageError
from vldac_lib.simulators.base import BaseEnv
from vldac_lib.simulators.primitive_skill.controller import ArmController
from vldac_lib.simulators.primitive_skill.scene import IMAGE_SIZE, TabletopScene
from vldac_lib.simulators.primitive_skill.skills import (
    ACTION_RULES,
    AXIS_LIMITS,
    MAX_SKILLS_PER_ACTION,
    SKILL_POINT_COUNTS,
    Point,
    Skill,
    format_skills,
    parse_skills,
)
from vldac_lib.simulators.primitive_skill.tasks import (
    DRAWER_HALF_DEPTH,
    INSTRUCTIONS,
    Goal,
    count_completed_stages,
    get_pending_goals,
    sample_layout,
)
from vldac_lib.simulators.primitive_skill.vulkan import INSTALL_HINT

STAGE_SCORE = 2.0
SUCCESS_SCORE = 10.0
SKILL_COST = 0.1

EXPERT_RELEASE_HEIGHT = 3  # above the goal
EXPERT_PUSH_HEIGHT = 30
EXPERT_PUSH_START_GAP = 40  # from the gripper's center to the drawer's interior, before and after the push
EXPERT_PUSH_END_GAP = 14


class PrimitiveSkill(BaseEnv):
    """The reward is the increase in the episode's best score, minus `SKILL_COST` for each executed skill.

    The score is `STAGE_SCORE` for each completed stage, or `SUCCESS_SCORE` once both goals are reached.

    Args:
        kinds: Keys of `INSTRUCTIONS`. Training episodes sample one, and held-out episodes cycle through them.
    """

    def __init__(self, kinds: tuple[str, ...] = tuple(INSTRUCTIONS)) -> None:
        super().__init__((IMAGE_SIZE, IMAGE_SIZE), has_text=True)
        self.kinds = kinds
        try:
            self.sim = TabletopScene()
            self.sim.render()
        except RuntimeError as error:
            raise UsageError(f"ManiSkill found no working Vulkan driver ({error}). {INSTALL_HINT}") from None

    def _reset_state(self) -> None:
        if self.eval_index is None:
            self.kind = self._sample_choice(self.kinds)
        else:
            self.kind = self.kinds[self.eval_index % len(self.kinds)]
        # The rules come first, so that they are in the prefix that all prompts of a batch share.
        self.task = f"{ACTION_RULES} {INSTRUCTIONS[self.kind]}"
        self.sim.layout = sample_layout(self.kind, self.np_random)
        self.sim.reset(seed=0)
        self.controller = ArmController(self.sim)
        self.best_score = 0.0
        self._move_home_and_render()

    def _apply_action(self, action: str) -> tuple[float, bool]:
        skills = parse_skills(action)
        if not skills:
            return 0.0, False
        previous_best_score = self.best_score
        cost = 0.0
        for skill in skills:
            self.controller.execute_skill(skill)
            cost += SKILL_COST
            self._update_score()
            if self.success:
                break
        self._move_home_and_render()
        return self.best_score - previous_best_score - cost, self.success

    def _update_score(self) -> None:
        pending_goals = self._get_pending_goals()
        self.success = not pending_goals
        if self.success:
            self.best_score = SUCCESS_SCORE
        else:
            stage_count = count_completed_stages(self.kind, pending_goals, self.sim.get_held_object())
            self.best_score = max(self.best_score, STAGE_SCORE * stage_count)

    def _get_pending_goals(self) -> list[Goal]:
        positions = self.sim.get_object_positions()
        return get_pending_goals(self.kind, self.sim.layout, positions, self.sim.get_held_object())

    def _move_home_and_render(self) -> None:
        self.controller.move_home()
        self.image = self.sim.render()[0].cpu().numpy()

    def _get_observation(self) -> tuple[dict, dict]:
        positions = self.sim.get_object_positions()
        # Sorted and unnamed, so that only the image shows which object is at which position.
        positions_text = ", ".join(f"({x},{y},{z})" for x, y, z in sorted(positions.values()))
        observation = {"image": self.image.copy(), "text": f"Things are at {positions_text}."}
        state: dict[str, object] = {name: list(position) for name, position in positions.items()}
        state["held"] = self.sim.get_held_object()
        return observation, {"state": state, "kind": self.kind}

    def expert_action(self) -> str:
        goal = self._get_pending_goals()[0]
        position = self.sim.get_object_positions()[goal.object_name]
        target_x, target_y, target_z = goal.target
        if goal.object_name == "drawer":
            start_x = position[0] - DRAWER_HALF_DEPTH - EXPERT_PUSH_START_GAP
            end_x = target_x - DRAWER_HALF_DEPTH - EXPERT_PUSH_END_GAP
            points = [(start_x, target_y, EXPERT_PUSH_HEIGHT), (end_x, target_y, EXPERT_PUSH_HEIGHT)]
            return format_skills([Skill("push", points)])
        skills = []
        if self.sim.get_held_object() != goal.object_name:
            skills.append(Skill("pick", [position]))
        skills.append(Skill("place", [(target_x, target_y, target_z + EXPERT_RELEASE_HEIGHT)]))
        return format_skills(skills)

    def random_action(self) -> str:
        skills = []
        for _ in range(MAX_SKILLS_PER_ACTION):
            name = self._sample_choice(tuple(SKILL_POINT_COUNTS))
            points = [self._sample_point() for _ in range(SKILL_POINT_COUNTS[name])]
            skills.append(Skill(name, points))
        return format_skills(skills)

    def _sample_point(self) -> Point:
        x, y, z = (int(self.np_random.integers(low, high + 1)) for low, high in AXIS_LIMITS.values())
        return x, y, z

    def close(self) -> None:
        self.sim.close()
