"""What a default plan costs to find and to run, and how it does on prompts that it never saw.

python -m benchmarks.porting google/flan-t5-small [--to f16] [--prompts 200] [--torch]
python -m benchmarks.porting depth
"""

import argparse
import json
import statistics
import time

import numpy as np

import dfdx_py as dx
from benchmarks.prompts import prompts
from benchmarks.timing import in_a_process, peak_megabytes
from dfdx_py import models, nn, precision
from dfdx_py.nn import functional as F

DEPTHS, TOKENS = (3, 30), (8, 128)


def megabytes(model):
    return sum(x.size * x.dtype.itemsize for x in model.parameters()) / 2**20


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def linear_work_share(plan, model):
    """Of the linear layers' weights, each of which every token meets once."""
    wide = {*plan.wide, *plan.wide_operands}
    sizes = {
        path: module.weight.size
        for path, module in model.named_modules()
        if "Linear" in type(module).__name__
    }
    return sum(size for path, size in sizes.items() if path not in wide) / sum(sizes.values())


def slowdown(mixed, narrow, rounds=7):
    """The median over alternating rounds, on 8 x 128 tokens."""
    ids = dx.array(np.random.default_rng(0).integers(5, 1000, TOKENS))
    inputs = (ids, ids) if isinstance(narrow, models.T5) else (ids,)
    times = [[timed(lambda m=m: m(*inputs))[1] for m in (mixed, narrow)] for _ in range(rounds + 1)]
    return statistics.median(ours / theirs for ours, theirs in times[1:])


def in_pytorch(name, plan, model):
    import torch
    import transformers

    from dfdx_py import interop

    kind = "AutoModelForSeq2SeqLM" if isinstance(model, models.T5) else "AutoModelForCausalLM"
    original = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    mixed = interop.apply_to_torch(plan, original.eval())

    @torch.no_grad()
    def run(**inputs):
        output = mixed(**{key: torch.tensor(x.numpy()) for key, x in inputs.items()})
        return dx.array(output.logits.float().numpy())

    return run


def on_unseen(name, model, versions, count):
    """For each version: the prompts with finite logits, and its agreement with f32."""
    finite, agreed, divergence = (dict.fromkeys(versions, 0) for _ in range(3))
    rows = 0
    for text in prompts(count):
        inputs = models.example_inputs(name, model, text)
        expected = F.log_softmax(model(**inputs))
        rows += expected.shape[1]
        for label, version in versions.items():
            found = F.log_softmax(version(**inputs).to(dx.f32))
            is_finite = dx.isfinite(found).all(-1)
            finite[label] += is_finite.all().item()
            agreed[label] += ((found.argmax(-1) == expected.argmax(-1)) & is_finite).sum().item()
            divergence[label] += (expected.exp() * (expected - found)).sum().item()
    for label in versions if count else ():
        print(
            f"{label}: {finite[label]} of {count} finite, top-1 {agreed[label] / rows:.2%}, "
            f"KL {divergence[label] / rows:.1e}"
        )


def published(name, target, count, with_torch):
    model = models.load(name)
    batches = models.example_batches(name, model)
    plan, seconds = timed(lambda: precision.plan(model, batches=batches, dtype=target))
    peak = peak_megabytes()
    print(plan.verdict)
    print(
        f"planning: {seconds:.0f} s; peak {peak:.0f} MiB, {peak / megabytes(model):.2f}x the model"
    )
    if isinstance(model, models.ResNet):
        return
    print(f"linear layers' work on {plan.dtype} operands: {linear_work_share(plan, model):.1%}")
    if plan.dtype.simulates:
        dx.no_grad(on_unseen)(name, model, {"plan": plan.apply(model)}, count)
        return
    versions = {"all narrow": model.to(plan.dtype.storage), "plan": plan.apply(model)}
    with dx.no_grad():
        ratio = slowdown(versions["plan"], versions["all narrow"])
        print(f"time over the all-narrow model's: {ratio:.2f}")
        prompt = dx.array([[21, 5, 300, 14]])
        times = [
            [timed(lambda m=m: m.generate(prompt, 16))[1] for m in versions.values()]
            for _ in range(4)
        ]
        print(f"and in decoding: {statistics.median(b / a for a, b in times[1:]):.2f}")
        if with_torch:
            versions["plan in PyTorch"] = in_pytorch(name, plan, model)
        on_unseen(name, model, versions, count)


def deep(kind, depth):
    """A model that needs a plan, its batches, and the options of the search."""
    dx.manual_seed(0)
    if kind == "mlp":
        blocks = (nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(4 * depth))
        model = nn.Sequential(*map(nn.ResidualAdd, blocks))
        batches = [dx.random.normal((64, 256)) for _ in range(3)]
    else:
        sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4}
        model = models.Llama(models.LlamaConfig(vocab_size=1000, num_hidden_layers=depth, **sizes))
        batches = [dx.random.integers((1, 64), high=1000) for _ in range(3)]
    error = precision.compare(model.eval(), batches=batches, metric="l2").error
    return lambda: precision.plan(model, batches=batches, tolerance=0.7 * error)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help='a published model, or "depth"')
    parser.add_argument("--to", default="f16")
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--torch", action="store_true", help="also run the plan in PyTorch")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        work = deep(options.one[0], int(options.one[1]))
        print(json.dumps(min(timed(work)[1] for _ in range(2))))
    elif options.model == "depth":
        for kind in ("mlp", "llama"):
            short, long = (in_a_process("porting", "depth", "--one", kind, n) for n in DEPTHS)
            print(f"{kind}: {short:.1f} s, and {long / short:.1f} times that at 10 times the depth")
    else:
        published(options.model, options.to, options.prompts, options.torch)


if __name__ == "__main__":
    main()
