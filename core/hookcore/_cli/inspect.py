"""`hookcore inspect`. It changes no run, and takes no lock."""

import argparse
import dataclasses
import itertools
import json
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hookcore._checkpoint.manifest import MANIFEST, Manifest, read_manifest
from hookcore._checkpoint.retention import best_first
from hookcore._checkpoint.store import step_of, store_at
from hookcore._cli.checkpoints import WHERE_HOSTS_SAVE, advice_for
from hookcore._contracts.config import flattened
from hookcore._contracts.errors import CheckpointError, ConfigError, suggest
from hookcore._contracts.secrets import without_secrets
from hookcore._folder.runs import Run, folder_meant, names_of
from hookcore._folder.words import TIME_LABELS, duration, ending, moment, passed_over, slowest_rank

_SET_ASIDE = re.compile(r"(damaged|superseded)-step-.*")
_MOST_ATTEMPTS, _MOST_METRICS, _MOST_COLUMNS, _WIDEST_CELL = 10, 20, 4, 24
_CONTEXT = 8
_NOT_SHOWN = ("weight_norm/", "grad_norm/", "update_ratio/", "system/", "time/left")


def add_commands(add: Any) -> None:
    parser = add("inspect", "Show a run's status, metrics, time and checkpoints, or compare runs.")
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="RUN", help="a run's work_dir, or one checkpoint"
    )
    parser.add_argument(
        "--json", action="store_true", help="print JSON: a list with one object for each run"
    )
    parser.add_argument(
        "--sort",
        metavar="METRIC[:max]",
        help="sort several runs by this metric, lowest first, or highest first with :max; "
        "default: their score",
    )
    parser.set_defaults(run=_inspect)


def _inspect(options: argparse.Namespace) -> None:
    paths = options.paths
    if all(map(_is_checkpoint, paths)):
        if options.json:
            raise ConfigError(f"--json is for runs. A checkpoint's JSON is {paths[0] / MANIFEST}.")
        return _print_parts([_checkpoints(paths)] if paths[1:] else _one_checkpoint(paths[0]))
    runs = _runs_among(paths)
    if options.json:
        runs = _ranked(runs, options.sort)[1] if options.sort else runs
        print(json.dumps(list(map(_as_json, runs)), indent=1, allow_nan=False))
    elif paths[1:]:
        _print_parts([_sweep(runs, options.sort)])
    else:
        _print_parts(_one_run(runs[0]))


def _is_checkpoint(path: Path) -> bool:
    is_marked = (path / MANIFEST).exists() or step_of(path.resolve().name) is not None
    return path.is_dir() and is_marked and not store_at(path).steps()


def _runs_among(paths: list[Path]) -> list[Run]:
    """`runs/*` may also match a report, a script or a job that has not yet begun."""
    given = {folder_meant(it): it for it in paths}
    runs, faults = [], []
    for name, folder in zip(names_of(list(given)), given, strict=True):
        if not folder.exists():
            raise CheckpointError(f"{given[folder]} does not exist.")
        run = Run(name, folder)
        if folder.is_dir():
            run.log.skip_to_the_last_block()
            run.refresh()
        if run.status or run.metrics or (folder.is_dir() and store_at(folder).steps()):
            runs.append(run)
        else:
            faults.append(str(given[folder]))
    if not runs:
        advice = "" if paths[1:] else advice_for(next(iter(given)))
        what = "no run of hookcore" if advice else "no run and no checkpoint"
        raise CheckpointError(f"There is {what} in {', '.join(faults)}.{advice}")
    if faults:
        print(passed_over(faults), file=sys.stderr)
    return runs


def _as_json(run: Run) -> dict[str, Any]:
    last = run.latest_attempt
    attempts = [dataclasses.asdict(it) for it in run.attempts]
    kept = ("status", "reason", "first_step", "step", "began", "ended", "error")
    return {
        "name": run.name,
        "path": str(run.folder),
        "status": run.status,
        "step": run.step,
        "metrics": {name: it if _is_finite(it) else None for name, it in run.metrics.items()},
        "error": attempts[-1]["error"] if run.status == "failed" else None,
        "goodput": run.goodput,
        "time": run.time,
        "slowest_rank": last.slowest_rank.rank if last and last.slowest_rank else None,
        "attempts": [{name: it[name] for name in kept} for it in attempts],
        "config": json.loads(json.dumps(run.config), parse_constant=str),
    }


