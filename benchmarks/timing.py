"""Interleaved rounds, and ratios with their spread."""

import gc
import logging
import os
import random
import statistics
import threading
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


class _Turns:
    """Batches that give way to the next loop's after each turn, and time the turn."""

    def __init__(self, batch, iterations, turns):
        self.batch, self.iterations, self.turns = batch, iterations, turns
        self.go, self.done = threading.Semaphore(0), threading.Semaphore(0)
        self.seconds = []

    def __len__(self):
        return self.iterations * self.turns + 1

    def __iter__(self):
        for _ in range(self.turns):
            started = perf_counter()
            yield from [self.batch] * self.iterations
            self.seconds.append((perf_counter() - started) / self.iterations)
            self.done.release()
            self.go.acquire()
        yield self.batch

    def run(self, loop):
        self.go.acquire()
        try:
            loop(self)
        finally:
            self.done.release()


def take_turns(loops, batch, iterations, rounds, turns_in_a_round=1):
    """The time of one iteration of each loop, by round, in the steady state.

    Each loop is a function of its batches, and runs once, on a thread that waits inside those
    batches while another loop has its turn. So any trainer is timed in the same way, its start
    is left out, and a machine whose speed drifts slows all alike. Two rounds warm up.
    """
    turns = (rounds + 2) * turns_in_a_round
    feeds = {name: _Turns(batch, iterations, turns) for name in loops}
    for name, feed in feeds.items():
        threading.Thread(target=feed.run, args=[loops[name]], daemon=True).start()
    order = random.Random(0)
    for turn in range(turns + 1):
        for name in order.sample(list(feeds), len(feeds)):
            feeds[name].go.release()
            feeds[name].done.acquire()
            if len(feeds[name].seconds) < min(turn + 1, turns):
                raise RuntimeError(f"{name} has ended early.")
    starts = range(2 * turns_in_a_round, turns, turns_in_a_round)
    return {
        name: [statistics.fmean(feed.seconds[at : at + turns_in_a_round]) for at in starts]
        for name, feed in feeds.items()
    }


def interleave(contenders, rounds):
    """Each contender's results by round. The order turns, and a first round is thrown away."""
    results, names = {name: [] for name in contenders}, list(contenders)
    for index in range(rounds + 1):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            gc.collect()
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
