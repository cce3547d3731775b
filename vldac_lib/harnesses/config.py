"""The flags of eval.py that select a benchmark harness."""

from dataclasses import dataclass
from typing import Literal


@dataclass
class HarnessConfig:
    """Instead of running an environment, compare the run's base and tuned model on a benchmark."""

    lmms_eval: str = ""
    """lmms-eval's task names, or visualwebbench, general or paper for several, with commas."""
    balrog: str = ""
    """The directory of a BALROG checkout."""
    harness_python: str = ""
    """The Python in which the harness is installed. Default: this one."""
    harness_args: str = ""
    """More arguments for the harness, as one string: --harness-args='--limit 100' or 'envs.names=crafter'."""
    agent: Literal["naive", "cot"] = "naive"
    """BALROG: reply with an action, or reason first."""
    images: bool = False
    """BALROG: show the current frame beside the text. --blind shows a black one."""
    rounds: int = 10
    """BALROG: episodes of each task. Both models get the same seeds."""
