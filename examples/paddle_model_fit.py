"""hookcore's hooks inside paddle.Model.fit, on scikit-learn's digits.

Run it, stop it with Ctrl-C, and run it again: it goes on from the same update.
"""

import argparse

import paddle
from sklearn.datasets import load_digits

from hookcore import History, schedules
from hookcore.backends.paddle import HookCallback
from hookcore.hooks import CheckpointHook, EarlyStopHook, LrHook, ModelEmaHook


class Digits(paddle.io.Dataset):
    def __init__(self, part: slice) -> None:
        x, y = load_digits(return_X_y=True)
        self.x, self.y = (x[part] / 16).astype("float32"), y[part, None].astype("int64")

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple:
        return self.x[index], self.y[index]


def main(work_dir: str = "runs/paddle-fit", epochs: int = 20) -> History:
    paddle.seed(0)
    network = paddle.nn.Sequential(
        paddle.nn.Linear(64, 64), paddle.nn.ReLU(), paddle.nn.Linear(64, 10)
    )
    model = paddle.Model(network)
    model.prepare(
        paddle.optimizer.AdamW(0.01, parameters=network.parameters()),
        paddle.nn.CrossEntropyLoss(),
        paddle.metric.Accuracy(),
    )
    hooks = [
        LrHook(factor=schedules.cosine(), warmup=10),
        ModelEmaHook(0.9),
        CheckpointHook(monitor="val/acc", mode="max"),
        EarlyStopHook("val/loss", "min", patience=5),
    ]
    callback = HookCallback(hooks, work_dir=work_dir)
    train, val = Digits(slice(1500)), Digits(slice(1500, None))
    model.fit(train, val, batch_size=50, epochs=epochs, verbose=0, callbacks=[callback])
    history = callback.trainer.history
    print(f"accuracy {history['val/acc'][-1]:.3f} after {callback.trainer.step} updates")
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", default="runs/paddle-fit")
    parser.add_argument("--epochs", type=int, default=20)
    main(**vars(parser.parse_args()))
