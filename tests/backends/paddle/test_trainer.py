import numpy as np
import paddle
import pytest
from paddle.io import DataLoader, IterableDataset

from hookcore import ArrayLoader, ConfigError, schedules
from hookcore._cli import main
from hookcore.backends.paddle import Trainer, _private
from hookcore.conformance import load_kit
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import On, layers, mean_output, ones, samples, squared_error
from hookcore.conformance._replay import check_data_resumes
from hookcore.hooks import BackwardHook, FingerprintHook, LrHook

kit = load_kit("paddle")


def with_scheduler(*hooks):
    model = kit.dot([0.0])
    scheduler = paddle.optimizer.lr.ExponentialDecay(0.4, 0.5)
    optimizer = paddle.optimizer.SGD(scheduler, parameters=model.parameters())
    return Trainer(model, optimizer, mean_output, hooks=hooks), scheduler


def test_the_optimizers_own_scheduler_steps_once_for_each_update():
    trainer, scheduler = with_scheduler(BackwardHook(accumulate=2))
    trainer.fit(ones(6), max_epochs=1)
    close([trainer.get_weights()["w"][0], scheduler.last_epoch], [-0.7, 3])


def test_objects_that_do_not_belong_are_refused():
    with pytest.raises(ConfigError, match="two owners"):
        with_scheduler(LrHook(factor=schedules.cosine(3)))
    with pytest.raises(ConfigError, match="two owners"):
        with_scheduler(LrHook(scheduler=paddle.optimizer.lr.ExponentialDecay(0.1, 0.5)))
    model = kit.dot([0.0])
    with pytest.raises(ConfigError, match="none of the model's parameters"):
        Trainer(model, kit.optimizer(kit.dot([0.0]), "sgd", 0.1), mean_output)
    with pytest.raises(ConfigError, match=r"hookcore\.backends\.torch"):
        Trainer(load_kit("torch").dot([0.0]), None, mean_output)


def test_groups_keep_their_ratio():
    model = kit.group(a=kit.dot([0.0]), b=kit.dot([0.0]))
    groups = [{"params": [model.a.w]}, {"params": [model.b.w], "learning_rate": 0.1}]
    optimizer = paddle.optimizer.Momentum(1.0, 0.0, parameters=groups)
    hooks = [LrHook(factor=schedules.constant(0.5)), BackwardHook(clip_norm=10)]
    trainer = Trainer(model, optimizer, lambda m, x: (m.a(x) + m.b(x)).mean(), hooks=hooks)
    trainer.fit(ones(1), max_epochs=1)
    close(trainer.get_weights(), {"a.w": [-0.5], "b.w": [-0.05]})


def test_a_parameter_that_the_loss_stops_using_stays_where_it_is():
    def loss_fn(model, batch):
        return (model.a(batch) + model.b(batch) if trainer.step == 0 else model.a(batch)).mean()

    model, seen = (
        kit.group(a=kit.dot([0.0]), b=kit.dot([0.0])),
        On(after_iter=lambda it: it.get_weights()),
    )
    trainer = Trainer(model, kit.optimizer(model, "adamw", 0.1), loss_fn, hooks=[seen])
    trainer.fit(ones(3), max_epochs=1)
    close([it["b.w"][0] for it in seen.seen], [-0.1] * 3)


def test_a_loss_that_is_a_view_of_a_weight_keeps_its_value_of_that_step():
    model = kit.dot([0.0, 0.0])
    trainer = Trainer(model, kit.optimizer(model, "sgd", 1.0), lambda model, x: model.w[1])
    close(trainer.fit(ones(3), max_epochs=1), {"train/loss": [-1]})


def test_the_order_of_a_shuffled_loader_is_the_plain_loops():
    loader = DataLoader([np.float32([at]) for at in range(6)], batch_size=2, shuffle=True)
    np.random.seed(4)
    plain = [batch.numpy() for _ in range(2) for batch in loader]
    model, seen = kit.dot([0.0]), On(after_iter=lambda trainer: trainer.batch.numpy())
    trainer = Trainer(model, kit.optimizer(model, "sgd", 0.1), mean_output, hooks=[seen], seed=4)
    trainer.fit(loader, max_epochs=2)
    equal(seen.seen, plain)


class Noisy(IterableDataset):
    def __iter__(self):
        return (np.float32([at + np.random.random() / 2]) for at in range(5))


def test_a_loader_in_order_resumes(tmp_path):
    dataset = [np.float32([at]) for at in range(5)]
    seen = check_data_resumes(kit, tmp_path, lambda: DataLoader(dataset, batch_size=2))
    assert seen == [0, 1, 2, 3, 4] * 2


