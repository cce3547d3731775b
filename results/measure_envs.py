"""Measure the environments and draw a frame of each. docs/results.md has the commands.

python results/measure_envs.py NAME...      # random and expert scores, and steps per second
python results/measure_envs.py frames       # docs/environments.png
python results/measure_envs.py shopper      # WebShop's search-then-buy baseline on its test goals
python results/measure_envs.py guesses      # the highest similarity of a blank or random drawing to an SVG target
python results/measure_envs.py catalogue    # WebShop's start-up time and memory with 100,000 generated products
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image

from vldac_lib import envs, evaluate
from vldac_lib.simulators.drawing import draw_text
from vldac_lib.simulators.webshop.generator import generate_products

RESULTS_PATH = Path(__file__).with_name("worlds.json")
FRAME_SHEET_PATH = Path(__file__).parents[1] / "docs" / "environments.png"

DEFAULT_EPISODE_COUNT = 200
EPISODE_COUNTS = {"blackjack": 10_000, "alfworld": 12, "miniworld": 50, "crafter": 20, "primitive": 40, "svg": 40}
SCORE_KEYS = ("tasks", "episodes", "success_rate", "ci95", "mean_return", "mean_steps")
TIMED_SECONDS = 3
DRAWING_COUNT = 150
PRODUCT_COUNT = 100_000

# The environments of the frame sheet, each with the number of expert steps before its frame.
SHEET_EXPERT_STEPS = {
    "miniworld-oneroom": 12,
    "numberline": 0,
    "ezpoints": 2,
    "points24": 5,
    "blackjack": 0,
    "sokoban": 0,
    "frozenlake": 0,
    "webshop": 2,
    "babyai": 0,
    "crafter": 0,
    "primitive-skill": 0,
    "svg": 0,
    "spatial": 2,
}
SHEET_COLUMNS = 5
CELL_WIDTH = 310  # pixels, like the next two
CELL_HEIGHT = 330
FRAME_WIDTH = 300

# Searches the catalogue in the directory argv[1], and prints the process's peak memory in KiB.
SEARCH_CATALOGUE_CODE = """
import sys
from pathlib import Path

from vldac_lib.simulators.webshop.catalogue import load_catalogue

load_catalogue(Path(sys.argv[1])).search_products("boots")
print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def measure_env(env_name: str) -> dict[str, Any]:
    """Return the scores of the random and the expert policy, and the environment's speed."""
    episode_count = EPISODE_COUNTS.get(env_name.partition("-")[0], DEFAULT_EPISODE_COUNT)
    result: dict[str, Any] = {}
    for policy in ("random", "expert"):
        scores = evaluate(env=env_name, config="cpu", policy=policy, episodes=episode_count, num_envs=2)
        result[policy] = {key: scores[key] for key in SCORE_KEYS}
    result["steps_per_second"] = measure_step_rate(env_name)
    return result


def measure_step_rate(env_name: str) -> float:
    """Return the steps per second of one environment in this process, under random actions and including resets."""
    env: Any = envs.make_env(env_name)
    rng = np.random.default_rng(0)
    env.reset(seed=envs.EVAL_SEED_START)  # the first reset may load assets, so it is not timed
    step_count = 0
    done = True
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < TIMED_SECONDS:
        if done:
            _, info = env.reset(seed=envs.EVAL_SEED_START + step_count)
        action = str(rng.choice(info["actions"])) if info["actions"] else env.unwrapped.random_action()
        _, _, terminated, truncated, info = env.step(action)
        step_count += 1
        done = terminated or truncated
    return step_count / (time.perf_counter() - start_time)


def measure_webshop_baseline() -> dict[str, Any]:
    """Search for the instruction, open the first result, and buy it with no option selected."""
    env: Any = envs.make_env("webshop").unwrapped
    rewards = []
    for goal_index in range(env.held_out_tasks):
        env.reset(seed=envs.EVAL_SEED_START + goal_index)
        env.step(f"search[{env.goal.text}]")
        env.step(f"click[{env.listed_products[0]['asin']}]")
        _, reward, *_ = env.step("click[buy now]")
        rewards.append(reward)
    return {
        "tasks": env.catalogue.label,
        "episodes": len(rewards),
        "mean_return": fmean(rewards),
        "success_rate": rewards.count(1) / len(rewards),
    }


