"""Writes hooks.md from the hooks' docstrings, the scenarios' source and their recorded outcomes.

An argument names another file of outcomes than tests/conformance/outcomes.json.
"""

import ast
import inspect
import json
import sys
import textwrap
from functools import cache
from pathlib import Path

import hookcore.hooks
from hookcore.conformance import all_scenarios

PAGE = Path(__file__).with_name("hooks.md")
OUTCOMES = Path(__file__).parents[1] / "tests" / "conformance" / "outcomes.json"
HOOKS = {name: getattr(hookcore.hooks, name) for name in hookcore.hooks.__all__}
BACKENDS = {"torch": "PyTorch", "paddle": "Paddle", "jax": "JAX", "jax-fused": "JAX with `fuse`"}
HOSTS = {
    "lightning": "Lightning",
    "transformers": "transformers",
    "keras-jax": "Keras on JAX",
    "keras-torch": "Keras on PyTorch",
    "paddle-fit": "`paddle.Model`",
    "paddle-engine": "Paddle's `Engine`",
}
LOOPS = BACKENDS | HOSTS
SECTIONS = {
    "_training": "Training",
    "_evaluation": "Evaluation and prediction",
    "_saving": "Checkpoints and export",
    "_logging": "Logging and experiment tracking",
    "_diagnostics": "Debugging and profiling",
}
# Scenarios do not name these two default hooks, but check what they do.
IMPLIED = {"history": "HistoryHook", "set_epoch": "DistSamplerHook"}
WORKS = "works"
VERDICTS = {"refused": "Refused", "not tested": "Not tested", "not applicable": "The host's job"}
"""If none of a hook's scenarios passes, the first of these that one has is shown."""
INTRODUCTION = """# Built-in hooks

Import these hooks from `hookcore.hooks`, and pass them to a `Trainer` as `hooks=[...]`, or to a
`HookCallback` in another trainer. `help(EarlyStopHook)` shows a hook's arguments and an example,
and `hookcore hooks EarlyStopHook` prints its YAML template.

The tables cover two kinds of loop:

- **hookcore's `Trainer`:** {backends}.
- **Hosts**, which are other trainers that run hooks through a `HookCallback`: {hosts}.

The last two columns come from the [conformance scenarios](conformance.md), which run on a CPU:

- **Works in:** at least one scenario that uses the hook passes in that loop. A backend or a host
  may still refuse some of the hook's options, with an error that says why.
- **Refused:** hookcore raises `UnsupportedError` there. The
  [reasons](#why-a-hook-is-refused) are below.
- **The host's job:** the host manages what the hook needs, such as the optimizer step, the data or
  the checkpoints, so the hook cannot be used there. Use the host's own feature, if it has one.
- **Not tested:** no scenario that uses the hook runs there, so these results say nothing about it.

`python docs/make_hooks.py` writes this page."""


def expects_a_config_error(node):
    calls = [it.context_expr for it in node.items] if isinstance(node, ast.With) else []
    return any(ast.unparse(it).startswith("raises(ConfigError") for it in calls)


def running_parts(node):
    """The nodes below `node`, without annotations and checks that bad arguments are rejected."""
    yield node
    annotations = [getattr(node, it, None) for it in ("annotation", "returns")]
    for child in ast.iter_child_nodes(node):
        if child not in annotations and not expects_a_config_error(child):
            yield from running_parts(child)


@cache
def definitions(module_name):
    """A module's top-level functions, classes and constants, as syntax trees by name."""
    found = {}
    for node in ast.parse(inspect.getsource(sys.modules[module_name])).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = module_name, node
        elif isinstance(node, ast.Assign):
            found[ast.unparse(node.targets[0])] = module_name, node.value
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("hookcore.conformance."):
            theirs = definitions(node.module)
            found |= {
                it.asname or it.name: theirs[it.name] for it in node.names if it.name in theirs
            }
    return found


def hooks_in(module_name, node, seen):
    """Yield the name of each hook that `node` or its helpers use, and its keyword arguments."""
    parts = list(running_parts(node))
    keywords = {it.func: {k.arg for k in it.keywords} for it in parts if isinstance(it, ast.Call)}
    for part in parts:
        name = next((getattr(part, it) for it in ("id", "attr", "name") if hasattr(part, it)), None)
        if name in IMPLIED or name in HOOKS:
            yield IMPLIED.get(name, name), keywords.get(part, set())
        helper = isinstance(part, ast.Name) and definitions(module_name).get(name)
        if helper and helper not in seen:
            seen.add(helper)
            yield from hooks_in(*helper, seen)


