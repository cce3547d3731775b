"""Draw the curves and the animation in docs/. docs/results.md has the commands that produce their data.

python results/figures.py curve
python results/figures.py dwell
python results/figures.py animation BEFORE AFTER    # two directories from eval.py --save-episodes
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageSequence

from vldac_lib.reporting.charts import SUCCESS_PANELS, plot_curves
from vldac_lib.reporting.records import read_json, read_jsonl, read_run
from vldac_lib.run_directory import EPISODES_FILE, FRAME_MILLISECONDS, METRICS_FILE

MINIWORLD_RESULTS = Path(__file__).parent / "miniworld-cpu"
DWELL_RESULTS = Path(__file__).parent / "dwell-cpu"
DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"

WINDOW_STEPS = 1024
WINDOW_STRIDE = 256
MAX_EPISODE_SPAN = 32 * 30  # in steps of the whole run: num_envs * max_episode_steps
MARKER_SPACING = 120  # in steps, between the held-out scores of consecutive seeds
HELD_OUT_SCORES = (("eval.json", "o", "held out"), ("eval-blind.json", "x", "held out, blind"))  # file, marker, label

ANIMATION_TITLES = ("Before training", "After training")
ANIMATION_EPISODE_COUNT = 6
ANIMATION_FRAME_COUNT = 34
FRAME_SIZE = (120, 90)
CELL_WIDTH = 124
CELL_HEIGHT = 134


def compute_training_success(run_directory: Path, total_steps: int) -> tuple[np.ndarray, list[float]]:
    """Return the centre and the success rate of each window.

    An episode counts at the step where it started. Counting it where it ended would show only successes at first.
    """
    episodes = read_jsonl(run_directory / EPISODES_FILE)
    start_steps = np.array([episode["started_at"] for episode in episodes])
    successes = np.array([episode["success"] for episode in episodes])
    last_step = total_steps - MAX_EPISODE_SPAN  # later episodes may be unfinished
    window_ends = np.arange(WINDOW_STEPS, last_step + 1, WINDOW_STRIDE)
    success_rates = []
    for window_end in window_ends:
        is_in_window = (window_end - WINDOW_STEPS <= start_steps) & (start_steps < window_end)
        success_rates.append(successes[is_in_window].mean())
    return window_ends - WINDOW_STEPS / 2, success_rates


def draw_miniworld_curve() -> None:
    figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
    for run_index, run_directory in enumerate(sorted(MINIWORLD_RESULTS.glob("seed*"))):
        color = f"C{run_index}"
        seed = run_directory.name.removeprefix("seed")
        total_steps = read_jsonl(run_directory / METRICS_FILE)[-1]["step"]
        steps, success_rates = compute_training_success(run_directory, total_steps)
        axes.plot(steps, success_rates, color, label=f"seed {seed}, training")

        for file_name, marker, label in HELD_OUT_SCORES:
            score = read_json(run_directory / file_name)
            errors = np.abs(np.array(score["ci95"]) - score["success_rate"])
            marker_step = total_steps + MARKER_SPACING * run_index
            axes.errorbar(marker_step, score["success_rate"], errors[:, None], fmt=color + marker)
            if run_index == 0:
                axes.plot([], [], f"k{marker}", label=label)  # one legend entry for all seeds

    random_success_rate = read_json(MINIWORLD_RESULTS / "random.json")["success_rate"]
    axes.axhline(random_success_rate, color="grey", linestyle=":", label="random policy")
    axes.set(xlabel="environment steps", ylabel="success", ylim=(0, 1.02), xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(ncols=2, frameon=False, loc="lower left")
    figure.savefig(DOCS_DIRECTORY / "curve.png", dpi=120)


def draw_dwell_curves() -> None:
    """Draw the report's success panels, with shorter labels."""
    groups = {}
    for label, pattern in (("Dwell", "frozenlake-seed*"), ("VL-DAC", "vldac-seed*")):
        groups[label] = [read_run(run_directory) for run_directory in sorted(DWELL_RESULTS.glob(pattern))]
    plot_curves(groups, SUCCESS_PANELS).savefig(DOCS_DIRECTORY / "dwell.png", dpi=100)


def load_frames(animation_path: Path) -> list[Image.Image]:
    """Return one frame per step. The file merges equal consecutive frames into a longer one."""
    frames = []
    with Image.open(animation_path) as animation:
        for frame in ImageSequence.Iterator(animation):
            repeat_count = round(frame.info.get("duration", FRAME_MILLISECONDS) / FRAME_MILLISECONDS)
            frames += [frame.convert("RGB").resize(FRAME_SIZE)] * repeat_count
    return frames


def get_caption(episode: dict[str, Any], step: int) -> tuple[str, str]:
    """Return the text and the color of the caption: the action at `step`, or the outcome once the episode is over."""
    if step < episode["steps"]:
        return episode["turns"][step]["action"], "black"
    if episode["success"]:
        return f"won in {episode['steps']}", "green"
    return "lost", "red"


def draw_animation(before_directory: str, after_directory: str) -> None:
    """Draw the first held-out episodes, whatever their outcome: the base model above, and the trained one below."""
    font = ImageFont.load_default(14)
    canvas_size = (ANIMATION_EPISODE_COUNT * CELL_WIDTH, len(ANIMATION_TITLES) * CELL_HEIGHT)
    canvases = [Image.new("RGB", canvas_size, "white") for _ in range(ANIMATION_FRAME_COUNT)]

    for row_index, directory in enumerate((before_directory, after_directory)):
        top = row_index * CELL_HEIGHT
        for canvas in canvases:
            ImageDraw.Draw(canvas).text((0, top + 2), ANIMATION_TITLES[row_index], "black", font)
        episode_paths = sorted(Path(directory).glob("*.json"))[:ANIMATION_EPISODE_COUNT]
        for column_index, episode_path in enumerate(episode_paths):
            left = column_index * CELL_WIDTH
            episode = read_json(episode_path)
            frames = load_frames(episode_path.with_suffix(".png"))
            for step, canvas in enumerate(canvases):
                canvas.paste(frames[min(step, len(frames) - 1)], (left, top + 20))
                caption, color = get_caption(episode, step)
                ImageDraw.Draw(canvas).text((left, top + 112), caption, color, font)

    images = [canvas.quantize(32, Image.Quantize.FASTOCTREE) for canvas in canvases]  # 256 colors take several MB
    images[0].save(DOCS_DIRECTORY / "before-after.gif", save_all=True, append_images=images[1:], duration=350, loop=0)


FIGURES: dict[str, Callable[..., None]] = {
    "curve": draw_miniworld_curve,
    "dwell": draw_dwell_curves,
    "animation": draw_animation,
}

if __name__ == "__main__":
    figure_name, *arguments = sys.argv[1:]
    FIGURES[figure_name](*arguments)
