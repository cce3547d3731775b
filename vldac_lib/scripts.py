"""The identity of a training script, which tells a built-in method from a fork.

A script is identified by a digest of its syntax tree, so its name, comments and formatting do not matter. It is a fork
unless that digest is in script_digests.json; `python -m vldac_lib.scripts` writes that file for a release.
"""

import ast
import hashlib
import importlib.machinery
import importlib.util
import inspect
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from vldac_lib.errors import UsageError

TRAINING_SCRIPTS = ("vldac", "baselines", "imitate", "vagen", "dwell")
DIGESTS_PATH = Path(__file__).with_name("script_digests.json")


@dataclass(frozen=True)
class ScriptRecord:
    """What a run records of its script, under `provenance` in config.yaml.

    Attributes:
        name: The file's name without its suffix.
        base: The built-in script that this one is, or was copied from.
        digest: None for a run that predates script records.
        prompt_builder: The result of `describe_prompt_builder`, or None for the base script's builder.
        resumable_settings: The settings that do not affect what is learned.
    """

    name: str
    base: str
    digest: str | None
    is_fork: bool
    prompt_builder: str | None = None
    resumable_settings: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        if not self.is_fork:
            return self.base
        return f"{self.name}@{self.digest[:6]}" if self.digest else f"fork of {self.base}"


def _serialize_syntax(node: Any) -> Any:
    """Return a JSON value for a syntax tree without its docstrings. Empty fields depend on the Python version."""
    if isinstance(node, list):
        return [_serialize_syntax(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.JoinedStr):
        return ["JoinedStr", *(_serialize_syntax(part) for part in node.values if getattr(part, "value", None) != "")]
    if not isinstance(node, ast.AST):
        return repr(node)
    children = {name: _serialize_syntax(child) for name, child in ast.iter_fields(node) if child not in (None, [])}
    return [type(node).__name__, children]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def read_source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the script {path} ({error.strerror}).") from None


def compute_digest(path: Path) -> str:
    try:
        syntax_tree = ast.parse(read_source(path))
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{path} is not a valid Python script: {error}") from None
    return hashlib.blake2b(json.dumps(_serialize_syntax(syntax_tree)).encode(), digest_size=16).hexdigest()


def get_command_path(name: str) -> Path:
    """Return the script of the built-in command `name`."""
    return (Path(__file__).parent / "commands" / f"{name}.py").resolve()


def compute_built_in_digests() -> dict[str, str]:
    return {name: compute_digest(get_command_path(name)) for name in TRAINING_SCRIPTS}


def read_released_digests() -> dict[str, str]:
    return json.loads(DIGESTS_PATH.read_text())


def describe_prompt_builder(prompt_builder: object) -> str:
    """Return the name of the builder's class, with the digest of each file outside vldac that defines part of it."""
    paths = set()
    for cls in type(prompt_builder).__mro__:
        if cls.__module__.partition(".")[0] not in ("vldac_lib", "builtins", "abc", "typing"):
            paths.add(_get_source_path(cls))
    return " ".join([type(prompt_builder).__qualname__, *sorted(map(compute_digest, paths))])


def _get_source_path(cls: type) -> Path:
    try:
        return Path(inspect.getfile(cls))
    except (OSError, TypeError):
        raise UsageError(f"the prompt builder {cls.__qualname__} must be defined in a file, to be recorded.") from None


class _SiblingFinder:
    """Finds the modules beside a script, as running that script would."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def find_spec(self, name: str, package_path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if package_path is not None:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, [str(self.directory)])
        return spec if spec and spec.has_location else None  # a plain directory must not shadow a package


def import_script(path: Path) -> ModuleType:
    """Execute a script that the user named, without its `__main__` block, and return it as a module."""
    name = f"vldac_fork_{compute_digest(path)}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    finder = _SiblingFinder(path.resolve().parent)
    sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), finder)
    try:
        loader.exec_module(module)
    finally:
        sys.meta_path.remove(finder)
    return module


if __name__ == "__main__":
    DIGESTS_PATH.write_text(json.dumps(compute_built_in_digests(), indent=2) + "\n")
