"""A trained run's settings and prompt builder. A fork's code is executed only if the user names its script."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vldac_lib import scripts
from vldac_lib.agent_loader import AgentLoader, get_agent_loader
from vldac_lib.config import BaseConfig
from vldac_lib.errors import UsageError
from vldac_lib.prompts import PromptBuilder
from vldac_lib.resolve import resolve_config
from vldac_lib.run_directory import SCRIPT_FILE, load_run_config, read_script_record
from vldac_lib.scripts import ScriptRecord


@dataclass(frozen=True)
class AgentSpec:
    """All that is needed to build an agent, except for its weights."""

    config: BaseConfig
    loader: AgentLoader
    make_prompt_builder: Callable[[Any], PromptBuilder]
    has_custom_prompts: bool = False


def load_agent_spec(run_directory: str | Path, script_path: str | Path | None, needs_prompts: bool = True) -> AgentSpec:
    """
    Args:
        script_path: The run's script. It is required, and executed, only if that has its own prompt builder.
        needs_prompts: False for a scripted policy, which reads no prompt.
    """
    record = read_script_record(run_directory)
    loader = get_agent_loader(record.base)
    if record.prompt_builder is None or not needs_prompts:
        return AgentSpec(load_run_config(loader.config_class, run_directory), loader, loader.make_prompt_builder)

    module = _import_run_script(Path(run_directory), record, script_path)
    config = load_run_config(module.Config, run_directory)
    resolved_config = resolve_config(config)
    prompt_builder = module.make_prompt_builder(resolved_config)
    is_default_builder = prompt_builder == loader.make_prompt_builder(resolved_config)
    if is_default_builder or scripts.describe_prompt_builder(prompt_builder) != record.prompt_builder:
        raise UsageError(
            f"make_prompt_builder in {script_path} does not give the prompt builder that {run_directory} was trained "
            f"with ({record.prompt_builder}). Restore the files that define it."
        )
    return AgentSpec(config, loader, module.make_prompt_builder, has_custom_prompts=True)


def _import_run_script(run_directory: Path, record: ScriptRecord, script_path: str | Path | None) -> Any:
    copy_path = shlex.quote(str(run_directory / SCRIPT_FILE))
    remedy = f"The run has a copy of it; if you trust that code, use --script {copy_path}"
    if script_path is None:
        raise UsageError(
            f"{run_directory} was trained with the prompt builder of {record.name}.py, and needs that script: name it "
            f"with --script, or script= in Python. {remedy}"
        )
    if scripts.compute_digest(Path(script_path)) != record.digest:
        raise UsageError(f"--script {script_path} is not the code that trained {run_directory}. {remedy}")
    module = scripts.import_script(Path(script_path))
    for name in ("Config", "make_prompt_builder"):
        if not hasattr(module, name):
            raise UsageError(f"--script {script_path} must define `{name}` at its top level, as vldac.py does.")
    return module
