"""Episodes as a video: each observation beside the reply to it, the action and the reward."""

import functools
import os
import sys
import textwrap
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vldac_lib.errors import RunError, UsageError, get_first_line
from vldac_lib.files import get_temporary_path
from vldac_lib.rollout import Episode, Transition

VIDEO_SUFFIXES = (".gif", ".webp", ".mp4")
MAX_ANIMATION_FRAMES = 500  # a .gif or .webp is held in memory until it is complete, at 0.5 MB a frame
STEP_MILLISECONDS = 500
OUTCOME_MILLISECONDS = 2000

# The layout, in pixels. The observation fills a square on the left, and the caption is on the right.
PANEL_SIZE = 512
VIDEO_SIZE = (960, PANEL_SIZE)
MARGIN = 16
FONT_SIZE = 15
CHARACTER_WIDTH = 9
LINE_HEIGHT = 20
PANEL_LINE_COUNT = (PANEL_SIZE - 2 * MARGIN) // LINE_HEIGHT
PANEL_COLUMN_COUNT = (PANEL_SIZE - 2 * MARGIN) // CHARACTER_WIDTH
CAPTION_COLUMN_COUNT = (VIDEO_SIZE[0] - PANEL_SIZE - 2 * MARGIN) // CHARACTER_WIDTH
ELISION_MARKER = "[…]"

PANEL_COLOR = "#000000"
CAPTION_COLOR = "#1c2026"
TEXT_COLOR = "#ffffff"
SECONDARY_COLOR = "#a8b0bc"
ACTION_COLOR = "#ffd866"
SUCCESS_COLOR = "#7ee787"
FAILURE_COLOR = "#ff8b82"


class CaptionField(NamedTuple):
    text: str
    max_line_count: int = 1
    color: str = TEXT_COLOR


def check_video_path(path: str | Path) -> None:
    """Raise `UsageError` unless `path` names a new file, of a format that can be written, in a writable location."""
    suffix = Path(path).suffix.lower()
    if suffix not in VIDEO_SUFFIXES:
        raise UsageError(f"--video is {path}; it must end in one of {', '.join(VIDEO_SUFFIXES)}.")
    if os.path.lexists(path):
        raise UsageError(f"--video {path} exists; name a new file.")
    directory = next(parent for parent in Path(path).absolute().parents if os.path.lexists(parent))
    if not directory.is_dir() or not os.access(directory, os.W_OK | os.X_OK):
        raise UsageError(f"--video {path} cannot be written: {directory} is not a writable directory.")
    if suffix == ".mp4":
        try:
            import imageio_ffmpeg

            imageio_ffmpeg.get_ffmpeg_exe()
        except (ImportError, RuntimeError):
            raise UsageError(
                f'--video {path} needs FFmpeg from vldac\'s video extra: pip install ".[video]". '
                "A .gif or .webp needs no extra."
            ) from None


class VideoWriter:
    """A context manager that writes episodes to `path`. The file appears only if the block completes.

    A .gif or .webp has at most `MAX_ANIMATION_FRAMES` frames. An .mp4 is encoded as it arrives, and has no limit.
    """

    def __init__(self, path: str | Path) -> None:
        check_video_path(path)
        self.path = Path(path)
        self._temporary_path = get_temporary_path(self.path.absolute())
        self._frame_count = 0
        self._omitted_frame_count = 0
        self._encoder: _Encoder
        if self.path.suffix.lower() == ".mp4":
            self._encoder = _Mp4Encoder(self._temporary_path)
        else:
            self._encoder = _AnimationEncoder(self._temporary_path, self.path.suffix[1:].lower())

    def __enter__(self) -> Self:
        with self._report_write_errors():
            self._temporary_path.parent.mkdir(parents=True, exist_ok=True)
            self._temporary_path.touch()
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        try:
            if exception_type is None:
                self._save_video()
        finally:
            self._encoder.close()
            with suppress(OSError):
                self._temporary_path.unlink()

    def add_episode(self, episode: Episode) -> None:
        """Append a frame per transition, and one for the outcome. At the frame limit, later steps are omitted."""
        transition_count = len(episode.transitions)
        remaining_frame_count = self._encoder.max_frame_count - self._frame_count
        if remaining_frame_count == 0:
            self._omitted_frame_count += transition_count + 1
            return
        shown_count = min(transition_count, remaining_frame_count - 1)
        self._omitted_frame_count += transition_count - shown_count

        total_reward = 0.0
        for index, transition in enumerate(episode.transitions[:shown_count]):
            total_reward += transition.reward
            caption = make_step_caption(episode, index, total_reward)
            frame = render_frame(_get_image(episode, index), transition.observation.text, caption)
            self._add_frame(frame, STEP_MILLISECONDS)
        caption = make_outcome_caption(episode, transition_count - shown_count)
        frame = render_frame(_get_image(episode, transition_count), episode.observation.text, caption)
        self._add_frame(frame, OUTCOME_MILLISECONDS)

    def _add_frame(self, frame: Image.Image, milliseconds: int) -> None:
        with self._report_write_errors():
            self._encoder.add_frame(frame, milliseconds)
        self._frame_count += 1

    def _save_video(self) -> None:
        if self._frame_count == 0:
            print(f"warning: --video {self.path} is not written, because no episode finished.", file=sys.stderr)
            return
        with self._report_write_errors():
            self._encoder.finish()
            if os.path.lexists(self.path):
                raise FileExistsError("another program created it in the meantime")
            self._temporary_path.rename(self.path)
        if self._omitted_frame_count:
            print(
                f"warning: --video {self.path} omits {self._omitted_frame_count} frames beyond its limit of "
                f"{self._encoder.max_frame_count}. An .mp4 has no limit.",
                file=sys.stderr,
            )

    @contextmanager
    def _report_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"cannot write --video {self.path} ({get_first_line(error)}).") from None


