"""What the two AI2-THOR environments share: the check of the client's version, and the choice of each rank's GPU."""

import ctypes
import importlib.metadata
import os
import re
import sys

from vldac_lib.errors import UsageError


def check_ai2thor_version(env_name: str, major_version: int, install_command: str) -> None:
    """Raise `UsageError` if the installed ai2thor has another major version. Its import reports a missing one."""
    try:
        version = importlib.metadata.version("ai2thor")
    except importlib.metadata.PackageNotFoundError:
        return
    if version.partition(".")[0] != str(major_version):
        raise UsageError(
            f"{env_name} needs ai2thor {major_version}, but {version} is installed. alfworld-thor and navigation "
            f"need separate virtual environments; in that of {env_name}, run {install_command}"
        )


def get_local_rank() -> int | None:
    """Return the rank on this machine that started this worker, or None if the machine has only one."""
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= 1:
        return None
    return int(os.environ.get("LOCAL_RANK", 0))


def get_gpu_index() -> int | None:
    """Return `gpu_device` for AI2-THOR 5, which is an index into CUDA_VISIBLE_DEVICES. None keeps its default."""
    local_rank = get_local_rank()
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if local_rank is None or not visible_devices:
        return local_rank
    return local_rank % len(visible_devices.split(","))


def select_x_screen() -> None:
    """Append this rank's screen to DISPLAY, unless it names one. Under X, the screen determines Unity's GPU."""
    display = os.environ.get("DISPLAY", "")
    local_rank = get_local_rank()
    if local_rank is None or not re.search(r":\d+$", display):
        return
    screen_count = count_x_screens(display)
    if screen_count == 0:  # AI2-THOR reports a display that cannot be opened
        return
    screen_index = local_rank % screen_count
    if screen_index != local_rank:
        print(
            f"warning: DISPLAY={display} has {screen_count} screens, so local ranks {screen_index} and {local_rank} "
            "render on one GPU. Start X with one screen per GPU.",
            file=sys.stderr,
        )
    os.environ["DISPLAY"] = f"{display}.{screen_index}"


def count_x_screens(display: str) -> int:
    """Return the number of screens of `display`, or 0 if it cannot be opened."""
    try:
        xlib = ctypes.CDLL("libX11.so.6")
    except OSError:
        return 0
    xlib.XOpenDisplay.restype = ctypes.c_void_p
    connection = ctypes.c_void_p(xlib.XOpenDisplay(os.fsencode(display)))
    if not connection:
        return 0
    screen_count = xlib.XScreenCount(connection)
    xlib.XCloseDisplay(connection)
    return screen_count
