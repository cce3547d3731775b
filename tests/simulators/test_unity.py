"""Starting AI2-THOR, against mocks: the client's version, each rank's GPU, and the time that ranks wait."""

import importlib.metadata
import os
import sys
from unittest import mock

import pytest

from vldac_lib.config import Config
from vldac_lib.distributed import ProcessGroup
from vldac_lib.envs import REGISTRY
from vldac_lib.errors import UsageError
from vldac_lib.resolve import resolve_config
from vldac_lib.simulators import unity
from vldac_lib.simulators.alfworld import thor
from vldac_lib.simulators.navigation import env as navigation


@pytest.fixture
def third_local_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.delenv("DISPLAY", raising=False)


@pytest.mark.parametrize(
    ("start", "version", "message"),
    [
        (thor.start_simulator, "5.0.0", r"needs ai2thor 2, but 5.0.0 is installed.*alfworld\[vis\]"),
        (navigation.start_controller, "2.1.0", r"needs ai2thor 5, but 2.1.0 is installed.*\[navigation\]"),
    ],
)
def test_the_other_environments_client_is_refused(start, version, message, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    with pytest.raises(UsageError, match=message):
        start()


def test_a_mixture_of_both_environments_is_refused():
    with pytest.raises(UsageError, match="cannot be installed together"):
        resolve_config(Config.without_presets(env="navigation,alfworld-thor"))


@pytest.mark.parametrize(("visible_devices", "expected"), [("", 2), ("4,5,6,7", 2), ("6", 0)])
def test_headless_unity_gets_its_ranks_gpu(visible_devices, expected, third_local_rank, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    client = mock.Mock()
    for module_name in ("ai2thor", "ai2thor.controller", "ai2thor.platform"):
        monkeypatch.setitem(sys.modules, module_name, client)
    navigation.start_controller()
    assert client.Controller.call_args.kwargs["gpu_device"] == expected


@pytest.mark.parametrize(
    ("display", "screen_count", "expected"),
    [(":1", 4, ":1.2"), (":1", 1, ":1.0"), (":1.3", 4, ":1.3"), (":1", 0, ":1")],
)
def test_unity_gets_its_ranks_x_screen(display, screen_count, expected, third_local_rank, monkeypatch):
    monkeypatch.setenv("DISPLAY", display)
    monkeypatch.setattr(unity, "count_x_screens", lambda display: screen_count)
    unity.select_x_screen()
    assert os.environ["DISPLAY"] == expected


def test_ranks_wait_longer_than_any_simulator_may_take_to_start(monkeypatch):
    torch = mock.Mock()
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "accelerate", mock.Mock())
    monkeypatch.setenv("WORLD_SIZE", "2")
    ProcessGroup.join()
    timeout = torch.distributed.new_group.call_args.kwargs["timeout"]
    assert timeout.total_seconds() > max(registration.startup_timeout_seconds for registration in REGISTRY.values())


@pytest.mark.parametrize(
    "objects", [[], [{"objectId": "Fridge|0", "objectType": "Fridge", "position": {"x": 0, "z": 0}}]]
)
def test_task_generation_stops_if_no_scene_has_a_valid_task(objects, monkeypatch):
    controller = mock.Mock()
    controller.reset.return_value.metadata = {"objects": objects}
    controller.step.return_value.metadata = {"actionReturn": [{"x": 0, "y": 0.9, "z": 0}]}
    monkeypatch.setattr(navigation, "start_controller", lambda: controller)
    with pytest.raises(UsageError, match=r"none of 40 sampled scenes.*--navigation-data"):
        navigation.Navigation().reset(seed=0)
    assert controller.reset.call_count == 40
