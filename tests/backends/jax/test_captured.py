"""What a compiled function reads from outside: Python values, and the texts of a batch."""

import argparse
import collections
import contextvars
import dataclasses
import enum
import functools
import logging
import os
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

from hookcore import ConfigError
from hookcore.backends.jax import Trainer
from hookcore.backends.jax._captured.values import survey
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import On, at_step, ones
from hookcore.hooks import BackwardHook

SCALE = 1.0


def losses_of(loss_fn, change, model=None, **options):
    each = On(after_train_iter=lambda it: float(it.outputs["loss"]))
    model = {"w": jnp.ones(1)} if model is None else model
    hooks = [each, at_step(1, lambda _: change())]
    trainer = Trainer(model, optax.sgd(0.0), loss_fn, hooks=hooks, **options)
    return [*trainer.fit(ones(2), ones(1), max_epochs=1)["val/loss"], *each.seen]


# Each gives a function that reads 1, and one that makes that 2.


def class_weights():
    weights = np.ones(100, "f4")
    return lambda: jnp.asarray(weights).mean(), lambda: weights.fill(2)


def one_of_a_million():
    table = np.ones((1000, 1000), "f4").T[::2]
    return lambda: table.max(), lambda: table.__setitem__((123, 456), 2)


def teacher():
    net = nnx.Sequential(nnx.Linear(1, 1, kernel_init=linen.ones_init(), rngs=nnx.Rngs(0)))
    return lambda: net(jnp.ones(1))[0], lambda: net.layers[0].bias.__setitem__(..., 1.0)


def variable_key():
    table, key = dict.fromkeys(range(5000), 1.0), 4999
    return lambda: table[key] * table[0], lambda: table.update({key: 2.0})


def new_key():
    table = {}
    return lambda: table.get("a", 1.0), lambda: table.update(a=2.0)


def long_list():
    numbers = collections.deque([0.0] * 99 + [1.0])
    return lambda: sum(numbers), lambda: numbers.append(1.0)


def members():
    names = {"a"}
    return lambda: 1.0 + ("b" in names), lambda: (names.clear(), names.add("b"))


def deep():
    inner = outer = [1.0]
    for _ in range(2000):
        outer = [outer]

    def read():
        found = outer
        while isinstance(found, list):
            found = found[0]
        return found

    return read, lambda: inner.__setitem__(0, 2.0)


@dataclasses.dataclass(slots=True, eq=False)
class Slots:
    scale: float = 1.0

    @property
    def through_a_property(self):
        return self.scale


def scale_of(config):
    return config.scale


def reading(function, kind=Slots):
    def case():
        config = kind()
        config.scale = 1.0
        return lambda: function(config), lambda: setattr(config, "scale", 2.0)

    return case


class Base:
    def __call__(self):
        return self.scale


class Derived(Base):
    def __call__(self):
        return super().__call__()


def of_a_class():
    class Config:
        scale = 1.0

    config = Config()
    return lambda: config.scale, lambda: setattr(Config, "scale", 2.0)


def other_function():
    def chosen():
        return 1.0

    def change():
        nonlocal chosen
        chosen = lambda: 2.0  # noqa: E731

    return lambda: chosen(), change


def wrapped(wrapper):
    def case():
        config = {"scale": 1.0}
        function = wrapper(lambda x: x * config["scale"])
        return lambda: function(jnp.ones(())), lambda: config.update(scale=2.0)

    return case


def in_a_partial():
    config = {"scale": 1.0}
    return functools.partial(lambda it: it["scale"], config), lambda: config.update(scale=2.0)


def in_a_linen_module():
    config = {"scale": 1.0}

    class Net(linen.Module):
        @linen.compact
        def __call__(self):
            return config["scale"]

    net = Net()
    return lambda: net.apply({}), lambda: config.update(scale=2.0)


class Bare:
    def factor(self):
        return 1.0

    @functools.cached_property
    def cached(self):
        return 1.0


def by_default(it):
    if getattr(it, "scale", None) is None:
        it.scale = 1.0
    return it.scale


