"""ALFWorld with images, in AI2-THOR. It follows the alfworld package's source and is tested only against a mock."""

import os
import random
import sys
from typing import Any

import numpy as np

from vldac_lib.errors import UsageError
from vldac_lib.simulators.alfworld import games
from vldac_lib.simulators.base import BaseEnv, require_extra
from vldac_lib.simulators.unity import check_ai2thor_version, select_x_screen

IMAGE_SIZE = 300
EVAL_SPLIT = "valid_seen"
INSTALL_COMMAND = 'pip install "alfworld[vis]"'
SIMULATOR_CONFIG = {
    "dataset": {"data_path": "", "num_train_games": -1},  # unused: `_reset_state` selects the game from the seed
    "env": {
        "task_types": [1, 2, 3, 4, 5, 6],
        "goal_desc_human_anns_prob": 0.0,
        "thor": {
            "screen_height": IMAGE_SIZE,
            "screen_width": IMAGE_SIZE,
            "smooth_nav": False,
            "save_frames_to_disk": False,
            "save_frames_path": "",
        },
    },
    "controller": {"type": "oracle", "load_receps": True, "debug": False},
    "general": {"training_method": "dagger"},
    "dagger": {"training": {"max_nb_steps_per_episode": sys.maxsize}},  # the simulator ignores actions past this limit
}


def start_simulator() -> Any:
    """Start Unity, and return an `AlfredThorEnv` with a batch size of 1."""
    check_ai2thor_version("alfworld-thor", 2, INSTALL_COMMAND)
    select_x_screen()
    with require_extra(INSTALL_COMMAND):
        from alfworld.agents.environment import get_environment

        # Only the "train" mode reports the expert's action, and accepts a `json_file_list` of one game.
        simulator_class = get_environment("AlfredThorEnv")
        return simulator_class(SIMULATOR_CONFIG, "train").init_env(1)


class AlfWorldThor(BaseEnv):
    """An official game, observed as the text feedback and an image of shape [IMAGE_SIZE, IMAGE_SIZE, 3]."""

    def __init__(self, data_path: str = "") -> None:
        super().__init__((IMAGE_SIZE, IMAGE_SIZE), has_text=True)
        games_directory = games.find_games_directory(data_path)
        if games_directory is None:
            raise UsageError(games.MISSING_GAMES_MESSAGE)
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            raise UsageError("AI2-THOR needs an X display with GLX. Start an X server and set DISPLAY.")
        self.games_directory = games_directory
        self.held_out_tasks = len(games.list_games(games_directory / EVAL_SPLIT))
        self.tuning_tasks = len(games.list_tuning_games(games_directory))
        self.simulator = start_simulator()

    def _reset_state(self) -> None:
        game_path, self.tasks_label = games.select_game(
            self.games_directory, EVAL_SPLIT, self.eval_index, self._sample_choice
        )
        self.task_type = games.get_task_type(game_path)
        self.simulator.json_file_list = [str(game_path.with_name("traj_data.json"))]
        # The simulator samples the task's template with the global generator.
        random.seed(int(self.np_random.integers(2**32)))
        texts, infos = self.simulator.reset()
        self.task, self.text = games.parse_intro(texts[0])
        self._read_infos(infos)

    def _apply_action(self, action: str) -> tuple[float, bool]:
        """Reward success with 1, plus the change in the fraction of goal conditions that are met.

        The simulator has no reward of its own. Rewarding the change means that an idle step earns nothing.
        """
        previous_progress = self.goal_progress
        texts, _, _, infos = self.simulator.step([action])
        self.text = texts[0]
        self._read_infos(infos)
        reward = float(self.success) + self.goal_progress - previous_progress
        return reward, self.success

    def _read_infos(self, infos: dict[str, list]) -> None:
        """Store the simulator's `infos`, in which each value is a batch of one."""
        self.actions = infos["admissible_commands"][0]
        self.success = bool(infos["won"][0])
        self.goal_progress = float(infos["goal_condition_success_rate"][0])
        self.expert_plan = infos["extra.expert_plan"][0]

    def _get_observation(self) -> tuple[dict, dict]:
        bgr_image = self.simulator.get_frames()[0]
        rgb_image = np.ascontiguousarray(bgr_image[:, :, ::-1])
        info = {"state": {"goal_conditions_met": self.goal_progress}, "kind": self.task_type, "tasks": self.tasks_label}
        return {"image": rgb_image, "text": self.text}, info

    def expert_action(self) -> str:
        return self.expert_plan[0]

    def close(self) -> None:
        self.simulator.close()
