"""Fine-tune distilgpt2 on Python's language reference. It needs transformers, and downloads.

Kill it and start it again, and it goes on exactly. `from_pretrained` loads WORK_DIR/model.

python examples/finetune_gpt2.py runs/gpt2
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hookcore import schedules
from hookcore.backends.torch import Trainer
from hookcore.hooks import (
    BackwardHook,
    CheckpointHook,
    EvalHook,
    GenerateHook,
    LogHook,
    LrHook,
    SavePretrainedHook,
)

NAME = "distilbert/distilgpt2"


def loss_fn(model, batch):
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    # With the token count as weight, a window's gradient is that of one large batch.
    return {"loss": model(**batch, labels=labels).loss, "weight": (labels[:, 1:] != -100).sum()}


def main(work_dir, iters=200, every=50, length=64, batch_size=4, hooks=()):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(NAME)

    def loader(texts, **options):
        def tokenize(texts):
            return tokenizer(
                texts, padding=True, truncation=True, max_length=length, return_tensors="pt"
            )

        return torch.utils.data.DataLoader(texts, batch_size, collate_fn=tokenize, **options)

    paragraphs = (" ".join(it.split()) for topic in topics.values() for it in topic.split("\n\n"))
    texts = list(dict.fromkeys(text for text in paragraphs if len(text) > 40))
    held_out = 4 * batch_size
    hooks = [
        BackwardHook(accumulate=2, clip_norm=1.0),
        LrHook(factor=schedules.linear(), warmup=max(2, iters // 10)),
        GenerateHook("A function is", tokenizer, every, max_new_tokens=length // 2, do_sample=True),
        SavePretrainedHook(tokenizer, folder="model"),
        EvalHook(every),
        CheckpointHook(every, keep=1),
        LogHook(10),
        *hooks,
    ]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    trainer = Trainer(model, optimizer, loss_fn, hooks=hooks, work_dir=work_dir, seed=0)
    trainer.fit(loader(texts[held_out:], shuffle=True), loader(texts[:held_out]), max_iters=iters)
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_dir")
    parser.add_argument("--iters", type=int, default=200)
    main(**vars(parser.parse_args()))
