"""The entry point of a simulator worker: `python -P env_worker.py PIPE_DESCRIPTOR`.

A worker is a new interpreter. multiprocessing's spawn would import the training script, and so torch, in each one,
and fork hangs OpenGL.
"""

import importlib
import importlib.util
import os
import sys
from pathlib import Path

USER_PYTHONPATH_VARIABLE = "VLDAC_USER_PYTHONPATH"


def main() -> None:
    # The parent's search path applies to this interpreter only, not to programs that a simulator starts.
    os.environ["PYTHONPATH"] = os.environ.pop(USER_PYTHONPATH_VARIABLE)
    if not os.environ["PYTHONPATH"]:
        del os.environ["PYTHONPATH"]

    # The package is loaded by path, so that it is the parent's copy even if the search path has another.
    spec = importlib.util.spec_from_file_location("vldac_lib", Path(__file__).with_name("__init__.py"))
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    importlib.import_module("vldac_lib.env_server").serve(int(sys.argv[1]))


if __name__ == "__main__":
    main()
