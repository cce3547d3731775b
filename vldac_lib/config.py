"""Every setting, declared once. The defaults are the paper's, and the presets in configs/ hold differences."""

import os
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, Self

from vldac_lib.errors import UsageError
from vldac_lib.presets import merge_presets
from vldac_lib.settings import adjustable, check_types_and_bounds, non_negative, positive, resumable

Device = Literal["auto", "cpu", "cuda"]
SamplerName = Literal["auto", "transformers", "vllm"]


def to_builtin_value(value: Any) -> Any:
    """Convert a path to a string and a NumPy scalar to a Python number."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if getattr(value, "shape", None) == () else value


class _AppliesPresets(type):
    """Makes `Config(**settings)` take the settings that it is not given from the presets, as the command does."""

    def __call__(cls: Any, **settings: Any) -> Any:
        settings = {name: to_builtin_value(value) for name, value in settings.items()}
        if all(setting.name in settings for setting in fields(cls)):  # as in dataclasses.replace
            return cls.without_presets(**settings)
        config, _ = merge_presets(cls, settings)
        return config


@dataclass
class BaseConfig(metaclass=_AppliesPresets):
    """The settings of every method: the run directory, the environments and the base model."""

    base_script: ClassVar[str] = "vldac"  # the built-in script whose agent a run of this class has

    env: str = "miniworld"
    """A short name (miniworld, numberline, alfworld, ...), a Gymnasium id or module:Id, or several with commas."""
    config: str = ""
    """Presets or YAML files, comma-separated, applied from left to right."""
    out: str = ""
    """The run directory, which must be new or empty. Default: a new one under runs/."""
    resume: str = ""
    """Continue the run in this directory."""
    auto_resume: bool = False
    """Continue the run in --out if there is one, and else start it. A scheduler can repeat such a command."""
    seed: int = non_negative(0, maximum=2**32 - 1)
    """Determines the initial weights, the training episodes and all sampling."""

    # Environments
    miniworld_task: str = "oneroom"
    """The task that the name `miniworld` stands for."""
    small_worlds: bool = False
    """Use each environment's CPU defaults for the image size and the step budget."""
    total_steps: int | None = positive(None, resumable=True)
    """Environment steps to train for, rounded up to whole rollouts and one policy update. None: the default."""
    max_episode_steps: int | None = positive(None)
    """Step limit of an episode, invalid replies included. None: the environment's default."""
    image_size: int | None = positive(None, maximum=4096)
    """Frames are resized to about this many pixels a side. None: the environment's default."""
    num_envs: int = positive(32, maximum=4096)
    """Environments that step and sample as one batch, over all ranks."""
    workers: int | None = positive(None, maximum=4096, resumable=True)
    """Simulator processes per rank. None: one per core, and at most one per environment."""
    env_timeout: float = positive(60.0, maximum=86400, resumable=True)
    """Seconds that a reset or a step may take before its worker is restarted."""

    # Task data. --resume accepts another location of the same content.
    alfworld_data: str | None = adjustable(None)
    """The directory that contains json_2.1.1. None: $ALFWORLD_DATA, or alfworld-download's. '': generated games."""
    webshop_data: str | None = adjustable(None)
    """The directory of WebShop's files. None: $WEBSHOP_DATA. '': a generated catalogue."""
    svg_data: str | None = adjustable(None)
    """A directory of target images. None: $SVG_DATA. '': generated shapes."""
    navigation_data: str | None = adjustable(None)
    """A JSON file of tasks. None: $NAVIGATION_DATA. '': generated tasks."""

    # Base model
    model: str = adjustable("Qwen/Qwen2-VL-7B-Instruct")
    """A Hugging Face name or a local directory. --resume accepts another location of the same weights."""
    device: Device = resumable("auto")
    """auto: CUDA if it is available."""
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    """Type of the frozen weights. Adapters, the value head and log-probabilities are always float32."""
    gradient_checkpointing: bool = resumable(False)
    """Recompute each layer in the backward pass instead of storing its activations."""

    # Evaluation during training
    eval_every: int | None = non_negative(None, resumable=True)
    """Steps between evaluations on the tuning set. None: as often as fits in a tenth of the run's time. 0: never."""
    eval_episodes: int = positive(32, maximum=10**6, resumable=True)
    """Episodes per environment in each of those evaluations."""

    # Output
    save_every: int = non_negative(0, resumable=True)
    """Also keep the adapter once per this many steps, beside the last and the best. 0: never."""
    checkpoint_seconds: float = non_negative(60.0, resumable=True)
    """Save after an update once the last checkpoint is this old."""
    wandb: str | None = resumable(None)
    """Also log to the Weights & Biases project of this name."""

    @classmethod
    def without_presets(cls, **settings: Any) -> Self:
        """Return an instance whose other settings are the dataclass defaults."""
        return type.__call__(cls, **{name: to_builtin_value(value) for name, value in settings.items()})

    @classmethod
    def get_inapplicable_settings(cls) -> set[str]:
        """Return the settings of `Config` that this class lacks. They are ignored in built-in presets."""
        return {setting.name for setting in fields(Config)} - {setting.name for setting in fields(cls)}

    @property
    def env_names(self) -> list[str]:
        return self.env.split(",")

    def get_method_presets(self) -> list[str]:
        """Return the presets that these settings imply. They apply after the machine's and before `--config`."""
        return []

    def get_env_aliases(self) -> dict[str, str]:
        return {"miniworld": f"miniworld-{self.miniworld_task}"}

    def get_min_update_count(self) -> int:
        """Return the number of updates that a run takes even past `total_steps`, so that it trains its policy."""
        return 1

    def get_warmup_steps(self) -> int:
        """Return the number of initial steps that leave the policy unchanged."""
        return 0

    def validate(self) -> None:
        """Raise `UsageError` if a setting is invalid. A subclass adds its own checks."""
        check_types_and_bounds(self)
        if self.auto_resume and not self.out:
            raise UsageError("--auto-resume needs --out, the run directory to start or continue.")


