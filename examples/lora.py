"""Teach distilbert with LoRA to tell Python's prose from its code.

It needs transformers, peft and scikit-learn, and downloads the model.
Kill it and start it again, and it goes on exactly. It stops when the AUC over the whole validation
set stops rising. Checkpoints hold the adapter and not the base model, and
`PeftModel.from_pretrained` loads the best one's folder without hookcore.

python examples/lora.py runs/lora
"""

import argparse
import random
from pydoc_data.topics import topics

import peft
import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from hookcore import Hook
from hookcore.backends.torch import Trainer
from hookcore.hooks import CheckpointHook, EarlyStopHook, EvalHook, MetricHook

NAME = "distilbert/distilbert-base-uncased"


def base_model():
    torch.manual_seed(0)  # the head is new, and a resume needs the same frozen weights
    return AutoModelForSequenceClassification.from_pretrained(NAME)


def loss_fn(model, batch):
    output = model(**batch)
    return {"loss": output.loss, "y": batch["labels"], "score": output.logits.diff()[:, 0]}


class SaveAdapter(Hook):
    def before_checkpoint(self, trainer, folder):
        if trainer.is_main:
            trainer.model.save_pretrained(folder)


def loaders(held_out, length):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    lines = sorted({it for topic in topics.values() for it in topic.splitlines() if len(it) > 30})
    random.Random(0).shuffle(lines)
    code = [(it.strip(), 1) for it in lines if it.startswith("   ") and "(" in it]
    prose = [(it, 0) for it in lines if it[0].isalpha()]
    samples = [it for pair in zip(code, prose, strict=False) for it in pair]

    def collate(items):
        texts, labels = zip(*items, strict=True)
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=length, return_tensors="pt"
        )
        return {**batch, "labels": torch.tensor(labels)}

    return [
        torch.utils.data.DataLoader(part, 8, shuffle=is_training, collate_fn=collate)
        for part, is_training in ((samples[held_out:], True), (samples[:held_out], False))
    ]


def main(work_dir, every=20, patience=3, min_delta=0.0, held_out=128, length=32, hooks=()):
    config = {"model": NAME, "rank": 8, "lr": 5e-4, "length": length}
    lora = peft.LoraConfig(
        task_type="SEQ_CLS", r=config["rank"], lora_dropout=0.1, target_modules=["q_lin", "v_lin"]
    )
    model = peft.get_peft_model(base_model(), lora)
    hooks = [
        EvalHook(every),
        MetricHook(roc_auc_score, ("y", "score"), name="auc"),
        EarlyStopHook("val/auc", "max", patience, min_delta),
        CheckpointHook(every, keep=1, monitor="val/auc", mode="max", save_frozen=False),
        SaveAdapter(),
        *hooks,
    ]
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
    trainer = Trainer(
        model, optimizer, loss_fn, hooks=hooks, work_dir=work_dir, seed=0, config=config
    )
    trainer.fit(*loaders(held_out, length), max_epochs=10)
    print(f"Best AUC {max(trainer.history['val/auc']):.3f}, in {trainer.best_checkpoint}")
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_dir")
    main(**vars(parser.parse_args()))