def test_a_stream_that_draws_random_numbers_resumes(tmp_path):
    seen = check_data_resumes(kit, tmp_path, lambda: DataLoader(Noisy(), batch_size=2))
    assert list(map(int, seen)) == [0, 1, 2, 3, 4] * 2


def test_many_numbers_are_read_in_one_transfer_as_on_a_gpu():
    tensors = Trainer(kit.dot([0.0]), None, None)._engine.tensors
    numbers = [[2, paddle.to_tensor(0.5)], paddle.to_tensor([3.0, 4.0]), [paddle.to_tensor(7)]]
    assert tensors.read_in_bulk(numbers) == [[2, 0.5], [3, 4], [7]] == tensors.read(numbers)


def traced_loss(model, batch):
    return squared_error(model, batch)


def test_compile_gives_the_same_weights_and_does_not_recompile_for_a_rate():
    results = []
    for options in ({}, {"compile": True}):
        model, hooks = kit.mlp(layers(4, 8, 2)), [LrHook(factor=schedules.linear())]
        trainer = Trainer(
            model, kit.optimizer(model, "sgd", 0.1), traced_loss, hooks=hooks, **options
        )
        trainer.fit(ArrayLoader(samples(16), 4), max_epochs=1)
        results.append(trainer.get_weights())
    close(results[1], results[0])
    cache = paddle.jit.sot.opcode_translator.executor.executor_cache.OpcodeExecutorCache()
    assert len(cache.cache[traced_loss.__code__][0]) == 1


def test_the_private_functions_do_what_we_need():
    model = kit.dot([3.0, 4.0])
    optimizer = kit.optimizer(model, "momentum", 0.1)
    assert _private.optimizer_parameters(optimizer)[0] is model.w
    assert _private.owned_scheduler(optimizer) is None
    _private.create_optimizer_slots(optimizer, [model.w])
    assert list(_private.optimizer_slots(optimizer, model.w)) == ["velocity"]
    _private.forget_optimizer_slots(optimizer)
    assert _private.optimizer_slots(optimizer, model.w) == {}
    assert _private.squared_norm(model.w).item() == 25
    state = _private.generator_state_to_plain(paddle.get_rng_state()[0])
    peek = _private.next_draw_on_cpu()
    before, first = peek(), paddle.rand([]).item()
    assert peek() == peek() != before
    paddle.set_rng_state([_private.generator_state_from_plain(state)])
    assert peek() == before
    assert paddle.rand([]).item() == first
    collate = _private.collate_function(DataLoader([0], batch_size=2))
    assert collate([1, 2]).tolist() == [1, 2]


@pytest.mark.parametrize("in_groups", [True, False])
@pytest.mark.parametrize(
    ("multipliers", "said"),
    [((1.0, 0.5), "The runs agree"), ((1.0, 1.0), "step 1: lr"), ((0.5, 1.0), "step 1: lr")],
)
def test_diff_sees_the_multiplier_of_a_rate(tmp_path, capsys, in_groups, multipliers, said):
    for name, each in (("a", (1.0, 0.5)), ("b", multipliers)):
        paddle.seed(0)
        options = () if in_groups else [paddle.ParamAttr(learning_rate=it) for it in each]
        model = paddle.nn.Linear(1, 1, *options)
        held = model.parameters()
        if in_groups:
            held = [{"params": [p], "learning_rate": it} for p, it in zip(held, each, strict=True)]
        optimizer, hooks = paddle.optimizer.SGD(0.1, held), [FingerprintHook()]
        trainer = Trainer(model, optimizer, mean_output, hooks=hooks, work_dir=tmp_path / name)
        trainer.fit(ones(2), max_epochs=1)
    main(["diff", str(tmp_path / "a"), str(tmp_path / "b")])
    assert capsys.readouterr().out.startswith(said)


def test_a_plateau_scheduler_inside_a_warm_up_is_refused():
    lr, model = paddle.optimizer.lr, paddle.nn.Linear(1, 1)
    rate = lr.LinearWarmup(lr.ReduceOnPlateau(0.1, patience=1), 2, 0, 0.1)
    optimizer = paddle.optimizer.SGD(rate, parameters=model.parameters())
    with pytest.raises(ConfigError, match="ReduceOnPlateau steps with a metric"):
        trainer = Trainer(model, optimizer, lambda model, x: model(x).mean())
        trainer.fit([np.ones((1, 1), "f4")], max_epochs=1)