@dataclass
class Config(BaseConfig):
    """VL-DAC's hyperparameters."""

    init: str = ""
    """Start from the adapter of the run in this directory, which then is also the KL reference."""

    # Adapters and value head
    lora_rank: int = positive(16, maximum=1024)
    """Rank of each adapter."""
    lora_alpha: int = positive(32)
    """An adapter's output is scaled by alpha / rank."""
    lora_modules: str = "all"
    """The language model's projections that get an adapter, such as q_proj,v_proj."""
    lora_layers: tuple[int, ...] = non_negative(())
    """Indices of the layers to adapt; those below the lowest run once per step. Empty: all."""
    lora_init: Literal["random", "whitened"] = "random"
    """whitened: freeze each LoRA A at the whitened principal directions of the first rollout's observations."""
    value_widths: tuple[int, ...] = positive((3072, 2048), maximum=65536)
    """Hidden widths of the value head."""
    standardise_features: bool = False
    """Standardize the value head's input by each rollout's mean and standard deviation."""

    # Prompts and replies
    frames: int | None = positive(None, maximum=256)
    """Number of recent frames in a prompt. None: the environment's default."""
    reply: Literal["action", "thoughts", "free"] = "thoughts"
    """action: an admissible action alone. thoughts: free thoughts, then an admissible action. free: no constraint."""
    max_reply_tokens: int = positive(256)
    """Budget of freely sampled tokens: the thoughts, or the whole reply if it is unconstrained."""
    max_answer_tokens: int | None = positive(None)
    """Token budget of a free-text action. None: the environment's default, or else max_reply_tokens."""
    min_reply_tokens: int = non_negative(0)
    """Thoughts or a free reply cannot end before this many tokens."""
    temperature: float = positive(0.2)
    """Applies to sampling, training and evaluation."""
    invalid_penalty: float = non_negative(1.0)
    """An invalid reply costs this reward and one step, and the environment does not advance."""
    sampler: SamplerName = resumable("auto")
    """auto: vLLM on a GPU, if it is installed and passes its start-up checks, and otherwise transformers."""

    # Algorithm
    rollout_steps: int = positive(16)
    """Steps of each environment between updates."""
    gamma: float = non_negative(0.995, maximum=1)
    """Discount per environment step."""
    gae_lambda: float = non_negative(0.99, maximum=1)
    """GAE's trade-off between bias (0) and variance (1)."""
    advantage_eps: float = positive(1e-8)
    """Added to the advantages' standard deviation before dividing by it."""
    clip: float = positive(0.1)
    """PPO's clip range, for token ratios and for values."""
    max_importance_weight: float = positive(2.0)
    """Upper bound on the per-token weight that corrects for the rounding difference between vLLM and the trainer."""
    kl_coef: float = non_negative(0.05)
    """Weight of the per-token KL to the reference policy. 0 also skips the reference pass."""
    value_coef: float = non_negative(0.25)
    """Weight of the value loss."""
    entropy_coef: float = non_negative(0.0)
    """Weight of an entropy bonus; the paper has none."""
    warmup_updates: int = non_negative(2)
    """Number of initial updates that train only the value head."""

    # Optimization
    epochs: int = positive(2)
    """Passes over each rollout."""
    minibatch_size: int = positive(16)
    """Environment steps per optimizer step, over all ranks."""
    lr: float = positive(5e-5, adjustable=True)
    """The adapters' initial learning rate."""
    value_lr: float | None = positive(None, adjustable=True)
    """The value head's initial learning rate. None: the same as lr."""
    lr_decay_updates: int | None = positive(None, adjustable=True)
    """Both learning rates follow a cosine for this many updates, and then stay constant. None: over total_steps."""
    min_lr_decay_steps: int = non_negative(0, adjustable=True)
    """Without lr_decay_updates, the cosine spans at least this many steps, so that a short run ends before it does."""
    lr_final_ratio: float = non_negative(0.01, maximum=1, adjustable=True)
    """The fraction of each learning rate that remains after the decay."""
    max_grad_norm: float = positive(1.0, adjustable=True)
    """The gradient is clipped to this norm."""
    micro_batch_tokens: int = positive(2048, resumable=True)
    """Tokens per forward pass in training. It changes the memory used, not the gradient."""
    max_logprob_gap: float | None = positive(None, resumable=True)
    """Stop if sampler and trainer differ by more, on any token in float32 or on average in bfloat16.
    None: 0.005 / temperature and 0.25 / temperature."""

    def get_whitening_options(self) -> tuple[str, float]:
        """Return the modules that `lora_init="whitened"` applies to, and the scale of their A."""
        return "all", 1.0

    def validate(self) -> None:
        super().validate()
        if self.min_reply_tokens > self.max_reply_tokens:
            raise UsageError(
                f"--min-reply-tokens is {self.min_reply_tokens}, above --max-reply-tokens ({self.max_reply_tokens})."
            )

    def get_min_update_count(self) -> int:
        return self.warmup_updates + 1

    def get_warmup_steps(self) -> int:
        return self.warmup_updates * self.num_envs * self.rollout_steps
