"""The checkpoint and the exported adapter on disk. Each file is replaced atomically."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from vldac_lib.errors import RunError, UsageError
from vldac_lib.files import sync_file, write_atomically
from vldac_lib.model.lora import DEFAULT_ADAPTER, LoraAdapters
from vldac_lib.model.prompt_encoder import PromptEncoder
from vldac_lib.run_directory import (
    ADAPTER_FILE,
    ADAPTER_WEIGHTS_NAME,
    INITIAL_ADAPTER_FILE,
    STATE_FILE,
    find_adapter_directory,
)

FORMAT_VERSION = 1
POLICY_STATE_NAME = "policy.pt"  # beside a kept adapter that is not the whole policy


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class AdaptedModel(Stateful, Protocol):
    """A policy. Its `state_dict` holds the default adapter under the key "adapters"."""

    adapter_is_policy: bool  # whether the base model with the default adapter is enough to act
    model: Any
    lora: LoraAdapters
    prompt_encoder: PromptEncoder
    processor: Any

    def has_finite_outputs(self, replies: Sequence[Any]) -> bool:
        """Return whether the current weights give finite outputs, for a sample of the last rollout's `replies`."""


def copy_to_cpu(state: Any) -> Any:
    """Return a deep copy of a state dict, which further training does not change."""
    if isinstance(state, Tensor):
        return state.detach().to("cpu", copy=True)
    if isinstance(state, dict):
        return {key: copy_to_cpu(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return type(state)(map(copy_to_cpu, state))
    return state


@contextmanager
def report_save_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # on a full disk, tokenizers raises a plain Exception
        if isinstance(error, RunError):
            raise
        raise RunError(
            f"cannot save to {directory}; is its disk full? ({error}) Any earlier checkpoint is intact."
        ) from None


def read_torch_file(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # the unpickler may fail in any way on damaged bytes
        raise UsageError(f"{path} is missing or damaged, or is not vldac's. Restore it from a copy.") from None


def save_checkpoint(run_directory: Path, state: dict[str, Any], policy: AdaptedModel, rewrite_metadata: bool) -> None:
    """Both files are written before either is replaced. The adapter is replaced first, so it is never the older.

    `rewrite_metadata` also writes the PEFT config and the processor, which do not change during training.
    """
    with report_save_errors(run_directory):
        if rewrite_metadata:
            _save_adapter_metadata((run_directory / ADAPTER_FILE).parent, policy)
        with (
            write_atomically(run_directory / STATE_FILE) as state_path,
            write_atomically(run_directory / ADAPTER_FILE) as adapter_path,
        ):
            _write_adapter_weights(adapter_path, state, {})
            torch.save({"format": FORMAT_VERSION, **state}, state_path)
            sync_file(state_path)


def save_kept_adapter(directory: Path, state: dict[str, Any], policy: AdaptedModel, metadata: dict[str, str]) -> None:
    """Write the adapter in the checkpoint `state` as a PEFT directory. The processor is that in adapter/."""
    with report_save_errors(directory), write_atomically(directory / ADAPTER_WEIGHTS_NAME) as adapter_path:
        if not (directory / ADAPTER_WEIGHTS_NAME).exists():
            policy.lora.peft_model.peft_config[DEFAULT_ADAPTER].save_pretrained(directory)
        _write_adapter_weights(adapter_path, state, metadata)
        if not policy.adapter_is_policy:
            with write_atomically(directory / POLICY_STATE_NAME) as state_path:
                torch.save(state["policy"], state_path)


def _write_adapter_weights(path: Path, state: dict[str, Any], metadata: dict[str, str]) -> None:
    step = str(state["collector"]["steps"])
    safetensors.torch.save_file(state["policy"]["adapters"], path, {"format": "pt", "step": step, **metadata})


def _save_adapter_metadata(adapter_directory: Path, policy: AdaptedModel) -> None:
    adapter_directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=adapter_directory, prefix=".") as staging_directory:
        policy.lora.peft_model.peft_config[DEFAULT_ADAPTER].save_pretrained(staging_directory)
        policy.processor.save_pretrained(staging_directory)
        for staged_path in Path(staging_directory).rglob("*.*"):
            with write_atomically(adapter_directory / staged_path.relative_to(staging_directory)) as temporary_path:
                staged_path.replace(temporary_path)


def load_checkpoint(run_directory: Path) -> dict[str, Any] | None:
    """Return None if the run was killed before its first checkpoint."""
    path = run_directory / STATE_FILE
    if not path.exists():
        return None
    state = read_torch_file(path)
    if state.get("format") != FORMAT_VERSION:
        raise UsageError(
            f"{path} has format {state.get('format')}, and this vldac reads {FORMAT_VERSION}. Upgrade vldac."
        )
    return state


def load_adapter(run_directory: Path, checkpoint: str = "last") -> dict[str, Tensor]:
    """`checkpoint` is "last", "best" or a step."""
    path = find_adapter_directory(run_directory, checkpoint) / ADAPTER_WEIGHTS_NAME
    is_last = path == run_directory / ADAPTER_FILE
    return _read_safetensors(path, f"--resume {run_directory} writes it again." if is_last else "Restore it.")


def load_policy_state(run_directory: Path, checkpoint: str = "last") -> dict[str, Any]:
    """Return the `state_dict` of a policy whose adapter is not all of it."""
    directory = find_adapter_directory(run_directory, checkpoint)
    if directory != (run_directory / ADAPTER_FILE).parent:
        return read_torch_file(directory / POLICY_STATE_NAME)
    state = load_checkpoint(run_directory)
    if state is None:
        raise UsageError(f"{run_directory} has no checkpoint: {STATE_FILE} is missing.")
    return state["policy"]


def load_initial_adapter(run_directory: Path) -> dict[str, Tensor]:
    return _read_safetensors(run_directory / INITIAL_ADAPTER_FILE, "Restore it from a copy.")


def save_initial_adapter(run_directory: Path, adapter: dict[str, Tensor]) -> None:
    """A run keeps a copy of the adapter that --init names, since that run may train on or be deleted."""
    path = run_directory / INITIAL_ADAPTER_FILE
    if not path.exists():
        with report_save_errors(run_directory), write_atomically(path) as temporary_path:
            safetensors.torch.save_file(adapter, temporary_path)


def _read_safetensors(path: Path, remedy: str) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot read {path} ({error}). {remedy}") from None
