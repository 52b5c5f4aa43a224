"""The time of `import hookcore` in a new process."""

import subprocess
import sys

from timing import spread

CODE = "import time; t = time.perf_counter(); import hookcore; print(time.perf_counter() - t)"

if __name__ == "__main__":
    times = [float(subprocess.check_output([sys.executable, "-c", CODE])) for _ in range(21)]
    print(f"\nimport hookcore: {spread([it * 1000 for it in times], 1)} ms")
