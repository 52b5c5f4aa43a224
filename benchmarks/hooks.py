"""What a hook costs, in loops whose step does nothing, against an empty Ignite handler."""

import ignite.engine
import torch
from timing import one_core, spread, take_turns

from hookcore import Hook
from hookcore.backends.torch import Trainer


class EachIteration(Hook):
    def after_train_iter(self, trainer):
        pass


class EachEpoch(Hook):
    def after_train_epoch(self, trainer):
        pass


def with_hookcore(kind, count):
    hooks = [kind() for _ in range(count)]
    options = {"hooks": hooks, "default_hooks": False, "step_fn": lambda trainer: None}
    trainer = Trainer(torch.nn.Linear(1, 1), None, None, **options)
    return lambda batches: trainer.fit(batches, max_epochs=1)


def with_ignite(count):
    def loop(batches):
        engine = ignite.engine.Engine(lambda engine, batch: None)
        for _ in range(count):
            engine.add_event_handler(ignite.engine.Events.ITERATION_COMPLETED, lambda engine: None)
        engine.run(batches)

    return loop


if __name__ == "__main__":
    one_core()
    loops = {count: with_hookcore(EachIteration, count) for count in (0, 10, 30, 100)}
    loops |= {
        "epoch": with_hookcore(EachEpoch, 100),
        "Ignite 0": with_ignite(0),
        "Ignite": with_ignite(100),
    }
    results = take_turns(loops, None, 2000, 101)

    def added(name, baseline, count):
        return [
            (a - b) / count * 1e9 for a, b in zip(results[name], results[baseline], strict=True)
        ]

    theirs = added("Ignite", "Ignite 0", 100)
    print("\nNanoseconds that one hook adds to an iteration, 101 rounds: median (quartiles)")
    print(f"  {'an empty Ignite handler, of 100':<40}{spread(theirs, 1)}")
    print(f"  {'a hook of epochs only, of 100':<40}{spread(added('epoch', 0, 100), 1)}")
    for count in (10, 30, 100):
        ours = added(count, 0, count)
        ratio = spread([a / b for a, b in zip(ours, theirs, strict=True)])
        print(
            f"  {f'a hook of each iteration, of {count}':<40}{spread(ours, 1)}; to Ignite {ratio}"
        )
