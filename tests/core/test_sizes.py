"""A batch's size: right, or refused once it matters."""

import numpy as np
import pytest

from hookcore import ConfigError
from hookcore.conformance._expect import close
from hookcore.conformance._fixtures import On, dot_trainer, ones, w_of
from hookcore.hooks import BackwardHook


def first_array(batch):
    while not hasattr(batch, "shape"):
        batch = next(iter(batch.values())) if isinstance(batch, dict) else batch[0]
    return batch


def mean_of_first(model, batch):
    return first_array(batch).mean()


def images(count, value):
    return [np.full((3, 2 + at, 4), value, "f4") for at in range(count)]


def detection(boxes):
    return lambda n, value: (images(n, value), [{"boxes": np.zeros((boxes, 4))}] * n)


CLEAR = {
    "sequences in and out": lambda n, value: [np.full((n, 5, 1), value), np.zeros((n, 7, 1))],
    "views and labels": lambda n, value: [[np.full((n, 4), value)] * 2, np.zeros(n)],
    "detection": detection(5),
    "texts": lambda n, value: {"x": np.full((n, 1), value), "y": ["a"] * n, "z": 0.1},
    "ragged": lambda n, value: ([np.full(at + 1, value) for at in range(n)], np.zeros(n)),
}
UNCLEAR = {
    "time first": lambda n, value: (np.full((5, n, 1), value), np.zeros(n)),
    "two lengths, time first": lambda n, value: {"x": np.full((5, n), value), "y": np.ones((7, n))},
    "the same in a list": lambda n, value: [np.full((5, n), value), np.ones((7, n))],
    "a table": lambda n, value: (np.full((n, 1), value), np.ones(3)),
    "images": images,
    "views": lambda n, value: {"views": [np.full((n, 4), value)] * 2},
}


def evaluate(kit, *batches):
    return dot_trainer(kit, loss_fn=mean_of_first).evaluate(list(batches))["val/loss"]


@pytest.mark.parametrize("kind", CLEAR)
def test_a_clear_size_is_used(kit, kind):
    assert evaluate(kit, *map(CLEAR[kind], (3, 2, 1), (0.0, 1.0, 4.0))) == pytest.approx(1)


def test_as_many_boxes_as_channels_are_no_reason_to_refuse(kit):
    batches = detection(3)(2, 0.0), detection(5)(2, 1.0), detection(3)(1, 3.0)
    assert evaluate(kit, *batches) == pytest.approx(1)


@pytest.mark.parametrize("kind", UNCLEAR)
def test_an_unclear_size_is_refused_only_where_it_matters(kit, kind):
    make = UNCLEAR[kind]
    assert evaluate(kit, make(2, 0.0), make(2, 4.0)) == 2
    for sizes in ((3, 1), (5, 2)):
        with pytest.raises(ConfigError, match=r'not clear.*"weight"'):
            evaluate(kit, *map(make, sizes, (0.0, 4.0)))


def time_first(*sizes):
    return [(np.full((5, it, 1), it, "f4"), np.zeros(it, "f4")) for it in sizes]


def first_step(model, batch):
    return model(batch[0][0]).mean()


@pytest.mark.parametrize("is_watched", [False, True])
def test_no_update_is_made_with_a_gradient_that_depends_on_it(kit, is_watched):
    def trainer_of(loss_fn):
        hooks = [BackwardHook(2), *[On(before_update=lambda _: None)] * is_watched]
        return dot_trainer(kit, *hooks, loss_fn=loss_fn, w=[1.0])

    with pytest.raises(ConfigError, match='"weight"'):
        (refused := trainer_of(first_step)).fit(time_first(3, 1), max_epochs=1)
    weighted = trainer_of(lambda model, it: {"loss": first_step(model, it), "weight": len(it[1])})
    weighted.fit(time_first(3, 1), max_epochs=1)
    (even := trainer_of(first_step)).fit(time_first(3, 3, 3), max_epochs=1)
    close([w_of(it) for it in (refused, weighted, even)], [1, 0.75, 0.4])


def test_a_further_fit_may_have_another_batch_size(kit):
    trainer = dot_trainer(kit, loss_fn=first_step, w=[1.0])
    trainer.fit(time_first(3), max_epochs=1)
    trainer.fit(time_first(2), max_epochs=2)
    close(w_of(trainer), 0.5)


def test_a_step_fn_is_held_to_the_same(any_kit):
    trainer = dot_trainer(any_kit, step_fn=lambda it: float(it.batch[0].mean()))
    assert trainer.fit(time_first(3, 3), max_epochs=1)["train/loss"] == [3]
    with pytest.raises(ConfigError, match='"weight"'):
        trainer.fit(time_first(3, 1), max_epochs=2)


def test_a_step_fn_that_trains_on_a_part_of_its_window_is_refused(kit):
    def fit(step_fn):
        trainer = dot_trainer(kit, BackwardHook(2), step_fn=step_fn, w=[1.0])
        trainer.fit(ones(4), max_epochs=1)
        return w_of(trainer)

    for step_fn in (lambda it: it.batch.mean(), lambda it: it.update(batches=[it.batch]) and None):
        with pytest.raises(ConfigError, match=r"accumulate.*trainer\.batches"):
            fit(step_fn)
    close(fit(lambda it: it.update() if it.step else None), 0.9)
