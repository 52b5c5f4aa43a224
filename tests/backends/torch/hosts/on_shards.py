"""One of two processes with a sharded model: `python on_shards.py FOLDER KIND`."""

import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import lightning
import pytest
import torch
from jobs import VAL, LightningJob, Net, TransformersJob
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from hookcore import HookcoreWarning, UnsupportedError
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import On, at_step
from hookcore.hooks import EvalHook, LrHook, MetricHook, ModelEmaHook, SafetensorsHook

FOLDER, KIND = Path(sys.argv[1]), sys.argv[2]
EVEN_VAL = VAL[:6]


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def weights_of(run):
    return {name: whole(it).numpy() for name, it in run.net.named_parameters()}


def gradient_norm(run):
    return torch.cat([whole(it.grad).flatten() for it in run.net.parameters()]).norm().item()


class ByHand(lightning.Callback):
    """What `ModelEmaHook(0.5)` should have, and the loss that it should be given."""

    def __init__(self):
        self.run, self.losses, self.norms = None, [], []

    def on_train_start(self, *_):
        self.average = weights_of(self.run)

    def on_before_optimizer_step(self, *_):
        self.norms.append(gradient_norm(self.run))

    def on_train_batch_end(self, *_):
        self.average = {k: (it + weights_of(self.run)[k]) / 2 for k, it in self.average.items()}

    def on_train_epoch_end(self, *_):
        net = Net()
        net.load_state_dict({name: torch.tensor(it) for name, it in self.average.items()})
        self.losses.append(net(**next(iter(DataLoader(EVEN_VAL, 6))))["loss"].item())


def model_parallel(layout, *, one_file):
    def job(name, hooks, **options):
        sizes = (2, 1) if layout == "fully_shard" else (1, 2)
        run = LightningJob(
            FOLDER / f"{layout}-{one_file}-{name}",
            hooks,
            strategy=ModelParallelStrategy(*sizes, save_distributed_checkpoint=not one_file),
            plugins=[TorchElasticEnvironment()],
            devices=2,
            epochs=3,
            val=EVEN_VAL,
            **options,
        )

        def configure_model():
            mesh, layers = run.module.device_mesh, run.net.layers
            if layout == "fully_shard":
                for at in (0, 3):
                    fully_shard(layers[at], mesh=mesh["data_parallel"])
            else:
                plan = {"0": ColwiseParallel(), "3": RowwiseParallel()}
                parallelize_module(layers, mesh["tensor_parallel"], plan)

        def configure_optimizers():
            optimizer = torch.optim.AdamW(run.net.parameters(), 0.05)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        kind = type(run.module)
        kind.configure_model = staticmethod(configure_model)
        kind.configure_optimizers = staticmethod(configure_optimizers)
        return run

    def hooks():
        return [
            ModelEmaHook(0.5),
            On(before_update=lambda it: it.grad_norm()),
            MetricHook(len, "labels", name="count"),
            at_step(4, lambda it: it.request_checkpoint()),
        ]

    by_hand = ByHand()
    by_hand.run = alone = job("alone", None, callbacks=[by_hand])
    alone.fit()
    run = job("unbroken", first := hooks(), wrap=False).fit()
    equal(weights_of(run), weights_of(alone), "the weights")
    close(run.trainer.history["val/loss"], by_hand.losses, "the average's losses")
    close(first[1].seen, by_hand.norms, "the gradients' norms")
    equal(run.trainer.history["val/count"], [6.0] * 3, "the evaluated samples")

    data = {"shuffle": True}
    run = job("saved", first := hooks(), **data).fit()
    resumed = job("resumed", second := hooks(), **data).fit(run.checkpoints()[4])
    equal(weights_of(resumed), weights_of(run), "the resumed weights")
    equal(resumed.trainer.history["val/loss"], run.trainer.history["val/loss"], "their losses")
    equal(
        *({k: whole(it).numpy() for k, it in own[0].weights().items()} for own in (first, second))
    )


def without_weights(job, **as_alone):
    """Hooks that need no weights work, and the others are refused by name before any step."""

    def hooks():
        return [
            EvalHook(2),
            LrHook(factor=lambda step: 1.0 if step < 4 else 0.0),
            On(after_train_iter=lambda it: (it.step, it.updates, it.lr)),
            at_step(2, lambda it: it.request_checkpoint()),
        ]

    def losses(run):
        history = run.trainer.history
        return dict(zip(history.steps["val/loss"], history["val/loss"], strict=True))

    run = job("unbroken", first := hooks()).fit()
    equal([it[:2] for it in first[2].seen], [(it, it) for it in range(1, 7)], "the steps")
    found, alone = losses(run), job("alone", None, epochs=1).fit()
    torch.distributed.all_reduce(total := torch.tensor(alone.evaluate()))
    watched = job("watched", hooks(), epochs=1, **as_alone).fit()
    close(losses(watched)[3], total.item() / 2, "the loss of the host alone")
    assert found[2] != found[4] == found[6], "a factor of 0 stops the training"
    resumed = job("resumed", hooks()).fit(run.checkpoints()[2])
    equal(losses(resumed), found, "the resumed losses")
    for hook in (ModelEmaHook(0.5), SafetensorsHook(), On(before_update=print)):
        with pytest.raises(UnsupportedError, match=f"{hook.name}.* sharded"):
            job("refused", [hook, steps := On(before_train_iter=lambda it: it.step)]).fit()
        assert not steps.seen


def deepspeed_in_lightning(name, hooks, **options):
    class OnCpus(DeepSpeedStrategy):
        """Lightning offers DeepSpeed on GPUs only, so this passes over its checks."""

        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            with patch("lightning.pytorch.strategies.deepspeed._validate_device_index_selection"):
                super(DeepSpeedStrategy, self).setup_environment()

    config = {"zero_optimization": {"stage": 2}, "zero_allow_untested_optimizer": True}
    strategy = OnCpus(config=config, logging_batch_size_per_gpu=4)
    plugins = [TorchElasticEnvironment()]
    return LightningJob(
        FOLDER / f"lightning-{name}",
        hooks,
        strategy=strategy,
        plugins=plugins,
        devices=2,
        val=EVEN_VAL,
        **options,
    )


def deepspeed_in_transformers(name, hooks, **options):
    config = {
        "zero_optimization": {"stage": int(KIND[-1])},
        "zero_allow_untested_optimizer": True,
        **dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu"], "auto"),
    }
    options |= {"learning_rate": 0.05, "lr_scheduler_type": "constant"}  # it makes the optimizer
    return TransformersJob(FOLDER / name, hooks, deepspeed=config, val=EVEN_VAL, **options)


warnings.simplefilter("error", HookcoreWarning)
torch.distributed.init_process_group("gloo")
if KIND == "model-parallel":
    model_parallel("fully_shard", one_file=False)
    model_parallel("fully_shard", one_file=True)
    model_parallel("tensor parallel", one_file=False)
elif KIND == "lightning":
    without_weights(deepspeed_in_lightning, wrap=False)
else:
    without_weights(deepspeed_in_transformers)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
