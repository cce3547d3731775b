"""The settings that VAGEN's training, its supervised start and its evaluation share."""

from dataclasses import dataclass
from typing import Literal

from vldac_lib import envs
from vldac_lib.config import Config
from vldac_lib.errors import UsageError
from vldac_lib.settings import positive

FormatName = Literal["no-think", "free-think", "state-estimation", "transition-modelling", "world-modelling"]
SEVERAL_MOVES_SUFFIX = "-vagen"


@dataclass
class DialogueConfig(Config):
    """`Config` with tagged replies and multi-turn prompts."""

    base_script = "imitate"

    format: FormatName | None = None
    """The tagged sections of a reply. --reply thoughts forces the tags, and --reply free leaves them to the model."""
    context: Literal["frames", "dialogue", "summary"] = "frames"
    """A prompt's history. frames: the latest frames. dialogue: every turn. summary: every turn since a summary."""
    context_tokens: int = positive(4000)
    """Before a dialogue exceeds this length, the older half of its turns is dropped, or the policy summarizes it."""
    several_moves: bool = False
    """`sokoban` and `frozenlake` stand for VAGEN's protocol: three turns of up to three moves."""
    whitened_modules: str = "all"
    """Those of --lora-modules that --lora-init whitened applies to. Only the others can learn a reply's wording."""
    whitened_gain: float = positive(1.0)
    """The scale of a whitened LoRA A, which multiplies the effective learning rate of its adapter."""

    def get_env_aliases(self) -> dict[str, str]:
        aliases = super().get_env_aliases()
        if self.several_moves:
            for name in envs.REGISTRY:
                if name.endswith(SEVERAL_MOVES_SUFFIX):
                    aliases[name.removesuffix(SEVERAL_MOVES_SUFFIX)] = name
        return aliases

    def get_whitening_options(self) -> tuple[str, float]:
        return self.whitened_modules, self.whitened_gain

    def validate(self) -> None:
        super().validate()
        if self.format and self.reply == "action":
            raise UsageError(
                f"--format {self.format} needs --reply thoughts or free, and --reply is action. "
                "For an action alone, use --format no-think."
            )
