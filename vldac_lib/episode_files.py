"""An episode as a summary line, and as files for the report's viewer."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from vldac_lib.rollout import Episode
from vldac_lib.run_directory import FRAME_MILLISECONDS

Annotation = Mapping[str, Any]  # what a method knows of one step, such as its value
DEFAULT_ANNOTATION: Annotation = {"value": None, "beliefs": {}, "bonuses": {}}


def summarize_episode(episode: Episode) -> dict[str, Any]:
    return {
        "world": episode.env_name,
        "seed": episode.seed,
        **dict(episode.observation.labels),
        "success": episode.observation.success,
        "return": episode.total_reward,
        "steps": episode.step_count,
        "invalid": sum(transition.action is None for transition in episode.transitions),
        **({"overlong_prompt": True} if episode.has_overlong_prompt else {}),
    }


def get_displayed_frames(episode: Episode) -> list[Image.Image]:
    """Return the recorded frames. An observation without an image repeats the previous one."""
    frames: list[Image.Image] = []
    for image in episode.frames:
        if image is not None:
            frames.append(Image.fromarray(image))
        elif frames:
            frames.append(frames[-1])
    return frames


def write_episode(path_stem: Path, episode: Episode, annotations: Sequence[Annotation] | None = None) -> None:
    """Write STEM.json, with each prompt, reply, action, reward and annotation, and STEM.png, an animation."""
    path_stem.parent.mkdir(parents=True, exist_ok=True)
    turns = []
    for index, transition in enumerate(episode.transitions):
        turn = {
            "instruction": transition.prompt.instruction,
            "text": transition.prompt.text,
            "reply": transition.reply,
            "action": transition.action,
            "reward": transition.reward,
            "penalty": transition.penalty,
        }
        turns.append({**turn, **DEFAULT_ANNOTATION, **(annotations[index] if annotations else {})})
    path_stem.with_suffix(".json").write_text(json.dumps({**summarize_episode(episode), "turns": turns}, indent=1))

    frames = get_displayed_frames(episode)
    if frames:
        later_frames = [frame.resize(frames[0].size) for frame in frames[1:]]
        frames[0].save(
            path_stem.with_suffix(".png"), save_all=True, append_images=later_frames, duration=FRAME_MILLISECONDS
        )
