"""Which files hold each environment's tasks. The trainer imports this module, so it imports no simulator."""

import os
from pathlib import Path

from vldac_lib.envs import ALFWORLD_GAMES_DIRECTORY
from vldac_lib.simulators.base import require_extra

IMAGE_SUFFIXES = (".svg", ".png", ".jpg", ".jpeg", ".webp")


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "vldac"


def list_data_files(setting: str, data_path: Path) -> list[Path]:
    """Return the files that determine the tasks, if the data setting named `setting` is `data_path`."""
    if setting == "alfworld_data":
        return _list_alfworld_files(data_path)
    if setting == "svg_data":
        return list_image_files(data_path)
    if setting == "webshop_data":
        with require_extra("install vldac's webshop extra"):
            from vldac_lib.simulators.webshop.products import find_data_files
        return find_data_files(data_path).list_paths()
    return [data_path]


def list_image_files(directory: Path) -> list[Path]:
    """Return the images under `directory`, recursively, without hidden files."""
    paths = sorted(directory.rglob("[!.]*"), key=lambda path: str(path).lower())
    return [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file()]


def _list_alfworld_files(data_root: Path) -> list[Path]:
    """Return each game and its AI2-THOR scene. Other files are omitted, because AI2-THOR writes caches beside them."""
    paths = []
    for game_path in sorted(data_root.glob(f"{ALFWORLD_GAMES_DIRECTORY}/*/*/*/game.tw-pddl")):
        paths.append(game_path)
        scene_path = game_path.with_name("traj_data.json")
        if scene_path.is_file():
            paths.append(scene_path)
    return paths