def make_step_caption(episode: Episode, index: int, total_reward: float) -> list[CaptionField]:
    """Return the caption of transition `index`. `total_reward` is the sum of the rewards up to and including it."""
    transition = episode.transitions[index]
    reward_text = f"Reward: {transition.reward:.4g}   Return: {total_reward:.4g}"
    return [
        *_make_header(episode),
        CaptionField(f"Step {index + 1} of {len(episode.transitions)}"),
        _make_action_field(transition),
        CaptionField(reward_text),
        CaptionField(""),
        CaptionField(f"Reply: {transition.reply}", 9),
    ]


def make_outcome_caption(episode: Episode, omitted_step_count: int) -> list[CaptionField]:
    caption = _make_header(episode)
    caption.append(CaptionField(f"End, after step {len(episode.transitions)}"))
    caption.append(CaptionField(f"Return: {episode.total_reward:.4g}"))
    if omitted_step_count:
        caption.append(CaptionField(f"The last {omitted_step_count} steps are not shown.", 1, SECONDARY_COLOR))
    return caption


def _make_header(episode: Episode) -> list[CaptionField]:
    if episode.observation.success:
        outcome = "success"
    elif episode.has_overlong_prompt:
        outcome = "prompt too long"
    elif episode.observation.terminated:
        outcome = "no success"
    else:
        outcome = "truncated"
    outcome_color = SUCCESS_COLOR if episode.observation.success else FAILURE_COLOR
    return [
        CaptionField(episode.env_name, 1, SECONDARY_COLOR),
        CaptionField(f"Seed {episode.seed}, outcome: {outcome}", 1, outcome_color),
        CaptionField(f"Task: {episode.observation.task}", 3, SECONDARY_COLOR),
        CaptionField(""),
    ]


def _make_action_field(transition: Transition) -> CaptionField:
    if transition.prompt.is_summary:
        return CaptionField("Action: none (summary)", 1, SECONDARY_COLOR)
    if transition.action is None:
        return CaptionField("Action: none (invalid reply)", 1, FAILURE_COLOR)
    return CaptionField(f"Action: {transition.action}", 2, ACTION_COLOR)


def _get_image(episode: Episode, index: int) -> np.ndarray | None:
    """Return the image that preceded transition `index`, or None if there was none or it is not recorded."""
    return episode.frames[index] if index < len(episode.frames) else None


