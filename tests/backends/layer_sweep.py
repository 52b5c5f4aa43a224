"""Puts one model through training, evaluation, EMA, a resume and a weights file.

What is expected comes from a plain loop over `framework`, which is torch or paddle.
"""

import numpy as np

from hookcore.conformance._expect import close, equal
from hookcore.hooks import ModelEmaHook

DECAY, EPOCHS = 0.75, 3
_DATA = np.random.default_rng(0).normal(size=(4, 4, 3, 4)).astype("f4")
TRAIN, VAL = list(_DATA[:2]), list(_DATA[2:])
"""Batches of 4 samples, with 3 steps or channels of 4 features."""


def loss_fn(model, x):
    return ((model(x) - 0.5) ** 2).mean()


class Sweep:
    """`copied` are the ends of the names of the buffers that a plain average must copy."""

    def __init__(self, framework, kit, build, optimizer, copied):
        self.kit, self.build, self.optimizer, self.copied = kit, build, optimizer, copied
        self.no_grad, self.is_torch = framework.no_grad, kit.name == "torch"
        self.seed = framework.manual_seed if self.is_torch else framework.seed

    def model(self, seed=0):
        self.seed(seed)
        return self.build()

    def array(self, tensor):
        return np.array((tensor.detach().to_dense() if self.is_torch else tensor).numpy())

    def state(self, model):
        return {name: self.array(it) for name, it in model.state_dict().items()}

    def load(self, model, state):
        load = model.load_state_dict if self.is_torch else model.set_state_dict
        load({name: self.kit.tensor(np.array(it)) for name, it in state.items()})

    def evaluate(self, model):
        model.eval()
        with self.no_grad():
            return np.mean([loss_fn(model, self.kit.tensor(it)).item() for it in VAL])

    def trained(self, model):
        return {id(it) for it in model.parameters() if self.is_torch or not it.stop_gradient}

    def plain_loop(self, buffers):
        """The losses, the weights, and the average, which a twin evaluates."""
        twin, model = self.model(), self.model()
        optimizer, average = self.optimizer(model), self.state(model)
        trained = self.trained(model)
        live = model.state_dict(keep_vars=True) if self.is_torch else model.state_dict()
        blended = {
            name
            for name, it in live.items()
            if id(it) in trained or (buffers == "average" and not name.endswith(self.copied))
            if average[name].dtype.kind == "f"
        }
        history = {"train/loss": [], "val/loss": []}
        for _ in range(EPOCHS):
            losses = []
            for batch in TRAIN:
                optimizer.zero_grad() if self.is_torch else optimizer.clear_grad(False)
                losses.append(loss_fn(model, self.kit.tensor(batch)))
                losses[-1].backward()
                optimizer.step()
                for name, it in self.state(model).items():
                    is_blended = buffers and name in blended
                    average[name] = DECAY * average[name] + (1 - DECAY) * it if is_blended else it
            self.load(twin, average)
            history["train/loss"].append(np.mean([it.item() for it in losses]))
            history["val/loss"].append(self.evaluate(twin if buffers else model))
            model.train()  # on Paddle the mode is also a flag of the process
        return history, self.state(model), average

    def fit(self, buffers, steps, folder=None):
        model, hooks = self.model(), [ModelEmaHook(DECAY, buffers=buffers)] if buffers else []
        trainer = self.kit.trainer(
            model, self.optimizer(model), loss_fn, hooks=hooks, work_dir=folder
        )
        trainer.fit(TRAIN, VAL, max_iters=steps)
        return trainer, trainer.to_numpy(hooks[0].weights()) if hooks else self.state(model)

    def check(self, folder):
        model = self.model()
        has_buffers = len(model.state_dict()) > len(self.trained(model))
        for buffers in [None, *["copy"] * has_buffers, "average"]:
            self.check_with(buffers, folder / str(buffers))

    def check_with(self, buffers, folder):
        history, weights, average = self.plain_loop(buffers)
        unbroken, found = self.fit(buffers, 2 * EPOCHS)
        close(dict(unbroken.history), history, "the losses", tolerance=1e-5)
        equal(self.state(unbroken.model), weights, "the weights")
        if buffers is None:  # the runs with an average have the same weights
            return
        close(found, average, "the average", tolerance=1e-5)

        self.fit(buffers, 3, folder / "run")
        resumed, resumed_average = self.fit(buffers, 2 * EPOCHS, folder / "run")
        equal([resumed.resume_step, self.state(resumed.model)], [3, weights], "the resumed run")
        equal(resumed_average, found, "the resumed average")

        unbroken.save_weights(folder / "weights.safetensors")
        self.load(wanted := self.model(), weights)
        for path in ("weights.safetensors", "run"):
            twin = self.kit.trainer(self.model(seed=1), None, loss_fn)
            twin.load_weights(folder / path)
            close(twin.evaluate(VAL), {"val/loss": self.evaluate(wanted)}, path, tolerance=1e-5)
            close(twin.predict(VAL)[0], twin.to_numpy(wanted(self.kit.tensor(VAL[0]))), path)
