"""accelerate through `drive`, against accelerate's own plain loop."""

import os

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from hookcore import ConfigError
from hookcore.backends.torch import Trainer
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import Crash, On, at_step, crash_after
from hookcore.conformance._ranks import on_ranks
from hookcore.hooks import BackwardHook, CheckpointHook

EPOCHS = 3


class Noisy(Dataset):
    """It draws from the generator that dropout draws from, and from one of its own."""

    def __init__(self, count, noise=0.1):
        self.x = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
        self.noise, self.own, self.reads = noise, torch.Generator().manual_seed(1), 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, at):
        self.reads += 1
        return self.x[at] + self.noise * (torch.randn(4) + torch.randn(4, generator=self.own))


class Stream(IterableDataset):
    def __init__(self, count):
        self.x = Noisy(count).x

    def __iter__(self):
        return (it + 0.1 * torch.randn(4) for it in self.x)


class PlainStream(Stream):
    def __iter__(self):
        return iter(self.x)


def forget_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    forget_accelerate()


def loss_of(model, x):
    return (model(x) - x[:, :1]).square().mean()


class Job:
    def __init__(self, steps=2, precision="no", data=Noisy, count=14, prepare=True, **options):
        forget_accelerate()
        torch.manual_seed(0)
        config = DataLoaderConfiguration(**options.pop("config", {}))
        self.accelerator = accelerator = Accelerator(
            cpu=True,
            gradient_accumulation_steps=steps,
            mixed_precision="no" if precision == "fp16" else precision,
            dataloader_config=config,
        )
        if precision == "fp16":  # accelerate makes no scaler for a CPU. This one overflows at times
            accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**124, 4.0, 2.0**-3, 1)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        self.loader = DataLoader(
            data(count), 2, shuffle=data not in (Stream, PlainStream), **options
        )
        self.root, self.updates = model, 0
        self.model, self.optimizer, self.scheduler = accelerator.prepare(
            model, optimizer, scheduler
        )
        self.loader = accelerator.prepare(self.loader) if prepare else self.loader
        torch.manual_seed(1 + accelerator.process_index)

    def step(self, batch, before_update=bool):
        with self.accelerator.accumulate(self.model):
            self.accelerator.backward(loss := 10 * loss_of(self.model, batch))
            before_update()
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        self.updates += self.accelerator.sync_gradients and not self.optimizer.step_was_skipped
        return loss

    def weights(self):
        return {name: it.numpy().copy() for name, it in self.root.state_dict().items()}

    def plain(self):
        for _ in range(EPOCHS):
            for batch in self.loader:
                self.step(batch)
        return self

    def driven(self, *hooks, work_dir=None, shows=False):
        hooks = [*hooks, *[CheckpointHook(1)] * bool(work_dir)]
        self.trainer = Trainer(self.model, self.optimizer, None, hooks=hooks, work_dir=work_dir)
        options = {"train_data": self.loader, "max_epochs": EPOCHS, "before_update": shows}
        with self.trainer.drive(**options) as run:
            while run.begin_epoch():
                while batches := run.next_iter():
                    for batch in batches:
                        run.record(self.step(batch, run.before_update if shows else bool))
                    run.end_iter()
                run.end_epoch()
        return self


def check_resumes(folder, wanted, failures, *hooks, **options):
    """One run, which fails after each of the steps in `failures`."""
    for step in failures:
        with pytest.raises(Crash):
            Job(**options).driven(*hooks, crash_after(step), work_dir=folder)
    job = Job(**options).driven(*hooks, work_dir=folder)
    assert job.trainer.resume_step == failures[-1]
    equal(job.weights(), wanted.weights())
    return job


CASES = {
    "no accumulation": {"steps": 1},
    "a short last update": {},
    "whole updates": {"steps": 3, "count": 12},
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16"},
    "a stream": {"data": Stream},
    "a seedable sampler": {"config": {"use_seedable_sampler": True}},
    "a stateful loader": {"config": {"use_stateful_dataloader": True}},
    "workers": {"num_workers": 1},
}


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_has_the_plain_loops_weights(case, tmp_path):
    plain = Job(**CASES[case]).plain()
    steps = [2, 5] if case == "workers" else [1, 2, 3, 4, 5]
    job = check_resumes(tmp_path, plain, steps, **CASES[case])
    assert job.trainer.updates == plain.updates
    assert (job.trainer.step > plain.updates) == (case == "fp16")


def test_an_iteration_is_an_update():
    def look(trainer):
        return len(trainer.batches), trainer.total_iters, trainer.data_exhausted()

    seen = On(after_train_iter=look)
    job = Job().driven(seen)
    assert seen.seen == [(2, 12, False)] * 3 + [(1, 12, True), *seen.seen[4:]]
    assert (job.trainer.step, job.trainer.metrics.samples()) == (12, 14 * EPOCHS)
    equal(job.weights(), Job().plain().weights())


def quiet(count):
    return Noisy(count, noise=0)


@pytest.mark.parametrize("count", [14, 16, 18])
def test_whole_windows(count, tmp_path, monkeypatch):
    monkeypatch.setattr(Noisy, "__getitem__", lambda self, at: self.x[at])
    options = {"steps": 3, "count": count}
    plain = Job(**options).plain()
    check_resumes(tmp_path, plain, [2, 3], BackwardHook(accumulate=3), **options)


