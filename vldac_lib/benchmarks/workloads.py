"""The size of a timed job, and the training config that does that much work."""

from dataclasses import dataclass, replace
from typing import Any

from vldac_lib.config import Config, SamplerName
from vldac_lib.resolve import resolve_config
from vldac_lib.settings import positive

# The rows of `--suite workloads`, as changes to a `Workload`.
WORKLOAD_ROWS: dict[str, dict[str, Any]] = {
    "paper-shaped": {},
    "1 frame": {"frames": 1},
    "8 frames": {"frames": 8, "plain_steps": 1},
    "1 reply token": {"reply_tokens": 1},
    "256 reply tokens": {"reply_tokens": 256, "rollout_steps": 1, "plain_steps": 1},
    "uneven replies": {"reply_tokens": 128, "uneven": True, "rollout_steps": 2},
    "4 worlds": {"num_envs": 4},
    "64 worlds": {"num_envs": 64, "rollout_steps": 2},
    "SmolVLM-500M": {"model": "HuggingFaceTB/SmolVLM-500M-Instruct", "rollout_steps": 2, "plain_steps": 1},
}


@dataclass(frozen=True)
class Workload:
    """The job that is timed."""

    model: str | None = None
    """None: the model of this machine's preset."""
    env: str = "vldac_lib.simulators.workload:Workload-v0"
    """An environment that accepts any text as an action."""
    sampler: SamplerName = "auto"
    """The sampler of the timed vldac.py run."""
    num_envs: int = 16
    """Environments of the timed vldac.py run."""
    rollout_steps: int = 4
    """Steps of each environment in an update."""
    updates: int = positive(1)
    """Updates of the timed run. If there are several, `--suite features` omits the first, which fits the adapters."""
    plain_steps: int = positive(2)
    """Steps of the plain loop, each of which costs the same."""
    frames: int = 4
    """Frames in a prompt."""
    image_size: int = 256
    """Pixels a side."""
    reply_tokens: int = positive(32)
    """Length of every reply. Each token is sampled from the whole vocabulary."""
    uneven: bool = False
    """Let replies end early, at temperature 1. The plain loop's replies have their mean length."""

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.rollout_steps

    def get_common_flags(self) -> list[str]:
        """Return the flags for a command whose other settings come from its own presets."""
        flags = ["--num-envs", str(self.num_envs)]
        if self.model:
            flags += ["--model", self.model]
        return flags

    def make_config(self) -> Config:
        """Return the paper's settings at this size, resolved. The machine's preset only selects how the model runs."""
        machine_config = Config()
        config = Config.without_presets(
            env=self.env,
            model=self.model or machine_config.model,
            dtype=machine_config.dtype,
            gradient_checkpointing=machine_config.gradient_checkpointing,
            sampler=self.sampler,
            reply="action",
            min_reply_tokens=self.reply_tokens,
            max_reply_tokens=self.reply_tokens,
            frames=self.frames,
            image_size=self.image_size,
            num_envs=self.num_envs,
            rollout_steps=self.rollout_steps,
            total_steps=self.updates * self.steps_per_update,
            warmup_updates=0,
        )
        if self.uneven:
            config = replace(config, min_reply_tokens=1, temperature=1.0)
        return resolve_config(config)
