"""Reading settings from YAML. The declared type decides what a value is, so `1e-5` is a float and `5e4` an int."""

import difflib
from collections.abc import Collection
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import yaml

from vldac_lib.errors import UsageError
from vldac_lib.settings import describe_type, get_setting_types, is_union

RUN_CONFIG_FILE = "config.yaml"
PROVENANCE_KEY = "provenance"  # in a run's file: its script and package versions, which set nothing
FLAG_ONLY_SETTINGS = ("config", "resume")
MAX_FILE_BYTES = 65536
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NULLS = ("", "~", "null", "none")


def get_run_config_path(run_directory: str | Path) -> Path:
    path = Path(run_directory, RUN_CONFIG_FILE)
    if not path.is_file():
        raise UsageError(
            f"{run_directory} is not a run directory: it has no {RUN_CONFIG_FILE}. Name the one that a run printed."
        )
    return path


def read_nodes(path: Path) -> list[tuple[str, int, yaml.Node]]:
    """Return the normalized name, line number and unconverted value of each top-level key."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{path} is over {MAX_FILE_BYTES} bytes, too large for a settings file.")
        root = yaml.compose(path.read_bytes())
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read as UTF-8 YAML: {error}") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} must hold `name: value` lines, such as `lr: 1e-5`.")
    nodes = []
    for key, value in root.value:
        name = key.value.lower().replace("-", "_") if isinstance(key, yaml.ScalarNode) else "?"
        nodes.append((name, key.start_mark.line + 1, value))
    return nodes


def read_setting_names(path: Path) -> set[str]:
    return {name for name, _, _ in read_nodes(path)}


def read_settings(config_class: type, path: Path, ignored_names: Collection[str] = ()) -> dict[str, Any]:
    """Return the settings in a YAML file. A name that `config_class` lacks is an error, unless in `ignored_names`."""
    types = get_setting_types(config_class)
    for name in FLAG_ONLY_SETTINGS:
        del types[name]
    settings: dict[str, Any] = {}
    for name, line_number, node in read_nodes(path):
        location = f"{path}, line {line_number}"
        if name not in types:
            if name == PROVENANCE_KEY or name in ignored_names:
                continue
            similar_names = difflib.get_close_matches(name, types, 1)
            remedy = f"Did you mean `{similar_names[0]}`?" if similar_names else "--help lists the settings."
            raise UsageError(f"{location}: `{name}` is not a setting. {remedy}")
        if name in settings:
            raise UsageError(f"{location}: `{name}` is set twice; keep one.")
        try:
            settings[name] = _convert_node(node, types[name])
        except (ValueError, KeyError):
            actual = repr(node.value) if isinstance(node, yaml.ScalarNode) else "this list or mapping"
            raise UsageError(f"{location}: `{name}` must be {describe_type(types[name])}, not {actual}.") from None
    return settings


def read_run_settings(config_class: type, run_directory: str | Path) -> dict[str, Any]:
    """Return those of a run's settings that `config_class` declares."""
    path = get_run_config_path(run_directory)
    return read_settings(config_class, path, ignored_names=read_setting_names(path))


def _convert_node(node: yaml.Node, type_hint: Any) -> Any:
    """Return the value of `node` as `type_hint`, or raise ValueError or KeyError."""
    origin = get_origin(type_hint)
    arguments = get_args(type_hint)
    is_scalar = isinstance(node, yaml.ScalarNode)
    if is_union(type_hint) and NoneType in arguments:
        is_quoted_string = is_scalar and bool(getattr(node, "style", None)) and arguments[0] is str
        if is_scalar and not is_quoted_string and node.value.strip().lower() in NULLS:
            return None
        return _convert_node(node, arguments[0])
    if origin in (tuple, list) and isinstance(node, yaml.SequenceNode):
        is_homogeneous = origin is list or arguments[-1] is Ellipsis
        item_types = [arguments[0]] * len(node.value) if is_homogeneous else arguments
        return origin(_convert_node(item, item_type) for item, item_type in zip(node.value, item_types, strict=True))
    if origin in (tuple, list) or not is_scalar:
        raise ValueError
    if origin is Literal:
        return {str(choice).lower(): choice for choice in arguments}[node.value.strip().lower()]
    return _convert_scalar(node, type_hint)


def _convert_scalar(node: yaml.Node, scalar_type: type) -> Any:
    if scalar_type is bool:
        return BOOLEANS[node.value.strip().lower()]
    if scalar_type is str and node.tag.endswith((":bool", ":null")):  # `wandb: false` must not name a project "false"
        raise ValueError
    if scalar_type is int and not node.value.isdigit() and float(node.value).is_integer():
        return int(float(node.value))
    return scalar_type(node.value)
