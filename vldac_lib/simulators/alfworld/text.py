"""ALFWorld in text, on the TextWorld engine, with the official games if they are downloaded or else generated ones."""

from vldac_lib.errors import UsageError
from vldac_lib.simulators.alfworld import games, generator
from vldac_lib.simulators.base import BaseEnv, require_extra

# The predicates that actions can change, and that info["state"] reports.
MUTABLE_PREDICATES = {"atlocation", "inreceptacle", "holds", "opened", "isclean", "ishot", "iscool", "istoggled"}


class AlfWorld(BaseEnv):
    """A household task whose actions are the engine's admissible commands. The reward is 1 on success, and else 0.

    Args:
        split: The official split that contains the held-out games. Without a download, "valid_seen" falls back to
            generated games. None always uses generated games.
        data_path: The directory of the download, or "" if there is none.
    """

    def __init__(self, split: str | None = "valid_seen", data_path: str = "") -> None:
        super().__init__(None, has_text=True)
        self.split = split
        self.games_directory = games.find_games_directory(data_path) if split else None
        self.held_out_tasks: int | None = None
        self.tuning_tasks: int | None = None
        if self.games_directory and split:
            self.held_out_tasks = len(games.list_games(self.games_directory / split))
            self.tuning_tasks = len(games.list_tuning_games(self.games_directory))
        elif split == "valid_unseen":
            raise UsageError(games.MISSING_GAMES_MESSAGE)

        with require_extra("install vldac's alfworld extra"):
            import textworld
            from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
            from textworld.envs import PddlEnv

            # One engine serves all episodes, because each instance maps 34 MB that closing it does not free.
            self.engine = PddlEnv(textworld.EnvInfos(won=True, admissible_commands=True))
            self.simulator = AlfredDemangler(self.engine)

    def _reset_state(self) -> None:
        if self.games_directory and self.split:
            game_path, self.tasks_label = games.select_game(
                self.games_directory, self.split, self.eval_index, self._sample_choice
            )
            self.task_type = games.get_task_type(game_path)
            game = games.load_game(game_path)
        else:
            self.tasks_label = "generated households"
            self.task_type, game = generator.generate_game(self._sample_choice, held_out=self.eval_index is not None)
        self.simulator.load(game)
        self.game_state = self.simulator.reset()
        self.task, self.text = games.parse_intro(self.game_state.feedback)
        self.actions = self.game_state["admissible_commands"]
        self.expert_plan: list[str] = []

    def _apply_action(self, action: str) -> tuple[float, bool]:
        if self.expert_plan and self.expert_plan[0] == action:
            self.expert_plan = self.expert_plan[1:]
        else:
            self.expert_plan = []
        self.game_state, _, _ = self.simulator.step(action)
        self.text = self.game_state.feedback
        self.actions = self.game_state["admissible_commands"]
        self.success = self.game_state["won"]
        return float(self.success), self.success

    def _get_observation(self) -> tuple[dict, dict]:
        info = {"state": self._get_mutable_facts(), "kind": self.task_type, "tasks": self.tasks_label}
        return {"text": self.text}, info

    def _get_mutable_facts(self) -> list[tuple[str, ...]]:
        """Return the sorted facts of `MUTABLE_PREDICATES`, such as `("inreceptacle", "book 1", "desk 1")`."""
        entity_infos = self.game_state["_entity_infos"]
        facts = []
        for fact in self.game_state["_facts"]:
            if fact.name in MUTABLE_PREDICATES:
                entity_names = [entity_infos[argument.name].name.strip() for argument in fact.arguments]
                facts.append((fact.name, *entity_names))
        return sorted(facts)

    def expert_action(self) -> str:
        """Return the next action of the PDDL planner's plan, which is cached until another action is taken."""
        if not self.expert_plan:
            # Requested through EnvInfos instead, the planner would run on every step of every episode.
            self.expert_plan = self.engine._pddl_state.replan(self.game_state["_entity_infos"]) or ["look"]
        return self.expert_plan[0]