def measure_svg_guesses() -> dict[str, Any]:
    """Return the highest similarity of a blank drawing to a generated target, and of two targets to each other."""
    import torch

    from vldac_lib.simulators.svg.renderer import render_svg

    env: Any = envs.make_env("svg").unwrapped
    env.reset(seed=0)
    random_drawings = [env.random_action() for _ in range(DRAWING_COUNT)]
    embeddings = torch.stack([env.encode_image(render_svg(drawing)) for drawing in ["<svg/>", *random_drawings]])
    embeddings = torch.nn.functional.normalize(embeddings)
    similarities = (embeddings @ embeddings.T).triu(1)  # row 0 is the blank drawing's
    return {
        "pairs": math.comb(DRAWING_COUNT, 2),
        "blank": float(similarities[0].max()),
        "random": float(similarities[1:].max()),
    }


def measure_catalogue() -> dict[str, Any]:
    """Open and search a large catalogue in two new processes. The first one builds the index."""
    result: dict[str, Any] = {"products": PRODUCT_COUNT}
    with tempfile.TemporaryDirectory() as directory:
        records, attributes = generate_products(PRODUCT_COUNT)
        Path(directory, "items_shuffle.json").write_text(json.dumps(records))
        Path(directory, "items_ins_v2.json").write_text(json.dumps(attributes))
        command = [sys.executable, "-c", SEARCH_CATALOGUE_CODE, directory]
        for key in ("first", "later"):
            start_time = time.perf_counter()
            peak_kib = int(subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": directory}))
            result[key] = {"seconds": time.perf_counter() - start_time, "peak_mib": peak_kib / 1024}
        index_bytes = sum(path.stat().st_size for path in Path(directory).glob("vldac/*/*"))
        result["index_mib"] = index_bytes / 2**20
    return result


def render_example_frame(env_name: str) -> Image.Image:
    env: Any = envs.make_env(env_name).unwrapped
    observation, _ = env.reset(seed=7)
    if env_name == "svg":  # so that the frame has a drawing beside the target
        observation, *_ = env.step(env.random_action())
    for _ in range(SHEET_EXPERT_STEPS[env_name]):
        observation, *_ = env.step(env.expert_action())
    return Image.fromarray(observation["image"])


def draw_frame_sheet() -> None:
    row_count = math.ceil(len(SHEET_EXPERT_STEPS) / SHEET_COLUMNS)
    sheet = Image.new("RGB", (SHEET_COLUMNS * CELL_WIDTH, row_count * CELL_HEIGHT), "#f0f0f0")
    for index, env_name in enumerate(SHEET_EXPERT_STEPS):
        row, column = divmod(index, SHEET_COLUMNS)
        left = column * CELL_WIDTH + (CELL_WIDTH - FRAME_WIDTH) // 2
        top = row * CELL_HEIGHT
        frame = render_example_frame(env_name)
        frame_height = FRAME_WIDTH * frame.height // frame.width
        sheet.paste(frame.resize((FRAME_WIDTH, frame_height)), (left, top + 25))
        draw_text(sheet, (left, top + 3), env_name, 16, "black")
    sheet.save(FRAME_SHEET_PATH, optimize=True)


def save_result(job: str, result: dict[str, Any]) -> None:
    """Add `result` to the results file. A result on official data has a key of its own."""
    env_name = "webshop" if job == "shopper" else job
    uses_official_data = bool(os.environ.get(f"{env_name.upper()}_DATA"))
    key = f"{job} (official data)" if uses_official_data else job
    results = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
    results[key] = result
    RESULTS_PATH.write_text(json.dumps(results, indent=1))
    print(key, result)


def main() -> None:
    jobs = sys.argv[1:]
    env_names = list(jobs)
    if "frames" in jobs:
        env_names += SHEET_EXPERT_STEPS
    if "guesses" in jobs:
        env_names.append("svg")
    envs.import_simulators(env_names)

    measurements = {"shopper": measure_webshop_baseline, "guesses": measure_svg_guesses, "catalogue": measure_catalogue}
    for job in jobs:
        if job == "frames":
            draw_frame_sheet()
        elif job in measurements:
            save_result(job, measurements[job]())
        else:
            save_result(job, measure_env(job))


if __name__ == "__main__":
    main()
