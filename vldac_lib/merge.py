"""Merging a run's adapter into its base model. Torch is imported only once the arguments are known to be valid."""

import tempfile
from pathlib import Path
from typing import Any, Literal

import safetensors

from vldac_lib.agent_loader import load_adapter_config
from vldac_lib.errors import RunError, UsageError
from vldac_lib.provenance import check_model_digest
from vldac_lib.run_directory import find_adapter_directory

ExportDtype = Literal["float32", "float16", "bfloat16"]


def export_merged_model(
    run_directory: str | Path,
    output_directory: str | Path,
    dtype: ExportDtype | None = None,
    checkpoint: str = "last",
    model_name: str = "",
) -> float:
    """Write the run's merged model and the base model's processor to `output_directory`, which must not exist.

    Args:
        dtype: Type of the saved weights. None: the run's.
        checkpoint: The adapter to merge: "last", "best" or a step.
        model_name: The location of the run's base model, if it has moved.

    Returns:
        The norm of the error from rounding to `dtype`, relative to the norm of the adapter's change to the weights.
    """
    config = load_adapter_config(run_directory)
    if Path(output_directory).exists():
        raise UsageError(f"{output_directory} exists; name a new directory.")
    find_adapter_directory(Path(run_directory), checkpoint)
    model_name = model_name or config.model

    from vldac_lib.checkpoint import load_adapter
    from vldac_lib.factories import make_lora_options
    from vldac_lib.model import families
    from vldac_lib.model.lora import DEFAULT_ADAPTER, LoraAdapters

    adapter_state = load_adapter(Path(run_directory), checkpoint)
    # The digest rounds to bfloat16, so rounding to float16 first would change it.
    digest_dtype = config.dtype if dtype in (None, "float16") else dtype
    model, _ = families.load_model(model_name, digest_dtype, "cpu", config.image_size)
    check_model_digest(run_directory, model_name, families.compute_model_digest(model))
    if dtype == "float16":
        del model
        model, _ = families.load_model(model_name, dtype, "cpu", config.image_size)
    lora = LoraAdapters(model, make_lora_options(config))
    lora.load_state_dict(adapter_state)
    rounding_error = _merge_adapter(lora.peft_layers, DEFAULT_ADAPTER)
    _save_model(lora.peft_model.unload(), model_name, Path(output_directory))
    return rounding_error


def _merge_adapter(peft_layers: list[Any], adapter: str) -> float:
    """Add `adapter` to the base weights of `peft_layers` in place, and return the relative rounding error."""
    squared_change = 0.0
    squared_error = 0.0
    for layer in peft_layers:
        weight = layer.base_layer.weight.detach()
        # The sum is rounded once. PEFT's own merge rounds the change, and then the sum.
        change = layer.get_delta_weight(adapter).detach().float()
        exact_weight = weight.float() + change
        weight.copy_(exact_weight)
        squared_change += float(change.square().sum())
        squared_error += float((weight - exact_weight).square().sum())
    if squared_change == 0:
        return 0.0
    return (squared_error / squared_change) ** 0.5


def _save_model(model: Any, base_model_name: str, output_directory: Path) -> None:
    """Save `model` and the unmodified processor. `output_directory` appears only once it is complete."""
    import transformers

    try:
        output_directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output_directory.parent, prefix=".export") as temporary_directory:
            model_directory = Path(temporary_directory, "model")
            model.save_pretrained(model_directory)
            transformers.AutoProcessor.from_pretrained(base_model_name).save_pretrained(model_directory)
            model_directory.rename(output_directory)
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(f"cannot write {output_directory} ({error}).") from None