# One run


def _one_run(run: Run) -> Iterator[list[str]]:
    yield _headline(run)
    shown = [it for it in _by_importance(run.metrics) if not it.startswith(_NOT_SHOWN)]
    if shown:
        rows = [[it, _number(run.metrics[it])] for it in shown[:_MOST_METRICS]]
        more = len(shown) - len(rows)
        yield _table(["metric", "latest"], rows) + [f"--json has {more} more."] * bool(more)
    if (last := run.latest_attempt) and (total := sum(last.time.values())):
        rows = [[TIME_LABELS[k], duration(it), f"{it / total:.0%}"] for k, it in last.time.items()]
        summary = f"Goodput is {last.time['train'] / total:.0%} of {duration(total)}."
        yield [*_table(["time", "spent", "share"], rows), f"{summary} {slowest_rank(last)}".strip()]
    if run.attempts[1:]:
        rows = [
            [str(number), moment(it.began), f"{it.first_step} to {it.step}", ending(it)]
            for number, it in enumerate(run.attempts, 1)
        ]
        yield _table(["attempt", "began", "steps", "status"], rows[-_MOST_ATTEMPTS:])
    store = store_at(run.folder)
    if steps := store.steps():
        aside = sorted(it.name for it in store.root.iterdir() if _SET_ASIDE.fullmatch(it.name))
        yield _checkpoints(list(map(store.path, steps))) + [f"Set aside: {it}" for it in aside]
    elif saved := [it.step for it in run.events_of("checkpoint")]:
        yield [f"Its last checkpoint, of step {max(saved)}, is not here. {WHERE_HOSTS_SAVE}"]
    yield _config(run.config)


def _headline(run: Run) -> list[str]:
    if (live := run.live) is not None:
        steps = f"{live['step']} of {live['total']}" if live["total"] else live["step"]
        left = "" if live["seconds left"] is None else f", {duration(live['seconds left'])} left"
        where = f"process {live['process']} on {live['host']}"
        return [f"The run is alive ({where}), at step {steps}{left}{_speed(run)}."]
    if (last := run.latest_attempt) is None:
        return [
            f"No run is alive here. It has reached step {run.step}, and has not said how it ended."
        ]
    if last.status == "failed" and (error := last.error):
        rank = f" on rank {error.rank}" * (error.rank > 0)
        lines = [
            f"{error.type}: {error.message}",
            error.replay and f"To see it again: {error.replay}",
        ]
        return [f"The run has failed at step {error.step}{rank}.", *filter(None, lines)]
    verb = {"killed": "was killed", "paused": "is paused"}.get(last.status, f"has {last.status}")
    steps = f"{last.step} of {last.total_steps}" if last.total_steps else last.step
    reason = f": {last.reason}" if last.reason else ""
    return [f"The run {verb} in epoch {last.epoch + 1}, at step {steps}{reason}."]


def _speed(run: Run) -> str:
    last = run.latest_attempt
    if last is None or last.step <= last.first_step:
        return ""
    return f", {(last.ended - last.began) / (last.step - last.first_step):.3g} s a step"


def _one_checkpoint(folder: Path) -> Iterator[list[str]]:
    yield _checkpoints([folder])
    try:
        manifest = read_manifest(folder)
    except CheckpointError:  # which the table has told of
        return
    yield _table(["file", "size"], [[k, _size(it["size"])] for k, it in manifest["files"].items()])
    yield _config(without_secrets(manifest.get("config") or {}))


def _checkpoints(folders: list[Path]) -> list[str]:
    manifests, faults = {}, []
    for folder in folders:
        try:
            manifests[folder] = read_manifest(folder)
        except CheckpointError as fault:
            faults.append(str(fault))
    best = best_first({it["step"]: it for it in manifests.values()})[:1] if folders[1:] else []
    rows = [_checkpoint(folder, it, it["step"] in best) for folder, it in manifests.items()]
    return (
        _table(["checkpoint", "step", "epoch", "backend", "ranks", "size", "score"], rows) + faults
    )


