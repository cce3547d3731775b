"""The data of the report's episode viewer, from the files that `episode_files.write_episode` saves."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageSequence

from vldac_lib.reporting.records import read_json
from vldac_lib.run_directory import FRAME_MILLISECONDS

MAX_EPISODES = 6  # per run
MAX_TURNS = 200  # per episode
MAX_FRAME_PIXELS = 320  # a side


def encode_data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def load_viewer_episodes(run_directory: Path) -> list[dict[str, Any]]:
    """Return saved episodes, evenly spaced over the run. Each has `frames`, one data URL per turn."""
    paths = sorted(run_directory.glob("episodes/*.json"))
    episodes = []
    for index in np.linspace(0, len(paths) - 1, min(len(paths), MAX_EPISODES)):
        path = paths[round(index)]
        episode = read_json(path)
        episode["name"] = f"{run_directory}, {path.stem}"
        episode["turn_count"] = len(episode["turns"])
        episode["turns"] = episode["turns"][:MAX_TURNS]
        episode["frames"] = _load_frames(path.with_suffix(".png"), len(episode["turns"]))
        episodes.append(episode)
    return episodes


def _load_frames(animation_path: Path, turn_count: int) -> list[str]:
    """Return the frames of the first `turn_count` turns. A text-only environment has no animation."""
    if not animation_path.exists():
        return []
    frames: list[str] = []
    with Image.open(animation_path) as animation:
        for frame in ImageSequence.Iterator(animation):
            # Pillow merges equal consecutive frames into a longer one, and writes a still image if all are equal.
            repeat_count = round(frame.info.get("duration", 0) / FRAME_MILLISECONDS) or turn_count
            frames += [_encode_frame(frame)] * repeat_count
            if len(frames) >= turn_count:
                break
    return frames[:turn_count]


def _encode_frame(frame: Image.Image) -> str:
    thumbnail = frame.convert("RGB")
    thumbnail.thumbnail((MAX_FRAME_PIXELS, MAX_FRAME_PIXELS))
    buffer = io.BytesIO()
    thumbnail.save(buffer, "jpeg", quality=85)
    return encode_data_url("image/jpeg", buffer.getvalue())
