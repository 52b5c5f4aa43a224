"""Runs whose hooks come from `load_hooks`. The folders beside this file were written by 02a62e0.

Never regenerate them: the hooks' names are the keys of their saved state.
"""

import sys
from pathlib import Path

import torch

from hookcore.backends.torch import Trainer
from hookcore.compat import modelscope, scepter

STOPPED_AT, LAST_STEP = 4, 8
BATCHES = [torch.full([1, 1], float(it)) for it in (1, 2)]

MODELSCOPE = {
    "train": {
        "hooks": [
            {"type": "EarlyStopHook", "metric_key": "loss", "rule": "max", "patience": 9},
            {"type": "EarlyStopHook", "metric_key": "loss", "rule": "min", "patience": 9},
        ],
        "logging": {"interval": 3},
        "optimizer": {"options": {"grad_clip": {"max_norm": 1.5}}},
        "lr_scheduler": {"options": {"warmup": {"type": "LinearWarmup", "warmup_iters": 3}}},
        "checkpoint": {
            "period": {"max_checkpoint_num": 1},
            "best": {"metric_key": "loss", "rule": "min", "save_file_name": "top.pth"},
        },
    },
    "evaluation": {"period": {"interval": 1}},
}
SCEPTER = {
    "SOLVER": {
        "MAX_STEPS": LAST_STEP,
        "TRAIN_HOOKS": [
            {"NAME": "BackwardHook", "GRADIENT_CLIP": 1.5},
            {"NAME": "LogHook", "LOG_INTERVAL": 3},
            {"NAME": "LrHook", "WARMUP_EPOCHS": 3, "SET_BY_EPOCH": False},
            {"NAME": "ModelEmaHook", "BETA": 0.5},
            {"NAME": "CheckpointHook", "INTERVAL": 4},
            {"NAME": "ProbeDataHook", "PROB_INTERVAL": 100},
            {"NAME": "ValLossHook", "VAL_INTERVAL": 100, "META_FIELD": []},
        ],
        "EVAL_HOOKS": [{"NAME": "ProbeDataHook", "PROB_INTERVAL": 4}],
    }
}


def train(dialect, folder, steps):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    if dialect == "scepter":
        hooks = scepter.load_hooks(SCEPTER, scheduler=scheduler, val_loss_data=BATCHES)
    else:
        hooks = modelscope.load_hooks(MODELSCOPE, scheduler=scheduler)
    trainer = Trainer(model, optimizer, lambda it, x: it(x).mean(), hooks=hooks, work_dir=folder)
    trainer.fit(BATCHES, BATCHES, max_iters=steps)
    return trainer


if __name__ == "__main__":
    for name in ("modelscope", "scepter"):
        train(name, Path(sys.argv[1], name), STOPPED_AT)
