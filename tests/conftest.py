"""Fixtures. helpers.py has the shared functions."""

import ctypes
import functools
import sys
from pathlib import Path

import pytest
import random_models
import torch

pytest.register_assert_rewrite("helpers")

for driver_path in Path(sys.prefix).glob("lavapipe/lib/libvulkan_lvp.so"):  # it cannot load after MiniWorld has
    ctypes.CDLL(str(driver_path))
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def use_generated_tasks(monkeypatch):
    """The environments use vldac's generated tasks, unless a test names data."""
    for name in ("ALFWORLD_DATA", "WEBSHOP_DATA", "SVG_DATA", "NAVIGATION_DATA"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def make_random_model(tmp_path_factory):
    """A function that returns the directory of a tiny model of a family."""

    @functools.cache
    def make_model(family, head_size=8):
        processor, config = random_models.FAMILIES[family](head_size)
        return random_models.save_model(tmp_path_factory.mktemp(family), processor, config)

    return make_model


@pytest.fixture
def smolvlm(make_random_model):
    return make_random_model("smolvlm")


@pytest.fixture(params=["smolvlm", "qwen2_vl"])
def model(request, make_random_model):
    return make_random_model(request.param)


@pytest.fixture
def lamp_env_id(tmp_path):
    """The id of the manual's example environment, saved in tmp_path."""
    page = (Path(__file__).parents[1] / "docs/environments.md").read_text()
    (tmp_path / "lamp.py").write_text(page.split("```python")[1].split("```")[0])
    return "lamp:Lamp-v0"
