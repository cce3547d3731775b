"""Lavapipe, the software Vulkan driver with which ManiSkill renders on a machine without a GPU."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path

LAVAPIPE_PREFIX = Path(sys.prefix, "lavapipe")
INSTALL_HINT = f"With no GPU, run: micromamba create -y -p {LAVAPIPE_PREFIX} -c conda-forge mesa-lavapipe"


def load_lavapipe() -> None:
    """Select lavapipe if it is installed at `LAVAPIPE_PREFIX`, unless VK_ICD_FILENAMES names another driver."""
    for manifest_path in LAVAPIPE_PREFIX.glob("share/vulkan/icd.d/lvp_icd*.json"):
        selected_manifest = os.environ.setdefault("VK_ICD_FILENAMES", str(manifest_path))
        if selected_manifest == str(manifest_path):
            # Load it now, before another environment's OpenGL loads older versions of its dependencies.
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(LAVAPIPE_PREFIX / "lib" / "libvulkan_lvp.so"))


def is_lavapipe_selected() -> bool:
    return "lvp" in os.environ.get("VK_ICD_FILENAMES", "")