def assigning(name, read, value=2.0, **initial):
    def case():
        vars(it := Bare()).update(initial)
        return read(it), lambda: setattr(it, name, value)

    return case


def through(hold, get):
    def reader(it):
        held = hold(it)
        return lambda: get(held).scale

    return assigning("scale", reader, scale=1.0)


def in_a_dict(make, read):
    def case():
        held = make()
        return lambda: read(held), lambda: held.update(scale=2.0)

    return case


def built_while_tracing():
    class Layer:
        def __init__(self):
            self.scale = config["scale"]

    config = {"scale": 1.0}
    return lambda: Layer().scale, lambda: config.update(scale=2.0)


def a_dict_that_computes():
    class Scaled(dict):
        def __getitem__(self, key):
            return self.factor * super().__getitem__(key)

    (config := Scaled(scale=1.0)).factor = 1.0
    return lambda: config["scale"], lambda: setattr(config, "factor", 2.0)


def a_partials_keyword():
    read = functools.partial(lambda scale: scale, scale=1.0)
    return read, lambda: read.keywords.update(scale=2.0)


def a_cached_getter():
    settings = functools.cache(lambda: types.SimpleNamespace(scale=1.0))
    return lambda: settings().scale, lambda: setattr(settings(), "scale", 2.0)


def a_context_variable():
    scale = contextvars.ContextVar("scale", default=1.0)
    return lambda: scale.get(), lambda: scale.set(2.0)


def a_view():
    values = (config := {"scale": 1.0}).values()
    return lambda: sum(values), lambda: config.update(scale=2.0)


def a_functions_attribute():
    (terms := [lambda: 1.0])[0].scale = 1.0
    return lambda: sum(it() * it.scale for it in terms), lambda: setattr(terms[0], "scale", 2.0)


def a_tensor_of_torch():
    weights = pytest.importorskip("torch").ones(1)
    return lambda: weights.numpy().sum(), lambda: weights.fill_(2)


OTHER = Bare()
# Those that fill a place in their first call, or reach it in a roundabout way.
INDIRECT = {
    **{
        it.__name__: it
        for it in (
            *(built_while_tracing, a_dict_that_computes, a_partials_keyword, a_cached_getter),
            *(a_context_variable, a_view, a_functions_attribute, a_tensor_of_torch),
        )
    },
    "getattr's default": assigning("scale", lambda it: lambda: getattr(it, "scale", 1.0)),
    "hasattr": assigning("late", lambda it: lambda: 1.0 + hasattr(it, "late")),
    "a default that is stored": assigning("scale", lambda it: lambda: by_default(it), scale=None),
    "a replaced method": assigning("factor", lambda it: lambda: it.factor(), lambda: 2.0),
    "cached_property": assigning("cached", lambda it: lambda: it.cached),
    "a condition": assigning("scale", lambda it: lambda: (it if SCALE else OTHER).scale, scale=1.0),
    "a set's member": through(lambda it: {it}, lambda it: next(iter(it))),
    "a dict's key": through(lambda it: {it: 0}, lambda it: next(iter(it))),
    "an array of objects": through(lambda it: np.array([it]), lambda it: it[0]),
    "weakref": through(weakref.ref, lambda it: it()),
    "defaultdict": in_a_dict(lambda: collections.defaultdict(lambda: 1.0), lambda it: it["scale"]),
    "setdefault": in_a_dict(dict, lambda it: it.setdefault("scale", 1.0)),
}


@pytest.mark.parametrize("name", INDIRECT)
def test_an_indirect_change_counts(name):
    read, change = INDIRECT[name]()
    equal(losses_of(lambda params, x: params["w"][0] * read(), change), [2, 1, 2])


def test_the_environment_and_the_globals_by_name(monkeypatch):
    loss_fn = lambda params, x: params["w"][0] * float(os.getenv("SCALE", "1"))  # noqa: E731
    equal(losses_of(loss_fn, lambda: monkeypatch.setenv("SCALE", "2")), [2, 1, 2])
    scope = {"scale": 1.0}
    loss_fn = eval("lambda params, x: params['w'][0] * globals()['scale']", scope)
    equal(losses_of(loss_fn, lambda: scope.update(scale=2.0)), [2, 1, 2])


