"""A resolved config as the constructor arguments of the world model."""

from collections.abc import Sequence
from pathlib import Path

import torch

from vldac_lib import checkpoint
from vldac_lib.dwell.backbone import Backbone, keep_layers
from vldac_lib.dwell.config import WorldModelConfig
from vldac_lib.dwell.teacher import Teacher
from vldac_lib.dwell.world_model import WorldModel
from vldac_lib.model import families
from vldac_lib.model.lora import LoraOptions
from vldac_lib.runtime import Runtime


def make_world_model(
    config: WorldModelConfig, action_names: Sequence[str], teacher: Teacher | None, runtime: Runtime
) -> WorldModel:
    """Return an untrained model, whose initial weights `config.seed` determines."""
    assert config.image_size, "the config is not resolved"
    base_model, processor = families.load_model(config.model, config.dtype, config.device, config.image_size)
    if config.layers:
        keep_layers(base_model.get_decoder(), config.layers)
    torch.manual_seed(config.seed)
    backbone = Backbone(
        base_model,
        processor,
        LoraOptions(config.lora_rank, config.lora_alpha, config.lora_modules),
        image_size=config.image_size,
        gradient_checkpointing=config.gradient_checkpointing,
        runtime=runtime,
    )
    return WorldModel(
        backbone, action_names, teacher, grid_size=config.grid, use_tiles=config.tiles, temperature=config.temperature
    )


def load_world_model(config: WorldModelConfig, run_directory: Path, checkpoint_name: str = "last") -> WorldModel:
    """Return a run's trained model for acting, which needs neither the teacher nor the grounding projection."""
    state = checkpoint.load_policy_state(run_directory, checkpoint_name)
    model = make_world_model(config, state["actions"], teacher=None, runtime=Runtime())
    model.load_state_dict(state | {"grounding": {}})
    return model
