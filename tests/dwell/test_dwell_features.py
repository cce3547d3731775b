"""The feature cache and the teacher."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from dwell_helpers import ACTIONS, TEACHER_CONFIGS, make_untrained_model
from helpers import DEVICE, make_image

from vldac_lib.commands import dwell
from vldac_lib.dwell.features import resample_tokens
from vldac_lib.dwell.teacher import Teacher
from vldac_lib.envs import StepResult


@pytest.mark.parametrize("tiles", [False, True])
def test_each_distinct_frame_or_tile_is_encoded_once(config, tiles):
    model = make_untrained_model(replace(config, tiles=tiles))
    cache = model.feature_cache
    initial_image_count = model.prompt_encoder.encoded_image_count
    teacher_batch_sizes = []
    cache.teacher.model.register_forward_pre_hook(lambda _, inputs: teacher_batch_sizes.append(len(inputs[0])))
    board = np.zeros((32, 32, 3), np.uint8)
    board[:16, 16:] = 200
    observations = [StepResult("Go.", ACTIONS, image, "") for image in (board, board[::-1].copy(), board.copy())]

    encoded = cache.encode_observations(observations[:2]) + cache.encode_observations(observations[2:])
    original, flipped, repeated = cache.get_features(encoded)

    assert model.prompt_encoder.encoded_image_count - initial_image_count == 2
    assert sum(teacher_batch_sizes) == 2
    assert torch.equal(original, repeated)
    assert torch.equal(original[[2, 3, 0, 1]], flipped) == tiles
    assert not torch.equal(original[0], original[1])


def test_tokens_are_pooled_or_interpolated_in_row_major_order():
    pooled = resample_tokens(torch.arange(8.0)[:, None], row_count=2, output_size=2)
    interpolated = resample_tokens(torch.tensor([[0.0], [4.0]]), row_count=1, output_size=2)
    assert pooled.flatten().tolist() == [0.5, 2.5, 4.5, 6.5]
    assert interpolated.flatten().tolist() == [0, 4, 0, 4]


@pytest.mark.parametrize("model_type", TEACHER_CONFIGS)
def test_a_teacher_returns_patches_in_row_major_order(make_random_teacher, model_type):
    teacher = Teacher(make_random_teacher(model_type), 16, "float32", DEVICE)
    image = make_image(0, 16, 16)
    changed_image = image.copy()
    changed_image[:8, 8:] = 255
    features, changed_features = teacher.encode_images([image, changed_image])
    assert features.shape == (4, 24)
    assert (changed_features - features).norm(dim=1).argmax() == 1


@pytest.mark.slow
def test_the_default_teacher_encodes_single_frames():
    teacher = Teacher(dwell.Config.without_presets().teacher, None, "float32", "auto")
    first, second = teacher.encode_images([make_image(0), make_image(1)])
    assert first.shape == (256, 1024)
    assert first.isfinite().all()
    assert not torch.allclose(first, second)
