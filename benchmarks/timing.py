"""Interleaved rounds, and ratios with their spread."""

import gc
import logging
import os
import statistics
import warnings
from time import perf_counter

REPORT_EVERY = 50
report = open(os.devnull, "w")  # noqa: SIM115  # where every contender's loss lines go


def quiet():
    """hookcore's lines are formatted and written like the others', but not to the terminal."""
    warnings.simplefilter("ignore")
    logging.root.handlers[:] = [logging.StreamHandler(report)]
    logging.root.setLevel(logging.WARNING)


def one_core():
    """So that no framework can hide the loop's cost on another core."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


class Timed:
    """Batches that note when they are asked for, which times any loop's steady state alike."""

    def __init__(self, batch, iterations, warm_up=REPORT_EVERY):
        self.batch, self.iterations, self.warm_up = batch, iterations, warm_up

    def __len__(self):
        return self.warm_up + self.iterations + 1

    def __iter__(self):
        yield from [self.batch] * self.warm_up
        started = perf_counter()
        yield from [self.batch] * self.iterations
        self.seconds = (perf_counter() - started) / self.iterations
        yield self.batch


def timed(loop, batch, iterations, **options):
    """A function that runs `loop` on fresh batches, and returns the time of one iteration."""

    def measure():
        batches = Timed(batch, iterations, **options)
        loop(batches)
        return batches.seconds

    return measure


def interleave(contenders, rounds):
    """Each contender's results by round. The order turns, and a first round is thrown away."""
    results, names = {name: [] for name in contenders}, list(contenders)
    for index in range(rounds + 1):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            gc.collect(1)
            results[name].append(contenders[name]())
    return {name: values[1:] for name, values in results.items()}


def spread(values, digits=2):
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def show(title, results, unit="us", digits=2):
    """Print each median, and its ratio to the first contender's in the same round."""
    scale = {"us": 1e6, "ms": 1e3, "s": 1}[unit]
    baseline = next(iter(results.values()))
    print(f"\n{title}, {len(baseline)} rounds: median, and ratio (quartiles)")
    for name, values in results.items():
        ratios = [value / base for value, base in zip(values, baseline, strict=True)]
        median = statistics.median(values) * scale
        print(f"  {name:<34}{median:10.1f} {unit}  {spread(ratios, digits)}", flush=True)
