"""Two processes train, evaluate and resume as one would."""

from pathlib import Path
from typing import Any

import numpy as np

from hookcore import (
    ArrayLoader,
    BaseTrainer,
    ConfigError,
    PerRank,
    UnsupportedError,
    schedules,
)
from hookcore.conformance._expect import close, equal, raises, warns
from hookcore.conformance._fixtures import (
    On,
    Stream,
    dot_trainer,
    mlp_trainer,
    ones,
    rows,
    samples,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._replay import check_data_resumes
from hookcore.conformance._scenario import about
from hookcore.conformance.scenarios.hook_contract.resume import Counter, check_every_boundary
from hookcore.conformance.scenarios.own_loop.custom_steps import gan_trainer
from hookcore.conformance.scenarios.own_loop.loaders import Samples
from hookcore.conformance.scenarios.own_loop.updates import token_batch, token_loss
from hookcore.hooks import BackwardHook, LrHook, ModelEmaHook


def _train(kit: Kit, rank: int, count: int, batch_size: int) -> Any:
    hooks = BackwardHook(accumulate=2, clip_norm=0.5), LrHook(factor=schedules.linear())
    trainer = mlp_trainer(kit, *hooks, kind="momentum")
    val_data = ArrayLoader(samples(7, seed=2), 3)
    before = trainer.evaluate(val_data), np.concatenate(trainer.predict(val_data))
    train_data = ArrayLoader(samples(count), batch_size, shuffle=True)
    return before, trainer.fit(train_data, val_data, max_epochs=2), trainer.get_weights()


@about("update")
def training_matches_one_process_on_the_combined_batch(kit: Kit, folder: Path) -> None:
    for count in (27, 25):  # the last batch gives the ranks 2 and 1 samples; then it has only 1
        first, second = on_ranks(kit, _train, count, 4)
        before, history, weights = _train(kit, 0, count, 8)
        equal(second, first, "rank 1's results")
        equal(first[0], before, "the evaluation and the predictions")
        close(first[2], weights, "the weights")
        close(first[1], history, "the history")


def _train_on_tokens(kit: Kit, rank: int) -> Any:
    trainer = dot_trainer(kit, loss_fn=token_loss, lr=1.0, w=[1.0])
    batch = token_batch(3, 8) if rank else token_batch(1, 2)
    # One row for each token, so that it is right where one call sees both ranks' batches.
    batch = {"x": batch["x"].repeat(batch["tokens"][0], 0), "tokens": np.ones(batch["tokens"])}
    return [*trainer.fit([batch], max_epochs=1)["train/loss"], w_of(trainer)]


@about("update")
def weights_hold_across_ranks(kit: Kit, folder: Path) -> None:
    close(on_ranks(kit, _train_on_tokens), [[2.6, 1 - 2.6]] * 2, "the loss and w")


def _train_a_part(kit: Kit, rank: int) -> Any:
    def loss_fn(model: Any, x: Any) -> Any:
        return {"loss": model.used(x).mean(), "aside": model.unused(x)}

    model = kit.group(used=kit.dot([0.0]), unused=kit.dot([5.0]))
    trainer = kit.trainer(model, kit.optimizer(model, "sgd", 1.0), loss_fn)
    trainer.fit(rows(*[2.0 * rank] * 3), max_epochs=1)
    return trainer.get_weights()


@about("update")
def a_parameter_that_the_loss_does_not_use(kit: Kit, folder: Path) -> None:
    wanted = {"used.w": np.array([-3], "f4"), "unused.w": np.array([5], "f4")}
    equal(on_ranks(kit, _train_a_part), [wanted] * 2)


def _read_loaders(kit: Kit, rank: int, distributed: bool) -> Any:
    loader = kit.distributed_loader if distributed else kit.loader
    seen = On(after_iter=lambda it: (it.mode, it.to_numpy(it.batch)[:, 0].tolist()))
    trainer = dot_trainer(kit, seen, lr=0.0, w=[1.0], seed=0)
    data = loader(Samples(12), 2, shuffle=True), loader(Samples(7), 2)
    try:
        history = trainer.fit(*data, max_epochs=1)
    except ConfigError as error:
        if distributed or "same batch" not in str(error):
            raise
        raise UnsupportedError(str(error)) from error
    ids = [
        [it for own, batch in seen.seen if own == mode for it in batch] for mode in ("train", "val")
    ]
    return ids, history["val/loss"]


def _check_each_sample_once(kit: Kit, distributed: bool) -> None:
    (first, loss), (second, _) = on_ranks(kit, _read_loaders, distributed)
    equal(sorted(first[0] + second[0]), list(range(12)), "the training samples")
    equal([sorted(first[1] + second[1]), loss], [list(range(7)), [3.0]], "the evaluation")


@about("data")
def a_native_loader_is_divided(kit: Kit, folder: Path) -> None:
    _check_each_sample_once(kit, False)


@about("data")
def a_distributed_samplers_padding_is_not_evaluated(kit: Kit, folder: Path) -> None:
    _check_each_sample_once(kit, True)


def _read_copies(kit: Kit, rank: int) -> Any:
    with raises(ConfigError, "same batch", "PerRank"):
        dot_trainer(kit).fit(Stream(ones(4)), max_epochs=1)
    seen = On(after_train_iter=lambda trainer: trainer.to_numpy(trainer.batch).item())
    dot_trainer(kit, seen).fit(rows(1, 2, 3, 4), max_epochs=1)
    dot_trainer(kit, seen).fit(PerRank(Stream(rows(7))), max_epochs=1)
    return seen.seen


@about("data")
def copies_of_the_data_are_divided_or_refused(kit: Kit, folder: Path) -> None:
    equal(on_ranks(kit, _read_copies), [[1, 3, 7], [2, 4, 7]])


def _resume(kit: Kit, rank: int, folder: Path) -> None:
    check_every_boundary(kit, folder, world_size=2)


@about("update")
def resume_from_every_boundary(kit: Kit, folder: Path) -> None:
    on_ranks(kit, _resume, folder)


def _resume_loaders(kit: Kit, rank: int, folder: Path) -> Any:
    def native() -> Any:
        return kit.distributed_loader(Samples(8, noisy=kit.loader_is_seeded), 2, shuffle=True)

    check_data_resumes(
        kit, folder / "arrays", lambda: ArrayLoader(rows(1)[0].repeat(5, 0).cumsum(0), 2)
    )
    check_data_resumes(kit, folder / "stream", lambda: Stream(rows(rank, rank + 2)))
    return check_data_resumes(kit, folder / "native", native)


@about("data")
def loaders_resume_rank_by_rank(kit: Kit, folder: Path) -> None:
    first, second = on_ranks(kit, _resume_loaders, folder)
    equal(sorted(map(int, first[4:] + second[4:])), list(range(8)), "the second epoch's samples")


def _go_on(kit: Kit, rank: int, folder: Path, batch_size: int, steps: int, warnings: Any) -> Any:
    trainer = mlp_trainer(kit, ModelEmaHook(0.9), Counter(), work_dir=folder)
    data = ArrayLoader(samples(48), batch_size, shuffle=True)
    with warns(*warnings):
        history = trainer.fit(data, ArrayLoader(samples(4), 4), max_iters=steps)
    return trainer.get_weights(), history["val/loss"][-1]


@about("data", "checkpoints")
def resume_at_another_world_size(kit: Kit, folder: Path) -> None:
    weights, loss = _go_on(kit, 0, folder / "unbroken", 8, 6, [])
    _go_on(kit, 0, folder / "moved", 8, 2, [])
    on_ranks(kit, _go_on, folder / "moved", 4, 4, ["world size was 1 and is 2"])
    found = _go_on(kit, 0, folder / "moved", 8, 6, ["world size was 2 and is 1"])
    close(found[0], weights, "the weights, which depend on the optimizer's state", tolerance=1e-5)
    close(found[1], loss, "the average's loss", tolerance=1e-5)


class _OnlyOnMain(Counter):
    def after_train_iter(self, trainer: BaseTrainer) -> None:
        if trainer.is_main:
            for name in dir(trainer):
                if not name.startswith("_"):
                    getattr(trainer, name)
            loss = trainer.metrics.latest("train/loss")
            self.count += loss <= 0 and not self.end_of_epoch(trainer)


def _read_on_main(kit: Kit, rank: int, folder: Path) -> int:
    for steps in (2, 4):
        hook = _OnlyOnMain()
        dot_trainer(kit, hook, work_dir=folder).fit(Stream(rows(*[rank + 1] * 4)), max_iters=steps)
    return hook.count


@about("data")
def reading_never_communicates(kit: Kit, folder: Path) -> None:
    equal(on_ranks(kit, _read_on_main, folder), [3, 0], "each rank's own state")


def _train_gan(kit: Kit, rank: int, folder: Path) -> Any:
    trainer = gan_trainer(kit, folder)
    return trainer.fit(ArrayLoader(samples(16), 4), max_epochs=2), trainer.get_weights()


@about("update")
def several_optimizers_stay_in_step(kit: Kit, folder: Path) -> None:
    first, second = on_ranks(kit, _train_gan, folder)
    equal(second, first, "rank 1's history and weights")