def is_left_to_the_host(name, keywords):
    """A host's kit turns these into the host's own options, so a pass says nothing of the hook."""
    return name == "BackwardHook" or (name == "LrHook" and "scheduler" in keywords)


@cache
def uses():
    """By scenario: the hooks that it uses, and those of them that a host's kit really runs."""
    found = {}
    for it in all_scenarios():
        if it.name.endswith("_refused"):  # its passing shows only that a misuse is caught
            continue
        module = f"hookcore.conformance.scenarios.{it.part}.{it.group}"
        used = list(hooks_in(*definitions(module)[it.name.partition(".")[2]], set()))
        found[it.name] = (
            {name for name, _ in used},
            {name for name, keywords in used if not is_left_to_the_host(name, keywords)},
        )
    return found


def verdict(kind, loop, outcomes):
    """Whether the hook works in this loop; or else the status of its scenarios, and the reason."""
    if loop not in outcomes:
        return "not tested", ""
    if loop in HOSTS and is_left_to_the_host(kind.__name__, set()):
        return "not applicable", ""
    others = {
        scenario: (status, reason)
        for status, reasons in outcomes[loop].items()
        for reason, scenarios in reasons.items()
        for scenario in scenarios
    }
    names = {name for name, it in HOOKS.items() if issubclass(it, kind)}
    found = []
    # The scenario with the fewest other hooks is the likeliest to be refused because of this one.
    for scenario, (used, run_in_hosts) in sorted(uses().items(), key=lambda it: len(it[1][0])):
        if scenario in others:
            blamed = {it for it in used if it in others[scenario][1]}  # the reason may name a hook
            found += [others[scenario]] if names & (blamed or used) else []
        elif names & (run_in_hosts if loop in HOSTS else used):
            return WORKS, ""
    return min(found, key=lambda it: list(VERDICTS).index(it[0]), default=("not tested", ""))


def listed(loops):
    if len(loops) == len(LOOPS):
        return "every loop"
    names = []
    for group, name in ((BACKENDS, "`Trainer`"), (HOSTS, "every host")):
        own = [group[it] for it in group if it in loops]
        names += [name] if len(own) == len(group) else own
    return ", ".join(names)


def row(name, verdicts):
    def loops(status):
        return listed([loop for loop, (found, _) in verdicts.items() if found == status])

    summary = " ".join(inspect.getdoc(HOOKS[name]).partition("\n\n")[0].split())
    sentence = summary.partition(". ")[0].rstrip(".")
    elsewhere = " ".join(f"{text}: {loops(it)}." for it, text in VERDICTS.items() if loops(it))
    return f"| `{name}` | {sentence}. | {loops(WORKS)} | {elsewhere} |"


def page(outcomes):
    names = {"backends": ", ".join(BACKENDS.values()), "hosts": ", ".join(HOSTS.values())}
    lines = [
        textwrap.fill(it, 100, subsequent_indent="  ") if it.startswith("- ") else it
        for it in INTRODUCTION.format(**names).splitlines()
    ]
    verdicts = {
        name: {loop: verdict(kind, loop, outcomes) for loop in LOOPS}
        for name, kind in HOOKS.items()
    }
    rows = {title: [] for title in SECTIONS.values()}
    for name, kind in HOOKS.items():
        rows[SECTIONS[kind.__module__.split(".")[2]]].append(row(name, verdicts[name]))
    for title, own in rows.items():
        lines += [f"\n## {title}\n", "| Hook | What it does | Works in | Elsewhere |"]
        lines += ["|---|---|---|---|", *own]
    refusals = {}
    for name, own in verdicts.items():
        for loop, (status, reason) in own.items():
            if status == "refused":
                refusals.setdefault((loop, reason), []).append(f"`{name}`")
    lines += ["\n## Why a hook is refused\n", "| Hooks | Where | The error |", "|---|---|---|"]
    for (loop, reason), own in refusals.items():
        lines.append(f"| {', '.join(own)} | {LOOPS[loop]} | {reason} |")
    return "\n".join(lines) + "\n"


def current_page(path=OUTCOMES):
    return page(json.loads(Path(path).read_text()))


if __name__ == "__main__":
    PAGE.write_text(current_page(*sys.argv[1:]))
