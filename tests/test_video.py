"""Episodes as a captioned video."""

import sys

import numpy as np
import pytest
from PIL import Image, ImageSequence

from vldac_lib import video
from vldac_lib.envs import StepResult
from vldac_lib.errors import RunError, UsageError
from vldac_lib.prompts import Prompt
from vldac_lib.rollout import Episode, Transition

COLORS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
PANEL_CENTER = (256, 256)


def make_episode():
    """Return an invalid reply and a winning one, with a frame in each of `COLORS`."""
    observation = StepResult("Open the door.", ("open",), None, "A door.")
    last_observation = StepResult("Open the door.", ("open",), None, "It is open.", 1.0, terminated=True, success=True)
    prompt = Prompt("")
    episode = Episode("door", 0, 0, 7, 0, last_observation, prompt)
    episode.transitions = [
        Transition(0, 0, 0, observation, prompt, "Hmm.", None, 0.0, 0.1, observation, False),
        Transition(0, 0, 1, observation, prompt, "I open it.", "open", 1.0, 0.0, last_observation, True),
    ]
    episode.frames = [np.full((8, 8, 3), color, np.uint8) for color in COLORS]
    return episode


def write_video(path, *episodes):
    with video.VideoWriter(path) as writer:
        for episode in episodes:
            writer.add_episode(episode)


def read_center_colors(path):
    with Image.open(path) as animation:
        return [frame.convert("RGB").getpixel(PANEL_CENTER) for frame in ImageSequence.Iterator(animation)]


@pytest.mark.parametrize("name", ["episodes.gif", "new/episodes.WEBP"])
def test_an_animation_has_a_frame_per_step_and_one_for_the_outcome(name, tmp_path):
    path = tmp_path / name
    write_video(path, make_episode(), make_episode())
    np.testing.assert_allclose(read_center_colors(path), COLORS * 2, atol=4)
    assert list(path.parent.iterdir()) == [path]


def test_an_mp4_holds_the_outcome_for_two_seconds(tmp_path):
    imageio_ffmpeg = pytest.importorskip("imageio_ffmpeg")
    write_video(tmp_path / "episodes.mp4", make_episode())
    metadata, *frames = imageio_ffmpeg.read_frames(str(tmp_path / "episodes.mp4"))
    colors = [Image.frombytes("RGB", metadata["size"], frame).getpixel(PANEL_CENTER) for frame in frames]
    assert metadata["fps"] == 2
    np.testing.assert_allclose(colors, COLORS + 3 * COLORS[-1:], atol=8)


def test_captions_have_the_seed_outcome_action_reward_and_reply():
    episode = make_episode()
    assert [field.text for field in video.make_step_caption(episode, 1, 1.0) if field.text] == [
        "door",
        "Seed 7, outcome: success",
        "Task: Open the door.",
        "Step 2 of 2",
        "Action: open",
        "Reward: 1   Return: 1",
        "Reply: I open it.",
    ]
    assert "Action: none (invalid reply)" in [field.text for field in video.make_step_caption(episode, 0, 0.0)]


def test_a_small_image_is_enlarged_without_blur():
    image = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    panel = np.asarray(video.render_frame(image, "", []))[:, : video.PANEL_SIZE]
    np.testing.assert_array_equal(panel, image.repeat(8, axis=0).repeat(8, axis=1))


@pytest.mark.parametrize("shape", [(1, 3000, 3), (900, 700, 3)])
def test_a_large_image_is_reduced_to_the_panel(shape):
    frame = np.asarray(video.render_frame(np.full(shape, 255, np.uint8), "", []))
    white_pixels = np.argwhere((frame == 255).all(axis=2))
    assert white_pixels.max() == video.PANEL_SIZE - 1


def test_an_episode_without_images_shows_its_text(tmp_path):
    episode = make_episode()
    episode.frames = [None] * 3
    write_video(tmp_path / "text.gif", episode)
    with Image.open(tmp_path / "text.gif") as animation:
        panel = np.asarray(animation.convert("RGB"), int)[:, : video.PANEL_SIZE]
    expected_panel = np.asarray(video.render_frame(None, "A door.", []))[:, : video.PANEL_SIZE]
    assert expected_panel.max() == 255
    np.testing.assert_allclose(panel, expected_panel, atol=16)


@pytest.mark.parametrize(
    ("text", "max_line_count", "expected_lines"),
    [
        ("#  @\n\n<b>$é$</b>", 3, ["#  @", "", "<b>$é$</b>"]),
        ("\x00\ud800\n门", 3, [r"\x00\ud800", r"\u95e8"]),
        ("one two three four", 3, ["one two", "three four"]),
        ("a\nb\nc\nd\ne", 3, ["a", "b[…]", "e"]),
        ("x" * 1_000_000, 1, ["xxxxxxx[…]"]),
    ],
    ids=["markup", "unprintable", "wrapped", "elided", "huge"],
)
def test_text_is_escaped_wrapped_and_elided(text, max_line_count, expected_lines):
    assert video.wrap_text(text, 10, max_line_count) == expected_lines


def test_the_frame_limit_omits_steps_and_keeps_the_outcome(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(video, "MAX_ANIMATION_FRAMES", 2)
    write_video(tmp_path / "short.gif", make_episode(), make_episode())
    np.testing.assert_allclose(read_center_colors(tmp_path / "short.gif"), [COLORS[0], COLORS[2]], atol=4)
    assert "omits 4 frames beyond its limit of 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("old.gif", "exists"),
        ("new.avi", "must end in"),
        ("old.gif/new.gif", "not a writable directory"),
        ("new.mp4", "video extra"),
    ],
)
def test_an_unusable_path_is_refused(name, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    (tmp_path / "old.gif").touch()
    with pytest.raises(UsageError, match=message):
        video.check_video_path(tmp_path / name)


def test_a_file_created_during_the_evaluation_is_not_overwritten(tmp_path):
    path = tmp_path / "episodes.gif"
    with pytest.raises(RunError, match="created it"), video.VideoWriter(path) as writer:
        writer.add_episode(make_episode())
        path.write_text("other")
    assert path.read_text() == "other"


def test_a_failed_evaluation_leaves_no_file(tmp_path):
    with pytest.raises(KeyError), video.VideoWriter(tmp_path / "episodes.gif") as writer:
        writer.add_episode(make_episode())
        raise KeyError
    assert list(tmp_path.iterdir()) == []