def test_a_hook_that_looks_ahead_moves_no_update():
    look = On(before_train_iter=lambda it: it.data_exhausted())
    equal(Job(data=PlainStream).driven(look).weights(), Job(data=PlainStream).plain().weights())


def test_persistent_workers_resume(tmp_path):
    options = {"num_workers": 1, "persistent_workers": True}
    check_resumes(tmp_path, Job(**options).driven(), [6], **options)
    equal(*(it(Job(data=quiet, **options)).weights() for it in (Job.driven, Job.plain)))


def test_a_resume_reads_few_samples_again(tmp_path):
    with pytest.raises(Crash):
        Job(count=80).driven(crash_after(58), work_dir=tmp_path)
    job = Job(count=80)
    reads = On(before_run=lambda _: job.loader.dataset.reads)
    job.driven(reads, work_dir=tmp_path)
    assert job.loader.dataset.reads - reads.seen[0] < 40


def test_the_same_objects_go_on_after_an_error_within_an_update(tmp_path):
    job = Job()
    step = job.step

    def fail_once(batch, before_update):
        loss = step(batch, before_update)
        if job.trainer.step == 2:
            job.step = step
            raise Crash
        return loss

    job.step = fail_once
    with pytest.raises(Crash):
        job.driven(work_dir=tmp_path)
    equal(job.driven(work_dir=tmp_path).weights(), Job().plain().weights())


def test_an_excluded_iteration_is_a_whole_update():
    sizes = On(after_train_iter=lambda it: len(it.batches))
    Job().driven(at_step(1, lambda it: it.exclude_iteration(0, 1)), sizes)
    assert sizes.seen[:4] == [2, 2, 1, 2]


def test_hooks_see_whole_and_unscaled_gradients():
    plain, scaled = (On(before_update=lambda it: it.grad_norm()) for _ in range(2))
    Job().driven(plain, shows=True)
    job = Job(precision="fp16")
    job.accelerator.scaler.load_state_dict(
        job.accelerator.scaler.state_dict() | {"scale": 1024.0, "growth_interval": 99}
    )
    job.driven(scaled, shows=True)
    assert len(plain.seen) == 12 and scaled.seen == plain.seen


def test_what_would_save_within_an_update_is_refused_at_once():
    for options, hooks in [({"prepare": False}, []), ({"steps": 3}, [BackwardHook(accumulate=2)])]:
        job = Job(**options)
        with pytest.raises(ConfigError, match="sync_gradients"):
            job.driven(*hooks)
        assert job.trainer.step == 0
    job = Job()
    trainer = Trainer(job.model, job.optimizer, None)
    with pytest.raises(ConfigError, match="sync_gradients"), trainer.drive() as run:
        run.begin_epoch()
        run.begin_iter(batch := next(iter(job.loader)))
        run.end_iter(job.step(batch))


def test_an_unprepared_loader(tmp_path):
    options = {"prepare": False, "count": 16}
    check_resumes(tmp_path, Job(**options).plain(), [3], **options)


def test_fit_takes_prepared_loaders(tmp_path):
    def fit(*hooks):
        job = Job(steps=1)
        hooks = [*hooks, CheckpointHook(1)]
        trainer = Trainer(job.model, job.optimizer, loss_of, hooks=hooks, work_dir=tmp_path)
        trainer.fit(job.loader, job.accelerator.prepare(DataLoader(Noisy(5), 2)), max_epochs=2)
        return job.weights()

    with pytest.raises(Crash):
        fit(crash_after(10))
    plain = Job(steps=1)
    for batch in (it for _ in range(2) for it in plain.loader):
        plain.optimizer.zero_grad()
        loss_of(plain.model, batch).backward()
        plain.optimizer.step()
    equal(fit(), plain.weights())


def on_one_rank(kit, rank, folder):
    Trainer(nn.Linear(1, 1), None, None)  # joins the other rank
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2")
    try:
        for at, options in enumerate([{"count": 26}, {"count": 26, "data": PlainStream}]):
            plain = Job(**options).plain()
            job = check_resumes(folder / str(at), plain, [3, 4, 6], **options)
            assert job.accelerator.num_processes == 2 and job.trainer.updates == plain.updates
        check_resumes(folder / "noisy", Job(data=Stream).driven(), [1, 3], data=Stream)
        job, x = Job(), Noisy(5).x
        loader = job.accelerator.prepare(DataLoader(x, 2))
        found = Trainer(job.model, None, loss_of).evaluate(loader)["val/loss"]
        close(found, loss_of(job.root.eval(), x).item(), "the loss without repeated samples")
        forget_accelerate()
        accelerator, model = Accelerator(), nn.Linear(4, 1)
        if accelerator.num_processes == 1:  # as on CPUs without cpu=True
            trainer = Trainer(model, torch.optim.SGD(model.parameters(), 0.1), loss_of)
            trainer.fit(accelerator.prepare(DataLoader(Noisy(8).x, 2)), max_epochs=1)
            assert trainer.metrics.samples() == 8
    finally:
        del os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]
        forget_accelerate()


def test_two_processes(any_kit, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(os.path.dirname(__file__))
    on_ranks(any_kit, __import__("test_accelerate").on_one_rank, tmp_path)
