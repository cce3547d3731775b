"""The replay buffer: every real episode, in memory and on disk."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from vldac_lib import checkpoint
from vldac_lib.dwell.actions import NO_ACTION
from vldac_lib.dwell.features import EncodedObservation
from vldac_lib.dwell.world_model import WorldModel
from vldac_lib.files import sync_file
from vldac_lib.rollout import Episode

HELD_OUT_INTERVAL = 10  # one episode in this many is held out


class ReplayStep(NamedTuple):
    """An observation, with the action and the reward that led to it. An episode's first has NO_ACTION."""

    observation: EncodedObservation
    action: int
    reward: float
    terminated: bool


ReplayEpisode = list[ReplayStep]


class ReplayBuffer:
    """Each `add_episodes` writes one file that never changes, so a checkpoint holds only the file count.

    Adding or loading episodes also extends the feature cache and the reward range of `model`.

    Attributes:
        held_out_episodes: Used only by the diagnostics and the update gate.
    """

    def __init__(self, model: WorldModel, run_directory: Path) -> None:
        self.model = model
        self.directory = run_directory / "checkpoint" / "replay"
        self.training_episodes: list[ReplayEpisode] = []
        self.held_out_episodes: list[ReplayEpisode] = []
        self._file_count = 0
        self._saved_feature_count = 0

    def add_episodes(self, episodes: Sequence[Episode]) -> list[ReplayEpisode]:
        """Encode, save and store finished `episodes`, and return them as they are stored."""
        replay_episodes = self._encode_episodes(episodes)
        self._write_file(replay_episodes)
        self._register_file(replay_episodes)
        return replay_episodes

    def _encode_episodes(self, episodes: Sequence[Episode]) -> list[ReplayEpisode]:
        observations = []
        for episode in episodes:
            results = [episode.transitions[0].observation]
            results += [transition.next_observation for transition in episode.transitions]
            observations += [
                replace(result, image=frame) for result, frame in zip(results, episode.frames, strict=True)
            ]
        encoded_observations = iter(self.model.feature_cache.encode_observations(observations))

        replay_episodes = []
        for episode in episodes:
            steps = [ReplayStep(next(encoded_observations), NO_ACTION, reward=0.0, terminated=False)]
            for transition in episode.transitions:
                action = self.model.action_names.index(transition.action)
                steps.append(ReplayStep(next(encoded_observations), action, transition.reward, transition.terminated))
            replay_episodes.append(steps)
        return replay_episodes

    def _get_next_path(self) -> Path:
        return self.directory / f"{self._file_count:06d}.pt"

    def _write_file(self, episodes: Sequence[ReplayEpisode]) -> None:
        """Save `episodes`, and the features that no earlier file holds."""
        feature_cache = self.model.feature_cache
        contents = {
            "episodes": [list(map(_serialize_step, episode)) for episode in episodes],
            "keys": feature_cache.hashes[self._saved_feature_count :],
            "features": feature_cache.features[self._saved_feature_count :],
        }
        path = self._get_next_path()
        with checkpoint.report_save_errors(self.directory):
            self.directory.mkdir(parents=True, exist_ok=True)
            torch.save(contents, path)
            sync_file(path)

    def _register_file(self, episodes: Sequence[ReplayEpisode]) -> None:
        """Store the `episodes` of the file that was just written or read."""
        for episode in episodes:
            episode_index = len(self.training_episodes) + len(self.held_out_episodes)
            if episode_index % HELD_OUT_INTERVAL == 1:  # so that two episodes fill both sets
                self.held_out_episodes.append(episode)
            else:
                self.training_episodes.append(episode)
        self.model.extend_reward_range([step.reward for episode in episodes for step in episode])
        self._file_count += 1
        self._saved_feature_count = len(self.model.feature_cache.features)

    def state_dict(self) -> int:
        return self._file_count

    def load_state_dict(self, file_count: int) -> None:
        for _ in range(file_count):
            contents = checkpoint.read_torch_file(self._get_next_path())
            self.model.feature_cache.add_features(contents["keys"], contents["features"])
            self._register_file([list(map(_deserialize_step, rows)) for rows in contents["episodes"]])


def _serialize_step(step: ReplayStep) -> tuple:
    """Return a plain tuple, which `torch.load` accepts with `weights_only`."""
    return (*step.observation, step.action, step.reward, step.terminated)


def _deserialize_step(row: tuple) -> ReplayStep:
    feature_indices, task, text, action, reward, terminated = row
    return ReplayStep(EncodedObservation(feature_indices, task, text), action, reward, terminated)