def _checkpoint(folder: Path, manifest: Manifest, is_best: bool) -> list[str]:
    score = manifest.get("score")
    numbers = manifest["step"], manifest["epoch"] + 1, manifest["backend"], manifest["world_size"]
    return [
        folder.resolve().name,
        *map(str, numbers),
        _size(sum(entry["size"] for entry in manifest["files"].values())),
        f"{score['metric']} {score['value']:.6g}{' (best)' * is_best}" if score else "",
    ]


def _config(config: dict[str, Any]) -> list[str]:
    rows = [[key, repr(it)] for key, it in flattened(config).items()]
    return _table(["config", "value"], rows) if rows else []


# Several runs


def _sweep(runs: list[Run], sort: str | None) -> list[str]:
    names = _by_importance({name for run in runs for name in run.metrics})
    metric, runs_in_order = _ranked(runs, sort)
    shown = [it for it in names if it.startswith(("val/", "train/loss")) and it != metric]
    shown = [*filter(None, [metric]), *shown][:_MOST_COLUMNS]
    configs = {run: {k: repr(it) for k, it in flattened(run.config).items()} for run in runs}
    keys = dict.fromkeys(key for it in configs.values() for key in it)
    differing = [key for key in keys if len({it.get(key) for it in configs.values()}) > 1]
    cells = {key: _told_apart({it.get(key, "-") for it in configs.values()}) for key in differing}
    rows = [
        [
            *(run.name, run.status or "unknown", str(run.step)),
            *(_number(run.metrics[it]) if it in run.metrics else "-" for it in shown),
            *(cells[key][configs[run].get(key, "-")] for key in differing),
            "-" if run.goodput is None else f"{run.goodput:.0%}",
            it.error.type if run.status == "failed" and (it := run.attempts[-1]).error else "",
        ]
        for run in runs_in_order
    ]
    has_errors = any(row[-1] for row in rows)
    return _table(
        ["run", "status", "step", *shown, *differing, "goodput", "error" * has_errors], rows
    )


def _told_apart(texts: set[str]) -> dict[str, str]:
    """Each text's short form. Long ones lose their common start, and keep what differs."""
    long = [it for it in texts if len(it) > _WIDEST_CELL]
    common = [*(len(set(it)) > 1 for it in zip(*long, strict=False)), True].index(True)
    common *= len(long) > 1
    start = max(0, min(common - _CONTEXT, max(map(len, texts)) - _WIDEST_CELL))
    for width in itertools.count(_WIDEST_CELL):
        short = {it: it for it in texts} | {
            it: "..." * (start > 0) + it[start : start + width] + "..." * (len(it) > start + width)
            for it in long
        }
        if len(set(short.values())) == len(texts):
            break
    return short


def _ranked(runs: list[Run], sort: str | None) -> tuple[str | None, list[Run]]:
    """The metric that decides, and the runs with the best first."""
    names = _by_importance({name for run in runs for name in run.metrics})
    metric, is_highest_best = _ranking(runs, names, sort)

    def rank(run: Run) -> float:
        value = run.metrics.get(metric or "")
        if value is None or not _is_finite(value):
            return math.inf
        return -value if is_highest_best else value

    return metric, sorted(runs, key=rank)


def _ranking(runs: list[Run], names: list[str], sort: str | None) -> tuple[str | None, bool]:
    if sort is not None:
        metric = sort.removesuffix(":max").removesuffix(":min")
        if metric not in names:
            raise ConfigError(f"No run has the metric {metric!r}.{suggest(metric, names)}")
        return metric, sort.endswith(":max")
    for run in runs:
        for manifest in reversed(store_at(run.folder).manifests().values()):
            if (score := manifest.get("score")) and score["metric"] in names:
                return score["metric"], score["mode"] == "max"
    return next((it for it in ("val/loss", "train/loss") if it in names), None), False


# Text


def _by_importance(names: Iterable[str]) -> list[str]:
    def place(name: str) -> tuple[int, str]:
        kinds = (
            name in ("train/loss", "val/loss"),
            name.startswith("val/"),
            name.startswith("train/"),
        )
        return (*kinds, True).index(True), name

    return sorted(names, key=place)


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _number(value: float | None) -> str:
    return f"{value:.6g}" if _is_finite(value) else "not finite"


def _size(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.1f} GB"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[it.replace("\n", "\\n") for it in row] for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _print_parts(parts: Iterable[list[str]]) -> None:
    print("\n\n".join("\n".join(it) for it in parts if it))
