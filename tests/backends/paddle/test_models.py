"""Paddle's schedulers, wrapping optimizers and compiler, against a plain loop."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.optimizer import lr

from hookcore.backends.paddle import Trainer
from hookcore.conformance._fixtures import On, at_step
from hookcore.hooks import BackwardHook, LayerStatsHook, LrHook, ModelEmaHook

ONES = [np.ones((2, 1), "f4")] * 4


def line():
    return nn.Linear(1, 1, nn.initializer.Constant(1.0), bias_attr=False)


def mean_output(model, x):
    return model(x).mean()


def square(model, x):
    return (model(x) ** 2).mean()


class Halving(lr.LRScheduler):
    def __init__(self):
        self.rate = 0.2
        super().__init__(0.1)

    def get_lr(self):
        self.rate /= 2
        return self.rate


def scheduled(make):
    return lambda held: (paddle.optimizer.SGD(rate := make(), held), rate)


def lookahead(held):
    inner = paddle.optimizer.Momentum(0.1, parameters=held)
    return paddle.incubate.LookAhead(inner, alpha=0.5, k=3), None


CASES = {
    "restarts": scheduled(lambda: lr.CosineAnnealingWarmRestarts(0.1, T_0=3, T_mult=2)),
    "homemade": scheduled(Halving),
    "warmed": scheduled(lambda: lr.LinearWarmup(Halving(), 3, 0.0, 0.1)),
    "lookahead": lookahead,
    "lbfgs": lambda held: (paddle.optimizer.LBFGS(0.1, max_iter=2, parameters=held), None),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_is_the_plain_loop(case, tmp_path):
    for limit in (4, 5, 12):
        optimizer, _ = CASES[case]((model := line()).parameters())
        Trainer(model, optimizer, square, work_dir=tmp_path).fit(ONES, max_iters=limit)
    optimizer, scheduler = CASES[case]((wanted := line()).parameters())

    def closure():
        optimizer.clear_grad()
        (loss := square(wanted, paddle.to_tensor(ONES[0]))).backward()
        return loss

    for _ in range(12):
        closure()
        optimizer.step(closure) if case == "lbfgs" else optimizer.step()
        if scheduler:
            scheduler.step()
    assert model.weight.item() == wanted.weight.item() != 1


def test_a_factor_reaches_the_wrapped_optimizer():
    optimizer, _ = lookahead((model := line()).parameters())
    trainer = Trainer(model, optimizer, mean_output, hooks=[LrHook(factor=lambda t: 0.5)])
    trainer.fit(ONES, max_iters=1)
    assert (trainer.lr, model.weight.item()) == pytest.approx((0.05, 0.95))


@pytest.mark.parametrize("kind", ["SGD", "Momentum", "Adam", "AdamW"])
def test_other_settings_are_named(kind, tmp_path, caplog):
    def fit(decay, limit):
        optimizer = getattr(paddle.optimizer, kind)(
            parameters=(model := line()).parameters(), weight_decay=decay
        )
        Trainer(model, optimizer, mean_output, work_dir=tmp_path).fit(ONES, max_iters=limit)

    fit(0.25, 1)
    fit(0.5, 2)
    assert "weight_decay was 0.25 and is 0.5" in caplog.text


def test_a_compiled_loss_follows_thawing_and_values():
    def loss_fn(model, x, values):
        total = model[0](x)
        for layer in model[1:]:  # Paddle leaves a small graph uncompiled
            total = total + layer(x)
        return total.mean() * values["scale"]

    model = nn.LayerList([line() for _ in range(14)])
    model[0].weight.stop_gradient = True
    thaw = at_step(4, lambda _: setattr(model[0].weight, "stop_gradient", False))
    anneal = On(before_train_iter=lambda it: it.set_value("scale", it.inner_iter))
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())
    Trainer(model, optimizer, loss_fn, hooks=[thaw, anneal], compile=True).fit(ONES, max_epochs=2)
    assert [it.weight.item() for it in model[:2]] == pytest.approx([0.4, -0.2], abs=1e-6)


def test_a_model_that_manages_its_modes_is_asked_to():
    class Detector(nn.Sequential):
        def train(self):
            super().train()
            self[0].training = False

    model = Detector(nn.Dropout(), line(), nn.Dropout())
    modes = On(after_train_iter=lambda _: [model[0].training, model[2].training])
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())
    Trainer(model, optimizer, mean_output, hooks=[modes]).fit(ONES[:1], ONES, max_epochs=2)
    assert modes.seen == [[False, True]] * 2


def test_a_part_in_evaluation_mode_stays_wholly_so():
    model = nn.Sequential(nn.Sequential(line(), nn.BatchNorm1D(1), nn.Dropout()), nn.Dropout())
    model[0].eval()
    modes = On(after_train_iter=lambda _: [it.training for it in (*model[0], model[1])])
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())
    Trainer(model, optimizer, mean_output, hooks=[modes]).fit(ONES[:1], ONES, max_epochs=2)
    assert modes.seen == [[False, False, False, True]] * 2


def test_a_buffer_that_appears_and_grows_is_resumed(tmp_path):
    class Remembering(nn.Layer):
        def __init__(self):
            super().__init__()
            self.line = line()

        def forward(self, x):
            earlier = [self.seen] if hasattr(self, "seen") else []
            self.register_buffer("seen", paddle.concat([*earlier, self.line.weight.detach()[0]]))
            return self.line(x)

    for limit in (2, 3):
        optimizer = paddle.optimizer.SGD(0.1, (model := Remembering()).parameters())
        trainer = Trainer(model, optimizer, mean_output, hooks=[ModelEmaHook()], work_dir=tmp_path)
        trainer.fit(ONES, max_iters=limit)
    assert model.seen.tolist() == pytest.approx([1, 0.9, 0.8])


@pytest.mark.parametrize(
    "options",
    [{}, {"micro_batch": 1}, {"skip_nonfinite": True}, {"clip_norm": 0.35}],
)
def test_sparse_gradients_are_accumulated_measured_and_clipped(options):
    model = nn.Embedding(4, 1, sparse=True, weight_attr=nn.initializer.Constant(0.0))
    optimizer = paddle.optimizer.SGD(1.0, parameters=model.parameters())
    hooks = [BackwardHook(accumulate=2, **options), LayerStatsHook(every=1)]
    trainer = Trainer(model, optimizer, mean_output, hooks=hooks)
    # The rows' shares are 2/11, 3/11 and 6/11, whose norm is 7/11.
    trainer.fit([np.array([0, 1, 2, 2, 2, 2]), np.array([0, 1, 1, 2, 2])], max_epochs=1)
    shares = np.array([2, 3, 6, 0]) / (7 / 0.35 if "clip_norm" in options else 11)
    np.testing.assert_allclose(model.weight.numpy()[:, 0], -shares, rtol=1e-5)
    assert trainer.metrics.latest("grad_norm/weight") == pytest.approx(7 / 11)
