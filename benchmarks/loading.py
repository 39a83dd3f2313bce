"""Peak memory and time of loading published models, each in a process of its own. Linux only.

python -m benchmarks.loading [--dtype bf16] [NAME ...]

Memory is counted from just after the imports, so it includes the model, also for `Module.load`,
where the model is there beforehand. The limit is 1.3 times the model, plus its largest tensor.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import in_a_process

NAMES = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
CALLS = "models.load", "Module.load"


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1.024e-3


def measure(call, folder, dtype, weights):
    import dfdx_py as dx
    from dfdx_py import models

    before = megabytes("VmRSS")
    start = time.process_time()
    model = models.load(folder, getattr(dx, dtype))
    if call == "Module.load":
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
        start = time.process_time()
        model.load(weights)
    seconds = time.process_time() - start
    sizes = [x.size * x.dtype.itemsize / 1e6 for x in (*model.parameters(), *model.buffers())]
    return sum(sizes), max(sizes), megabytes("VmHWM") - before, megabytes("VmHWM"), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--dtype", default="bf16")
    options = parser.parse_args()

    from dfdx_py import models
    from dfdx_py.models.sources import Source

    print("| Model | Call | MB | Largest | Limit | Peak | With Python | CPU seconds |")
    print("|---" * 8 + "|")
    is_within = True
    for name in options.names:
        folder = Source(name).weights().parent
        with tempfile.TemporaryDirectory() as scratch:
            # Published files may hold keys that only `models.load` knows to skip.
            models.load(folder).save(weights := Path(scratch, "f32.safetensors"))
            for call in CALLS:
                arguments = "--worker", call, folder, options.dtype, weights
                size, largest, peak, whole, seconds = in_a_process("loading", *arguments)
                limit = 1.3 * size + largest
                is_within &= peak <= limit
                figures = " | ".join(f"{x:.0f}" for x in (size, largest, limit, peak, whole))
                print(f"| {name} | `{call}` | {figures} | {seconds:.2f} |")
    sys.exit(0 if is_within else "A load went over its limit.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main()
