"""What modules do besides returning a loss: rates, schedulers, names and tuners."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from hookcore import HookcoreWarning, UnsupportedError
from hookcore.backends.torch.lightning import HookCallback
from hookcore.conformance._expect import close
from hookcore.conformance._fixtures import On
from hookcore.hooks import CheckpointHook, LrHook, ValLossHook

DATA = DataLoader(torch.ones(4), 1)


class Slope(pl.LightningModule):
    """Its gradient is 1, so each update takes the rate off `w`."""

    def __init__(self):
        super().__init__()
        self.w, self.lr = torch.nn.Parameter(torch.zeros((), dtype=torch.float64)), 1.0

    def training_step(self, batch):
        self.log("train_loss", self.w * 1, on_epoch=True)
        return self.w * 1

    def validation_step(self, batch):
        self.log("val_loss", self.w * 1)

    def configure_optimizers(self):
        return torch.optim.SGD([self.w], self.lr)


@pytest.fixture
def host(tmp_path):
    def make(*callbacks, epochs=1, **options):
        return pl.Trainer(
            max_epochs=epochs,
            callbacks=list(callbacks),
            accelerator="cpu",
            default_root_dir=tmp_path,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )

    return make


class InTheStep(Slope):
    def training_step(self, batch):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.5**self.global_step
        return self.w * 1


class AfterTheStep(Slope):
    def optimizer_step(self, epoch, index, optimizer, closure):
        optimizer.step(closure=closure)
        optimizer.param_groups[0]["lr"] *= 0.5


class Manual(Slope):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.w * 1)
        self.optimizers().step()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


@pytest.mark.parametrize("factor", [None, 3])
@pytest.mark.parametrize("kind", [InTheStep, AfterTheStep, Manual])
def test_a_rate_that_the_module_sets_is_reported_and_multiplied(host, kind, factor):
    module, rates = kind(), On(after_train_iter=lambda it: it.lr)
    hooks = [rates, LrHook(factor=lambda t: factor)] if factor else [rates]
    host(HookCallback(hooks)).fit(module, DATA)
    wanted = [(factor or 1) * 0.5**t for t in range(4)]
    assert (rates.seen, module.w.item()) == (wanted, -sum(wanted))


class OnPlateau(Slope):
    def __init__(self, **config):
        super().__init__()
        self.config = {"monitor": "val_loss", **config}

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **self.config}}


@pytest.mark.parametrize(
    ("when", "by_steps"),
    [
        ({}, False),
        ({"every_n_train_steps": 2}, False),
        ({"every_n_train_steps": 2}, True),
        ({"save_on_train_epoch_end": False}, False),
        ({"save_on_train_epoch_end": False}, True),
    ],
)
def test_a_plateau_scheduler_loses_no_step_in_a_resume(host, tmp_path, when, by_steps):
    def fit(folder, resume=None):
        module = OnPlateau(**{"interval": "step", "frequency": 2} if by_steps else {})
        callback, saver = (
            HookCallback(),
            pl.callbacks.ModelCheckpoint(folder, save_top_k=-1, **when),
        )
        trainer = host(callback, saver, epochs=3, val_check_interval=2 if by_steps else 1.0)
        trainer.fit(module, callback.wrap(DATA), DATA, ckpt_path=resume)
        return module.w.item()

    rates = [1, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16] if by_steps else [1, 1, 1, 1, 1 / 2, 1 / 2]
    ends = [fit(tmp_path / "a"), *(fit(tmp_path / "b", it) for it in (tmp_path / "a").iterdir())]
    assert ends[3:] and set(ends) == {-2 * sum(rates)}


def test_a_plateau_step_that_cannot_be_made_up_for_is_named(host, tmp_path):
    def fit(resume=None):
        callback = HookCallback()
        saver = pl.callbacks.ModelCheckpoint(
            tmp_path, "{step}", save_top_k=-1, every_n_train_steps=4
        )
        module = OnPlateau(monitor="train_loss")
        host(callback, saver, epochs=2).fit(module, callback.wrap(DATA), ckpt_path=resume)

    fit()
    with pytest.warns(HookcoreWarning, match="before train_loss was known"):
        fit(tmp_path / "step=4.ckpt")


def test_two_names_never_become_one(host):
    class Module(Slope):
        def training_step(self, batch):
            self.log_dict({"val_acc": 1.0, "train_acc": 2.0})
            return self.w * 1

        @torch.no_grad()
        def validation_step(self, batch):
            self.log_dict({"val_acc": 3.0, "train_acc": 4.0, "test_acc": 5.0, "acc": 6.0})
            return self.w * 1

        test_step = validation_step

    callback, module = HookCallback([ValLossHook(DATA, every=4, label="own")]), Module()
    (trainer := host(callback)).fit(module, DATA, DATA)
    trainer.test(module, DATA, verbose=False)
    wanted = {"train/val_acc": 1, "train/acc": 2, "val/acc": 3, "val/train_acc": 4}
    wanted |= {"val/test_acc": 5, "own/acc": 3, "test/acc": 5, "test/val_acc": 3}
    close({name: callback.trainer.metrics.latest(name) for name in wanted}, wanted)


def test_a_logged_weight_does_not_weigh_the_batch(host):
    class Module(Slope):
        def training_step(self, batch):
            self.log("weight", float(self.global_step))
            return self.w * 1

    host(callback := HookCallback()).fit(Module(), DATA)
    close(dict(callback.trainer.history), {"train/loss": [-1.5], "train/logged_weight": [1.5]})


def test_a_step_that_returns_nothing_is_no_update(host):
    class Module(Slope):
        def training_step(self, batch):
            return None if self.global_step == 1 else self.w * 1

    module, updates = Module(), On(after_train_iter=lambda it: it.updates)
    host(HookCallback([updates])).fit(module, DATA)
    assert (updates.seen, module.w.item()) == ([1, 1, 2, 3], -3)


def test_hooks_do_not_see_lightnings_range_test(host):
    callback = HookCallback([steps := On(after_train_iter=lambda it: it.step)])
    trainer, module, data = host(callback), Slope(), callback.wrap(DATA)
    pl.tuner.Tuner(trainer).lr_find(module, data, num_training=6, update_attr=False)
    trainer.fit(module, data)
    assert (steps.seen, module.w.item()) == ([1, 2, 3, 4], -4)


class Rows(Slope):
    """It notes the samples that it trains on."""

    def __init__(self):
        super().__init__()
        self.rows = []

    def training_step(self, batch):
        self.rows += batch.tolist()
        return self.w * 1


def test_a_module_that_asks_for_the_number_of_steps_resumes_exactly(host, tmp_path):
    class Scheduled(Rows):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 8
            return super().configure_optimizers()

    def fit(seed, resume=None):
        torch.manual_seed(seed)
        callback, module = HookCallback([CheckpointHook(1, keep=9)]), Scheduled()
        data = callback.wrap(DataLoader(range(8), 2, shuffle=True))
        host(callback, epochs=2).fit(module, data, ckpt_path=resume)
        return module.rows

    assert fit(0)[6:] == fit(1, tmp_path / "checkpoints/step-00000003.ckpt")


@pytest.mark.filterwarnings("ignore:You requested to overfit")
def test_overfit_batches_are_the_same_in_each_epoch(host):
    callback, module = HookCallback(), Rows()
    data = callback.wrap(DataLoader(range(80), 2, shuffle=True))
    host(callback, epochs=2, overfit_batches=2).fit(module, data)
    assert module.rows == [0, 1, 2, 3] * 2


@pytest.mark.parametrize("stated", [None, "b"])
def test_batches_from_several_loaders_weigh_what_they_do_in_lightning(host, stated):
    class Both(Slope):
        def training_step(self, batch):
            loss = self.w * 0 + batch["a"].mean()
            size = stated and len(batch[stated])
            self.log(
                "val_loss" if self.trainer.validating else "mean",
                loss,
                on_epoch=True,
                batch_size=size,
            )
            return loss

        validation_step = training_step

    def loaders():
        return {"a": DataLoader(torch.arange(5.0), 3), "b": DataLoader(torch.ones(10), 5)}

    callback = HookCallback()
    native = host(callback, num_sanity_val_steps=0)
    native.fit(Both(), loaders(), CombinedLoader(loaders(), "max_size_cycle"))
    wanted = (1 + 3.5) / 2 if stated else 2.0
    close(dict(callback.trainer.history)["train/loss"], [wanted])
    close(dict(callback.trainer.history)["val/loss"], [wanted])


def test_a_wrapped_loader_is_not_cycled(host):
    callback = HookCallback()
    with pytest.raises(UnsupportedError, match="beside a longer one"):
        host(callback).fit(Slope(), {"a": callback.wrap(DATA), "b": DataLoader(torch.ones(9))})


def test_a_look_at_the_wrapped_loader_changes_no_training(host):
    callback = HookCallback()

    class Curious(Rows):
        def train_dataloader(self):
            return callback.wrap(DataLoader(range(6), 2))

        def look(self, *_):
            for data in (self.train_dataloader(), self.trainer.train_dataloader):
                assert (len(data), len(data.dataset), data.batch_size) == (3, 6, 2)
                assert next(iter(data)).tolist() == [0, 1]

        on_train_start = on_train_batch_end = on_train_epoch_end = look

    module = Curious()
    assert len(list(module.train_dataloader())) == 3
    host(callback, epochs=2).fit(module)
    assert module.rows == [*range(6)] * 2
