"""Command lines: flags to a config, exceptions to an exit status, and the installed `vldac` command."""

import gc
import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import tyro

from vldac_lib.distributed import ProcessGroup
from vldac_lib.errors import RemoteUsageError, RunError, UsageError
from vldac_lib.presets import merge_presets
from vldac_lib.resolve import ConfigT, resolve_config

SUBCOMMANDS = ("eval", "baselines", "vagen", "dwell", "agreement", "imitate", "tables", "report", "export", "bench")
HELP_FLAGS = ("-h", "--help")


def run_command(command: Callable[[], object]) -> None:
    """Call `command`, and exit with one message and the documented status if it raises a known error."""
    gc.set_threshold(700, 10, 1000)  # full collections find little, and take a fifth of the import time
    try:
        command()
    except RemoteUsageError:
        sys.exit(2)
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def parse_config(config_class: type[ConfigT], argv: Sequence[str] | None = None) -> ConfigT:
    """Return the resolved config for the flags `argv` (default: the process's). All ranks get that of rank 0."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    return ProcessGroup.join().broadcast_from_main(lambda: _parse_config(config_class, arguments))


def _parse_config(config_class: type[ConfigT], arguments: list[str]) -> ConfigT:
    flags = _parse_flags(config_class, [argument for argument in arguments if argument not in HELP_FLAGS])
    config, preset_names = merge_presets(config_class, flags)
    if any(argument in HELP_FLAGS for argument in arguments):
        tyro.cli(config_class, default=config, args=["--help"])  # shows the presets' values, and exits
    config = resolve_config(config)
    print(f"Settings: {' + '.join(preset_names)} + flags ({config.env}, {config.model})", flush=True)
    return config


def _parse_flags(config_class: type[ConfigT], arguments: list[str]) -> dict[str, Any]:
    """Return only the settings that `arguments` set."""
    parsed = tyro.cli(config_class, default=config_class.without_presets(), args=arguments)
    given_names = set()
    for argument in arguments:
        if argument.startswith("--"):
            given_names.add(argument[2:].partition("=")[0].replace("-", "_"))
    names = [setting.name for setting in fields(config_class)]
    return {name: getattr(parsed, name) for name in names if name in given_names or f"no_{name}" in given_names}


def main() -> None:
    """Run `vldac [SUBCOMMAND] FLAGS`."""
    name = sys.argv.pop(1) if sys.argv[1:] and sys.argv[1] in SUBCOMMANDS else "vldac"
    run_command(importlib.import_module(f"vldac_lib.commands.{name}").main)
