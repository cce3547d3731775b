"""The SVG environment: draw a target image, see the rendered drawing, and revise it once."""

import importlib.util
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from vldac_lib.errors import UsageError
from vldac_lib.simulators.base import BaseEnv, select_held_out_task
from vldac_lib.simulators.svg.dataset import TargetFiles, find_target_files, is_svg_file, load_target_image
from vldac_lib.simulators.svg.embedding import load_image_encoder
from vldac_lib.simulators.svg.renderer import IMAGE_SIZE, render_svg, sanitize_svg

MAX_DRAWINGS = 2  # per episode
MAX_SVG_LENGTH = 2**15  # characters
SUCCESS_THRESHOLD = 0.99  # cosine similarity
SEPARATOR_WIDTH = 4  # black pixels between the target and the drawing
COLORS = ("black", "red", "orange", "gold", "green", "teal", "blue", "purple")
SHAPE_GRID_SPACING = 5  # coordinates and sizes of generated shapes are multiples of this


def build_svg(shapes: list[str]) -> str:
    return f"<svg viewBox='0 0 100 100'>{''.join(shapes)}</svg>"


def extract_svg(action: str) -> str | None:
    """Return the text from the first `<svg` to the last `</svg>`, or None if there is none or it is too long."""
    start = action.find("<svg")
    closing_tag_start = action.rfind("</svg>")
    if not 0 <= start < closing_tag_start:
        return None
    source = action[start : closing_tag_start + len("</svg>")]
    return source if len(source) <= MAX_SVG_LENGTH else None


class Svg(BaseEnv):
    """Each reward is the change in similarity to the target, so the return is the last drawing's similarity.

    Args:
        metric: The image encoder that measures similarity, "dino" or "dreamsim".
        data_path: A directory of targets, or "" for generated ones.
    """

    task = "Draw the picture on the left in SVG. Your latest drawing is on the right, and you may revise it once."

    def __init__(self, metric: str = "dino", data_path: str = "") -> None:
        super().__init__((IMAGE_SIZE, 2 * IMAGE_SIZE + SEPARATOR_WIDTH), has_text=True)
        if not importlib.util.find_spec("resvg_py"):
            raise UsageError('the SVG renderer resvg_py is missing; install it with pip install ".[svg]".')
        self.target_files = find_target_files(data_path) if data_path else None
        self.held_out_tasks = len(self.target_files.eval_paths) if self.target_files else None
        self.tuning_tasks = len(self.target_files.tuning_paths) if self.target_files else None
        self.encode_image = load_image_encoder(metric)

    def _reset_state(self) -> None:
        self.target: Path | list[str]  # a file, or the SVG elements of generated shapes
        if self.target_files:
            self.target = self._select_target_file(self.target_files)
            self.target_image = load_target_image(self.target)
        else:
            self.target = self._sample_task(self._sample_shapes)
            self.target_image = self._render_shapes(self.target)
        self.target_embedding: torch.Tensor | None = None  # computed at the first valid drawing
        self.drawing_source = ""
        self.drawing_image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "white")
        self.drawing_count = 0
        self.similarity = 0.0

    def _select_target_file(self, files: TargetFiles) -> Path:
        if self.eval_index is None:
            return self._sample_choice(files.train_paths)
        return select_held_out_task(self.eval_index, files.eval_paths, files.tuning_paths)

    def _render_shapes(self, shapes: list[str]) -> Image.Image:
        source = build_svg(shapes)
        image = render_svg(source)
        if image is None:
            raise RuntimeError(f"the SVG renderer failed or timed out on the generated target {source}")
        return image

    def _sample_shapes(self) -> list[str]:
        """Return three or four SVG elements, each of a different color."""
        shape_count = self.np_random.integers(3, 5)
        colors = self.np_random.choice(COLORS, shape_count, replace=False)
        return [self._sample_shape(color) for color in colors]

    def _sample_shape(self, color: str) -> str:
        x = self._sample_length(20, 80)
        y = self._sample_length(20, 80)
        half_width = self._sample_length(10, 25)
        half_height = self._sample_length(10, 25)
        left = x - half_width
        right = x + half_width
        top = y - half_height
        bottom = y + half_height
        geometries = (
            f"circle cx='{x}' cy='{y}' r='{half_width}'",
            f"rect x='{left}' y='{top}' width='{2 * half_width}' height='{2 * half_height}'",
            f"polygon points='{x},{top} {right},{bottom} {left},{bottom}'",
        )
        return f"<{self._sample_choice(geometries)} fill='{color}'/>"

    def _sample_length(self, low: int, high: int) -> int:
        """Return a multiple of `SHAPE_GRID_SPACING` from `low` to `high`, inclusive."""
        multiplier = self.np_random.integers(low // SHAPE_GRID_SPACING, high // SHAPE_GRID_SPACING + 1)
        return SHAPE_GRID_SPACING * int(multiplier)

    def _apply_action(self, action: str) -> tuple[float, bool]:
        source = extract_svg(action)
        if source is None:
            return 0.0, False
        image = render_svg(source)
        if image is None:
            return 0.0, False

        previous_similarity = self.similarity
        self.similarity = self._compute_similarity(image)
        self.drawing_source = source
        self.drawing_image = image
        self.drawing_count += 1
        self.success = self.similarity >= SUCCESS_THRESHOLD
        terminated = self.success or self.drawing_count == MAX_DRAWINGS
        return self.similarity - previous_similarity, terminated

    def _compute_similarity(self, image: Image.Image) -> float:
        if self.target_embedding is None:
            self.target_embedding = self.encode_image(self.target_image)
        return float(torch.cosine_similarity(self.encode_image(image), self.target_embedding, dim=0))

    def _get_observation(self) -> tuple[dict, dict]:
        separator = np.zeros((IMAGE_SIZE, SEPARATOR_WIDTH, 3), np.uint8)
        image = np.hstack([np.asarray(self.target_image), separator, np.asarray(self.drawing_image)])
        text = f"Your latest drawing: {self.drawing_source}" if self.drawing_source else ""
        info = {
            "state": {"target": self.target.name if isinstance(self.target, Path) else self.target},
            "tasks": "SVG_DATA's pictures" if self.target_files else "generated shapes",
            "actions_text": build_svg(["..."]),
        }
        return {"image": image, "text": text}, info

    def expert_action(self) -> str:
        if not isinstance(self.target, Path):
            return build_svg(self.target)
        if not is_svg_file(self.target):
            raise UsageError(f"the expert needs SVG targets, and {self.target} is not one. Choose another policy.")
        return sanitize_svg(self.target.read_bytes())

    def random_action(self) -> str:
        return build_svg(self._sample_shapes())