def test_what_a_function_stores_in_each_trace_does_not_compile_it_for_ever():
    def loss_fn(params, x):
        traces.append(it.last is None)
        it.last = params["w"][0] * x.sum()
        return it.last

    it, traces = Bare(), []
    it.last = None
    Trainer({"w": jnp.ones(1)}, optax.sgd(0.1), loss_fn).fit(ones(2), ones(1), max_epochs=6)
    assert len(traces) <= 4  # training and evaluating, each before and after the place is filled


CASES = {
    **{
        it.__name__: it
        for it in (
            *(class_weights, one_of_a_million, teacher, variable_key, new_key, long_list, members),
            *(deep, of_a_class, other_function, in_a_partial, in_a_linen_module),
        )
    },
    "passed on": reading(scale_of),
    "namespace": reading(scale_of, argparse.Namespace),
    "property": reading(lambda it: it.through_a_property),
    "getattr": reading(lambda it: getattr(it, "".join("scale"))),
    "super": reading(lambda it: it(), Derived),
    "jit": wrapped(jax.jit),
    "remat": wrapped(jax.checkpoint),
    "nnx.jit": wrapped(nnx.jit),
}


@pytest.mark.parametrize("name", CASES)
def test_a_change_is_noticed_and_nothing_else(name):
    read, change = CASES[name]()
    watch = survey(read, {})
    assert read() == 1 and not watch.has_changed()
    change()
    assert watch.has_changed()


@pytest.mark.parametrize("name", ["class_weights", "teacher", "variable_key", "remat"])
def test_the_new_values_count(name):
    read, change = CASES[name]()
    equal(losses_of(lambda params, x: params["w"][0] * read(), change), [2, 1, 2])


def test_the_models_own_methods_and_settings_are_followed(monkeypatch):
    class Net(nnx.Module):
        def __init__(self):
            self.w, self.config = nnx.Param(jnp.ones(1)), Slots()

        def loss(self):
            return self.w[0] * SCALE * self.config.scale

    config = (model := Net()).config
    loss_fn = lambda model, x: model.loss()  # noqa: E731
    equal(losses_of(loss_fn, lambda: setattr(config, "scale", 2.0), model), [2, 1, 2])
    change = lambda: monkeypatch.setitem(globals(), "SCALE", 3.0)  # noqa: E731
    equal(losses_of(loss_fn, change, Net(), fuse=4), [3, 1, 3])


@dataclasses.dataclass
class Settings:
    scale: float = 1.0


@pytest.mark.parametrize("fuse", [{}, {"fuse": 4}])
@pytest.mark.parametrize("name", ["settings", "scales", "options", "pair"])
def test_a_module_may_hold_settings_that_have_no_hash(name, fuse):
    class Net(nnx.Module):
        def __init__(self):
            self.w, self.settings = nnx.Param(jnp.ones(1)), Settings()
            self.scales, self.options, self.pair = [1.0], {"scale": 1.0}, (0, [1.0])

    def loss_fn(it, x):
        return it.w[0] * it.settings.scale * it.scales[0] * it.options["scale"] * it.pair[1][0]

    model = Net()
    change = {
        "settings": lambda: setattr(model.settings, "scale", 2.0),
        "scales": lambda: setattr(model, "scales", [2.0]),
        "options": lambda: model.options.update(scale=2.0),
        "pair": lambda: model.pair[1].insert(0, 2.0),
    }
    equal(losses_of(loss_fn, change[name], model, **fuse), [2, 1, 2])


def test_what_is_written_or_not_read_compiles_nothing():
    class Experiment:
        def __init__(self):
            self.config, self.history, self.calls = {"scale": 1.0, "step": 0}, [], {"count": 0}
            self.net, self.log = linen.Dense(1), logging.getLogger("experiment")

        def count(self, value):
            self.calls["count"] += 1
            seen.append(value)

        def loss(self, params, x):
            traces.append(self.log.name)
            jax.debug.callback(self.count, x.sum())
            return self.net.apply(params, x).sum() * self.config.get("scale") * first(self)

    def first(experiment):
        return experiment.net.features

    def change(trainer):
        experiment.config["step"] += 1
        experiment.history = [*experiment.history, 1]

    experiment, traces, seen = Experiment(), [], []
    params = experiment.net.init(jax.random.key(0), np.ones(1))
    trainer = Trainer(params, optax.sgd(0.1), experiment.loss, hooks=[On(after_train_iter=change)])
    trainer.fit(ones(3), ones(1), max_epochs=2)
    assert len(traces) == 2  # training and evaluating


