"""A run's output: metrics.jsonl, episodes.jsonl, sample episodes, TensorBoard, W&B and the progress bar."""

import contextlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from vldac_lib.episode_files import Annotation, write_episode
from vldac_lib.rollout import Episode
from vldac_lib.run_directory import EPISODES_FILE, METRICS_FILE
from vldac_lib.tensorboard_writer import TensorBoardWriter

MIN_SAMPLE_INTERVAL = 10  # updates between sample episodes; a tenth of the updates so far if that is more
SEARCH_BLOCK_BYTES = 65536
BAR_FORMAT = "{percentage:3.0f}%|{bar}| {n}/{total} steps{postfix}, {remaining} left"


def _open_log_file(path: Path, size: int) -> IO[bytes]:
    """Open a JSON Lines file for appending after its complete lines within the first `size` bytes."""
    file = path.open("a+b")
    end = min(size, file.tell())
    while end > 0:
        start = max(0, end - SEARCH_BLOCK_BYTES)
        file.seek(start)
        newline_index = file.read(end - start).rfind(b"\n")
        end = start + newline_index + 1
        if newline_index >= 0:
            break
    file.truncate(end)
    return file


class Logger:
    """
    Args:
        step: The step to continue from.
        file_sizes: The sizes of the two JSON Lines files at that step. Later lines are dropped, and logged again.
        wandb_settings: What W&B records as the run's config.
    """

    def __init__(
        self,
        run_directory: Path,
        step: int,
        total_steps: int,
        file_sizes: Sequence[int],
        wandb_project: str | None,
        wandb_settings: dict[str, Any],
    ) -> None:
        self.run_directory = run_directory
        paths = [run_directory / METRICS_FILE, run_directory / EPISODES_FILE]
        self.files = [_open_log_file(path, size) for path, size in zip(paths, file_sizes, strict=True)]
        self.tensorboard = TensorBoardWriter(run_directory, first_step=step + 1)
        self.wandb_run: Any = None
        if wandb_project:
            import wandb

            self.wandb_run = wandb.init(
                project=wandb_project, group=run_directory.name, dir=run_directory, config=wandb_settings
            )
        self.progress_bar = tqdm(total=max(step, total_steps), initial=step, bar_format=BAR_FORMAT, dynamic_ncols=True)
        self._next_sample_update = 0
        self._eval_status = ""
        self._printed_warnings: set[str] = set()

    def log_update(self, metrics: dict[str, Any], episode_summaries: list[dict[str, Any]], progress_label: str) -> None:
        for file, records in zip(self.files, ([metrics], episode_summaries), strict=True):
            file.writelines(json.dumps(record).encode() + b"\n" for record in records)
            file.flush()
        scalars = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        self.tensorboard.write_scalars(scalars, metrics["step"])
        if self.wandb_run:
            self.wandb_run.log(scalars, step=metrics["step"])
        self._update_progress_bar(scalars, progress_label)

        if scalars.get("invalid_rate", 0) > 0.5:
            self._warn_once("most replies are invalid. --reply thoughts or --reply action makes every reply valid.")
        if scalars.get("entropy", 1) < 0.01 and scalars.get("success_rate", 1) < 0.5:
            self._warn_once(
                "entropy is near zero while success is low. Resume with a lower --lr, or start a run with a higher "
                "--temperature or --kl-coef."
            )

    def log_sample_episode(self, update_count: int, episode: Episode, annotations: Sequence[Annotation]) -> None:
        """Write `episode` if a sample is due."""
        if update_count >= self._next_sample_update:
            self._next_sample_update = update_count + max(MIN_SAMPLE_INTERVAL, update_count // 10)
            write_episode(self.run_directory / "episodes" / f"update-{update_count:06d}", episode, annotations)

    def get_file_sizes(self) -> list[int]:
        return [os.fstat(file.fileno()).st_size for file in self.files]

    def close(self) -> None:
        for output in (self.progress_bar, self.tensorboard, *self.files):
            with contextlib.suppress(OSError):  # a full disk has already been reported
                output.close()
        if self.wandb_run:
            self.wandb_run.finish()

    def _update_progress_bar(self, scalars: dict[str, Any], label: str) -> None:
        success = f"{scalars['success_rate']:.2f}" if "success_rate" in scalars else "-"
        status = f"success {success}, {scalars['steps_per_second']:.1f} steps/s"
        if "eval/success_rate" in scalars:
            self._eval_status = f"held-out {scalars['eval/success_rate']:.2f}, "
        status = self._eval_status + status
        if label:
            status = f"{label} (update {scalars['update']}), {status}"
        self.progress_bar.total = max(self.progress_bar.total, scalars["step"])
        self.progress_bar.set_postfix_str(status, refresh=False)
        was_redrawn = self.progress_bar.update(scalars["step"] - self.progress_bar.n)
        if label and not was_redrawn:  # a labelled update may take no steps
            self.progress_bar.refresh()

    def _warn_once(self, message: str) -> None:
        if message not in self._printed_warnings:
            self._printed_warnings.add(message)
            self.progress_bar.write(f"warning: {message}", file=sys.stderr)
