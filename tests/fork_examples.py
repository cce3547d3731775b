"""The examples of the manual as runnable files."""

import ast
import re

from helpers import ROOT

FORK_NAMES = ("gspo", "shaping", "history")  # in the order of docs/forks.md


def read_python_blocks(page_name):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page_name).read_text(), re.DOTALL)


def get_definitions(source):
    """Return the source of each top-level function and class, decorators included, by name."""
    lines = source.splitlines(keepends=True)
    definitions = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            first_line = min(part.lineno for part in (node, *node.decorator_list))
            definitions[node.name] = "".join(lines[first_line - 1 : node.end_lineno])
    return definitions


def write_fork(path, changes):
    """Write a copy of vldac.py in which the definitions in `changes` replace those of the same name, or are added."""
    source = (ROOT / "vldac.py").read_text()
    original_definitions = get_definitions(source)
    for name, definition in get_definitions(changes).items():
        if name in original_definitions:
            source = source.replace(original_definitions[name], definition)
        else:
            source = source.replace("def main(", f"{definition}\n\ndef main(")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)
    return path


def write_example_fork(name, directory):
    return write_fork(directory / f"{name}.py", read_python_blocks("forks.md")[FORK_NAMES.index(name)])
