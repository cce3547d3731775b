"""Peak resident memory of eval.py and its workers together. Prints one JSON object.

python results/measure_memory.py [FLAGS OF eval.py]
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time

import psutil

from vldac_lib.scripts import get_command_path

POLL_INTERVAL_SECONDS = 0.5


def main() -> None:
    flags = sys.argv[1:]
    peak_bytes = 0
    with tempfile.TemporaryFile() as output_file:
        process = psutil.Popen([sys.executable, get_command_path("eval"), *flags, "--json"], stdout=output_file)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):  # a process has just exited
                resident_bytes = sum(member.memory_info().rss for member in (process, *process.children()))
                peak_bytes = max(peak_bytes, resident_bytes)
            time.sleep(POLL_INTERVAL_SECONDS)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, "eval.py")
        output_file.seek(0)
        result = json.load(output_file)
    print(json.dumps({"flags": flags, "mean_steps": result["mean_steps"], "peak_mib": round(peak_bytes / 2**20)}))


if __name__ == "__main__":
    main()
