"""The subprocess that `renderer.render_svg` starts. It reads SVG from stdin and writes a PNG to stdout.

Usage: python -P render_worker.py FONT_PATH MAX_CPU_SECONDS MAX_MEMORY_BYTES
"""

import resource
import sys

import resvg_py

FONT_FAMILY = "DejaVu Sans"


def set_resource_limits(max_cpu_seconds: int, max_memory_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (max_cpu_seconds, max_cpu_seconds))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (max_memory_bytes, max_memory_bytes))


def main() -> None:
    font_path, max_cpu_seconds, max_memory_bytes = sys.argv[1:]
    set_resource_limits(int(max_cpu_seconds), int(max_memory_bytes))
    source = sys.stdin.buffer.read().decode()
    png_bytes = resvg_py.svg_to_bytes(
        source,
        background="white",
        dpi=96,
        skip_system_fonts=True,
        font_files=[font_path],
        font_family=FONT_FAMILY,
        serif_family=FONT_FAMILY,
        sans_serif_family=FONT_FAMILY,
        monospace_family=FONT_FAMILY,
    )
    sys.stdout.buffer.write(png_bytes)


if __name__ == "__main__":
    main()
