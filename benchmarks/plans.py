"""Applied plans beside the all-narrow model: 8 x 128 tokens, and decoding at batch 1.

python -m benchmarks.plans [--rounds 5] [MODEL ...]
"""

import argparse
import re
import statistics
import time

import numpy as np

import dfdx_py as dx
from dfdx_py.precision import Plan

MODELS = {
    "google/flan-t5-small": dx.f16,
    "google/flan-t5-base": dx.f16,
    "distilbert/distilgpt2": dx.bf16,
}
STREAM = r"(layer\.\d|h\.\d+|dropout|drop|norm|ln_.|coder|transformer)$"
INTO_STREAM = r"(\.o|\.wo|c_proj|lm_head)$"


def variants(model, dtype):
    """Storage is narrow in all of them."""
    modules = dict(model.named_modules())
    stream, into = ([p for p in modules if re.search(each, p)] for each in (STREAM, INTO_STREAM))
    products = r"(\.[qkvo]|\.w[io](_\d)?|\.c_\w+|lm_head)$"
    others = [path for path in modules if not re.search(products, path)]
    few = [path for path in into if re.search(r"(\.wo|mlp\.c_proj)$", path)][::4]
    plans = {
        "typical": Plan(dtype, wide_operands=stream + few, wide_results=stream + into),
        "widest": Plan(dtype, wide_operands=others, wide_results=list(modules)),
    }
    applied = {name: plan.apply(model) for name, plan in plans.items()}
    return {"all narrow": model.to(dtype)} | applied


@dx.no_grad()
def measure(name, rounds, clock):
    models = variants(dx.models.load(name), MODELS[name])
    ids = dx.array(np.random.default_rng(0).integers(5, 30000, (8, 128)))
    tasks = {
        "8 x 128": lambda model: model(ids, ids) if "t5" in name else model(ids),
        "decoding": lambda model: model.generate(ids[:1, :8], 16),
    }
    for task, run in tasks.items():
        times = {variant: [] for variant in models}
        for _ in range(rounds + 1):  # The first compiles.
            for variant, model in models.items():
                start = clock()
                run(model)
                times[variant].append(clock() - start)
        narrow, *others = (statistics.median(each[1:]) for each in times.values())
        ratios = (f"{v} {t / narrow:.2f}x" for v, t in zip([*times][1:], others, strict=True))
        print(f"{name}, {task}: all narrow {narrow * 1e3:.0f} ms, {', '.join(ratios)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    for name in options.models:
        measure(name, options.rounds, time.process_time if options.cpu_time else time.perf_counter)
