"""Fixtures of the Dwell tests. dwell_helpers.py has the shared functions."""

import functools

import pytest
import transformers
from dwell_helpers import SHORT_RUN_SETTINGS, TEACHER_CONFIGS
from helpers import make_tiny_config

from vldac_lib.commands import dwell


@pytest.fixture(scope="session")
def make_random_teacher(tmp_path_factory):
    """A function that returns the directory of a tiny teacher of a model type."""

    @functools.cache
    def make_teacher(model_type):
        directory = tmp_path_factory.mktemp(model_type)
        transformers.AutoModel.from_config(TEACHER_CONFIGS[model_type]).save_pretrained(directory)
        return str(directory)

    return make_teacher


@pytest.fixture
def config(smolvlm, make_random_teacher):
    return make_tiny_config(smolvlm, dwell.Config, teacher=make_random_teacher("dinov2"), **SHORT_RUN_SETTINGS)
