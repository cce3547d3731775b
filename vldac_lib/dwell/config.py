"""The settings that determine Dwell's agent. dwell.py adds those of training."""

from dataclasses import dataclass

from vldac_lib.config import BaseConfig
from vldac_lib.settings import non_negative, positive


@dataclass
class WorldModelConfig(BaseConfig):
    """The settings that training and evaluation share."""

    base_script = "dwell"

    grid: int = positive(6, maximum=32)
    """A state has grid x grid slots, one for each region of the frame."""
    tiles: bool = False
    """Pass each slot's region through the vision tower and the teacher as a separate image. Meant for board games."""
    layers: tuple[int, ...] = non_negative(())
    """Indices of the language model's layers to use. Empty: all."""
    lora_rank: int = positive(16, maximum=1024)
    """Rank of each adapter."""
    lora_alpha: int = positive(32)
    """An adapter's output is scaled by alpha / rank."""
    lora_modules: str = "all"
    """The language model's projections that get an adapter, such as q_proj,v_proj."""
    temperature: float = positive(0.2)
    """Divides the action logits, in training and in evaluation."""