def test_the_size_of_the_data_is_watched_without_its_contents():
    table, labels = np.zeros(9), [0] * 99
    watch = survey(lambda: len(table) + table.shape[0] + len(labels), {})
    table[0] = labels[0] = 1
    assert not watch.has_changed()
    labels.append(0)
    assert watch.has_changed()


def test_an_ordinary_model_leaves_nothing_to_check():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(1, 2, rngs=rngs), nnx.relu, nnx.BatchNorm(2, rngs=rngs), jnp.tanh
    model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs), nnx.Conv(2, 2, 1, rngs=rngs))
    assert survey(lambda model, x: optax.l2_loss(jnp.mean(model(x))), model).names == []


def test_a_key_with_a_default_is_refused_unless_it_is_given():
    def loss_fn(params, x, key=None):
        return params["w"][0] * (1.0 if key is None else jax.random.normal(key))

    with pytest.raises(ConfigError, match="Remove the default"):
        losses_of(loss_fn, list)
    equal(losses_of(functools.partial(loss_fn, key=None), list), [1, 1, 1])
    equal(losses_of(lambda params, x, key="w": params[key][0], list), [1, 1, 1])


# Texts


def fitted(loss_fn, batches, *hooks):
    trainer = Trainer({"w": jnp.ones(1)}, optax.sgd(0.0), loss_fn, hooks=hooks)
    return trainer, trainer.fit(batches, batches, max_epochs=1)


@pytest.mark.parametrize(
    "use",
    [
        lambda it: it["task"] == "rare",
        lambda it: it["task"] != "rare",
        lambda it: bool(it["task"]),
        lambda it: it["task"] in ("rare", "odd"),
        lambda it: {"rare": 1}.get(it["task"], 0),
        lambda it: it["task"].startswith("r"),
        lambda it: f"{it['task']}" == "rare",
        lambda it: "rare" in it["tasks"],
        lambda it: (it["array"] == "rare").sum(),
        lambda it: it["object"].weight,
    ],
)
def test_a_text_raises_when_it_is_used(use):
    batch = {"x": np.ones((1, 1)), "task": "rare", "tasks": ["rare"], "array": np.array(["rare"])}
    batch["object"] = type("Meta", (), {"weight": 10})()
    with pytest.raises(ConfigError, match="sees only arrays"):
        fitted(lambda params, it: params["w"][0] * (10 if use(it) else 1), [batch])


def test_unused_texts_pass_and_come_back_and_an_enum_can_be_read():
    Task, traces = enum.Enum("Task", "usual rare"), []

    def loss_fn(params, batch):
        traces.append(isinstance(batch.name, str) and batch.name is not None and len(batch.ids))
        scale = 10 if batch.task is Task.rare else 1
        return {"loss": params["w"][0] * scale, "name": batch.name, "kind": "mine"}

    batches = [
        types.SimpleNamespace(x=np.ones((2, 1)), name=name, ids=[name] * 2, task=Task(task))
        for name, task in (("a", 1), ("b", 1), ("c", 2), ("d", 2))
    ]
    name = lambda it: it.outputs["name"] + it.outputs["kind"]  # noqa: E731
    names = On(after_train_iter=name, after_val_iter=name)
    trainer, history = fitted(loss_fn, batches, names, BackwardHook(2))
    close([history["train/loss"], history["val/loss"]], [[5.5], [5.5]])
    assert traces == [2] * 4 and names.seen == [f"{it}mine" for it in "bdabcd"]
    assert trainer.predict(batches[:2], lambda params, it: it.ids) == [["a", "a"], ["b", "b"]]