def render_frame(image: np.ndarray | None, text: str, caption: list[CaptionField]) -> Image.Image:
    """Draw an observation and `caption`. Its `text` takes the panel if `image` is None, or else follows the caption."""
    frame = Image.new("RGB", VIDEO_SIZE, CAPTION_COLOR)
    frame.paste(PANEL_COLOR, (0, 0, PANEL_SIZE, PANEL_SIZE))
    if image is None:
        _draw_fields(frame, [CaptionField(text, PANEL_LINE_COUNT)], MARGIN, PANEL_COLUMN_COUNT)
    else:
        resized_image = _resize_to_panel(Image.fromarray(image))
        frame.paste(resized_image, ((PANEL_SIZE - resized_image.width) // 2, (PANEL_SIZE - resized_image.height) // 2))
        if text:
            text_field = CaptionField(f"Observation: {text}", PANEL_LINE_COUNT, SECONDARY_COLOR)
            caption = [*caption, CaptionField(""), text_field]
    _draw_fields(frame, caption, PANEL_SIZE + MARGIN, CAPTION_COLUMN_COUNT)
    return frame


def _resize_to_panel(image: Image.Image) -> Image.Image:
    """Enlarge by a whole factor, which keeps pixels sharp and equal in size, or reduce until the image fits."""
    scale = PANEL_SIZE // max(image.size)
    if scale == 0:
        image.thumbnail((PANEL_SIZE, PANEL_SIZE), Image.Resampling.LANCZOS)
        return image
    return image.resize((image.width * scale, image.height * scale), Image.Resampling.NEAREST)


def _draw_fields(frame: Image.Image, fields: list[CaptionField], left: int, column_count: int) -> None:
    draw = ImageDraw.Draw(frame)
    line_index = 0
    for field in fields:
        max_line_count = min(field.max_line_count, PANEL_LINE_COUNT - line_index)
        for line in wrap_text(field.text, column_count, max_line_count):
            draw.text((left, MARGIN + line_index * LINE_HEIGHT), line, field.color, _load_font())
            line_index += 1


def wrap_text(text: str, column_count: int, max_line_count: int) -> list[str]:
    """Return `text` as lines that the font can draw. If there are too many, those in the middle are elided."""
    max_length = 2 * column_count * max_line_count
    if len(text) > 2 * max_length:  # bounds the time spent on text that is not shown
        text = text[:max_length] + ELISION_MARKER + text[-max_length:]
    lines = []
    for paragraph in text.expandtabs(4).replace("\r\n", "\n").split("\n"):
        escaped_paragraph = "".join(map(_escape_character, paragraph))
        lines += textwrap.wrap(escaped_paragraph, column_count) or [""]
    if len(lines) <= max_line_count:
        return lines

    head_line_count = (max_line_count + 1) // 2
    tail_line_count = max_line_count - head_line_count
    head_lines = lines[:head_line_count]
    if head_lines:
        head_lines[-1] = head_lines[-1][: column_count - len(ELISION_MARKER)] + ELISION_MARKER
    return head_lines + lines[len(lines) - tail_line_count :]


@functools.lru_cache(maxsize=4096)
def _escape_character(character: str) -> str:
    """Return `character`, or its Python escape sequence if it is not printable or the font has no glyph for it."""
    if character.isprintable():
        font = _load_font()
        missing_glyph = bytes(font.getmask("\U0010ffff"))
        if bytes(font.getmask(character)) != missing_glyph:
            return character
    return character.encode("unicode_escape").decode()


@functools.cache
def _load_font() -> ImageFont.FreeTypeFont:
    """Return Matplotlib's monospaced font, which keeps the columns of a text observation aligned."""
    import matplotlib

    font_path = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSansMono.ttf")
    return ImageFont.truetype(font_path, FONT_SIZE, layout_engine=ImageFont.Layout.BASIC)


class _Encoder(Protocol):
    max_frame_count: int

    def add_frame(self, frame: Image.Image, milliseconds: int) -> None: ...

    def finish(self) -> None:
        """Complete the file, or raise `OSError`."""

    def close(self) -> None: ...


class _AnimationEncoder:
    """Pillow's GIF or WebP encoder. Each takes all frames at once, so they are kept with a palette, a byte a pixel."""

    def __init__(self, path: Path, image_format: str) -> None:
        self.max_frame_count = MAX_ANIMATION_FRAMES
        self._path = path
        self._image_format = image_format
        self._frames: deque[Image.Image] = deque()
        self._durations: list[int] = []

    def add_frame(self, frame: Image.Image, milliseconds: int) -> None:
        self._frames.append(frame.quantize(method=Image.Quantize.MAXCOVERAGE))
        self._durations.append(milliseconds)

    def finish(self) -> None:
        first_frame = self._frames.popleft()
        # The GIF encoder copies each frame, so the originals are released as it reads them.
        later_frames = (self._frames.popleft() for _ in range(len(self._frames)))
        first_frame.save(
            self._path,
            self._image_format,
            save_all=True,
            append_images=later_frames,
            duration=self._durations,
            loop=0,
            lossless=True,
            optimize=False,
        )

    def close(self) -> None:
        self._frames.clear()


class _Mp4Encoder:
    """H.264 from an FFmpeg process, which starts with the first frame."""

    def __init__(self, path: Path) -> None:
        import imageio_ffmpeg

        self.max_frame_count = sys.maxsize
        self._path = path
        self._written_frame_count = 0
        self._stream = imageio_ffmpeg.write_frames(
            str(path), VIDEO_SIZE, fps=1000 / STEP_MILLISECONDS, quality=7, output_params=["-f", "mp4"]
        )

    def add_frame(self, frame: Image.Image, milliseconds: int) -> None:
        if self._written_frame_count == 0:
            self._stream.send(None)
        for _ in range(milliseconds // STEP_MILLISECONDS):
            self._stream.send(frame.tobytes())
            self._written_frame_count += 1

    def finish(self) -> None:
        import imageio_ffmpeg

        self._stream.close()
        # imageio-ffmpeg ignores FFmpeg's exit status, so a full disk shows only in the file.
        try:
            frame_count, _ = imageio_ffmpeg.count_frames_and_secs(str(self._path))
        except RuntimeError:
            frame_count = 0
        if frame_count != self._written_frame_count:
            raise OSError(f"FFmpeg wrote {frame_count} of {self._written_frame_count} frames")

    def close(self) -> None:
        self._stream.close()
