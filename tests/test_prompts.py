"""The default prompt builder."""

from types import SimpleNamespace

import numpy as np

from vldac_lib.envs import StepResult
from vldac_lib.prompts import PromptBuilder
from vldac_lib.reply_formats import ActionFormat

ENV_NAME = "env"


def make_observation(frame_index):
    """Return an observation whose pixels all equal `frame_index`."""
    image = np.full((4, 4, 3), frame_index, dtype=np.uint8)
    return StepResult(task="Go.", actions=("left", "right"), image=image, text="")


def get_frame_indices(prompt):
    return [int(image[0, 0, 0]) for image in prompt.images]


def build_prompts(actions):
    """Return the prompts of an episode that takes `actions`, with three frames each."""
    builder = PromptBuilder(ActionFormat(), frame_counts={ENV_NAME: 3})
    prompts = [builder.build_first_prompt(ENV_NAME, make_observation(0))]
    steps = []
    for frame_index, action in enumerate(actions, start=1):
        steps.append(SimpleNamespace(prompt=prompts[-1], action=action))
        prompts.append(builder.build_next_prompt(ENV_NAME, make_observation(frame_index), steps, completion=None))
    return prompts


def test_a_prompt_holds_the_latest_frames_oldest_first():
    prompts = build_prompts(["left", "left", "left"])
    assert [get_frame_indices(prompt) for prompt in prompts] == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]


def test_an_invalid_reply_adds_no_frame():
    prompts = build_prompts(["left", None])
    assert get_frame_indices(prompts[2]) == get_frame_indices(prompts[1]) == [0, 0, 1]
