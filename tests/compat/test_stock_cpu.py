"""cpu's stock hooks, with their imports changed, and the dialect's classes of the same names."""

import itertools

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

from hookcore import ConfigError, hooks
from hookcore.compat import cpu

SYSTEM = "cpu"
pytestmark = [
    pytest.mark.xdist_group("stock"),
    pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler"),
]


def test_checkpoints(stock, train, names, tmp_path):
    run = train(stock.CheckpointHook(2, max_to_keep=2), epochs=5)
    folder = tmp_path / "checkpoints"
    assert names(folder, "*.pth") == ["epoch_3.pth", "epoch_4.pth", "latest.pth"]
    assert torch.load(folder / "latest.pth")["epoch"] == 4
    run.trainer.load_weights(folder / "epoch_3.pth")
    assert run.model.w.item() == pytest.approx(-1.6)


def test_a_named_checkpoint_is_not_pruned(train, tmp_path):
    class Best(cpu.HookBase):
        def after_epoch(self):
            if self.trainer.epoch == 0:
                self.trainer.save_checkpoint("best.pth")

    run = train(Best(), hooks.CheckpointHook("1 epoch", keep=2), epochs=5)
    assert run.trainer.checkpoint_steps() == [16, 20]
    assert torch.load(tmp_path / "checkpoints/best.pth")["model"]["w"].item() == pytest.approx(-0.4)


def test_rates(stock, train):
    run = train(stock.LRUpdateHook(), scheduler="halving", epochs=3, values=[1])
    assert run.rates == [0.1, 0.05, 0.025]
    resumed = train(stock.LRUpdateHook(), scheduler="halving", epochs=4, values=[1])
    assert resumed.rates == [0.0125]


@pytest.mark.parametrize("scheduler", [None, "halving"])
def test_a_scheduler_that_was_not_handed_over(stock, train, scheduler):
    with pytest.raises(ConfigError, match='by="manual"'):
        train(stock.LRUpdateHook(), scheduler=scheduler, by="epoch")


def test_evaluation_and_a_plateau(stock, train):
    evaluation = stock.EvalHook(1, lambda: {"Eval Metric": 1.0})
    run = train(
        stock.LRUpdateHook(),
        evaluation,
        scheduler=lambda it: ReduceLROnPlateau(it, factor=0.5, patience=2),
        epochs=8,
        values=[1],
    )
    assert run.rates == [0.1] * 4 + [0.05] * 3 + [0.025]


def test_logger(stock, train, scalars, tmp_path):
    train(stock.LoggerHook(2, str(tmp_path / "board")), epochs=1)
    is_ours = stock is cpu  # whose mean is since the last report, and not over a window
    wanted = [-0.05, -0.25 if is_ours else -0.15]
    assert scalars(tmp_path / "board", "total_loss", "train/loss") == wanted


def test_sampler(stock, train):
    told = []

    class Sampler(torch.utils.data.SequentialSampler):
        set_epoch = told.append

    data = torch.utils.data.DataLoader(torch.ones(2), sampler=Sampler(range(2)))
    train(stock.DistributedHook(), data=data, default_hooks=False)
    assert told == [0, 1]


@pytest.mark.parametrize("mode", ["fix", "factor", "auto"])
def test_the_warm_up_is_cpus(theirs, mode):
    def rates(kind, by_epoch, warms_by_epoch, length):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
        scheduler = kind(
            StepLR(optimizer, 1, 0.7), by_epoch, 3, length, warms_by_epoch, mode, 0.01, 0.2
        )
        for step in range(15):
            yield optimizer.param_groups[0]["lr"]
            scheduler.iter_update()
            if step % 3 == 2:
                scheduler.epoch_update()

    for units, length in itertools.product([(1, 1), (1, 0), (0, 0)], [0, 1, 2, 3, 4, 6]):
        wanted = list(rates(theirs("cpu").LRWarmupScheduler, *units, length))
        assert list(rates(cpu.LRWarmupScheduler, *units, length)) == pytest.approx(wanted)


def test_a_method_can_be_overridden(train):
    class Mine(cpu.EvalHook):
        def _do_eval(self):
            super()._do_eval()
            self.log(twice=2 * self.metric_storage["score"].latest)

    metrics = train(Mine(2, lambda: {"score": 3}), epochs=3).trainer.metrics
    assert metrics.latest("twice") == 6
