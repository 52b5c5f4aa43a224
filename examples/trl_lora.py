"""LoRA on distilgpt2 in TRL's SFTTrainer, with EMA, sampled text and an early stop.

It learns the style of Python's language reference. It needs trl and peft, and downloads the model.
Kill it and start it again, and it goes on exactly. WORK_DIR/pretrained is the adapter that scored
best, and `hookcore report WORK_DIR` shows the curves and the texts.

python examples/trl_lora.py runs/trl
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

from hookcore.backends.torch.transformers import HookCallback
from hookcore.hooks import EarlyStopHook, GenerateHook, ModelEmaHook, SavePretrainedHook

NAME = "distilbert/distilgpt2"
PROMPTS = ["A function is", "The import statement"]


def texts():
    paragraphs = (" ".join(it.split()) for topic in topics.values() for it in topic.split("\n\n"))
    return list(dict.fromkeys(text for text in paragraphs if len(text) > 200))


def train(work_dir, steps=400, every=20, length=64, held_out=16, min_delta=0.01, hooks=()):
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    output_dir = Path(work_dir, "trl")
    host = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(NAME),
        SFTConfig(
            output_dir,
            max_steps=steps,
            max_length=length,
            learning_rate=2e-3,
            per_device_train_batch_size=4,
            eval_strategy="steps",
            eval_steps=every,
            save_steps=every,
            save_total_limit=2,
            bf16=False,
            activation_checkpointing=False,
            report_to=[],
        ),
        train_dataset=Dataset.from_dict({"text": texts()[held_out:]}),
        eval_dataset=Dataset.from_dict({"text": texts()[:held_out]}),
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05, fan_in_fan_out=True),
    )
    hooks = [
        ModelEmaHook(0.9),
        GenerateHook(PROMPTS, tokenizer, every, max_new_tokens=length // 2, do_sample=True),
        EarlyStopHook("val/loss", "min", patience=2, min_delta=min_delta, restore_best=True),
        SavePretrainedHook(tokenizer),
        *hooks,
    ]
    callback = HookCallback(hooks, work_dir=work_dir).attach(host)
    host.train(resume_from_checkpoint=get_last_checkpoint(output_dir))
    return callback.trainer


def score(folder, length=64, held_out=16):
    """The loss of a saved adapter on the held-out texts, with neither hookcore nor TRL."""
    model = AutoPeftModelForCausalLM.from_pretrained(folder).eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    total = 0.0
    for start in range(0, held_out, 8):  # the host takes the mean of its batches' losses
        own = [it + tokenizer.eos_token for it in texts()[:held_out][start : start + 8]]
        batch = tokenizer(
            own, padding=True, truncation=True, max_length=length, return_tensors="pt"
        )
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        with torch.no_grad():
            total += model(**batch, labels=labels).loss.item() * len(own)
    return total / held_out


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_dir")
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    trainer = train(arguments.work_dir, arguments.steps)
    [best] = (it.best for it in trainer.hooks if isinstance(it, EarlyStopHook))
    print(f"Ended at step {trainer.step}: {trainer.stop_reason or 'the last'}.")
    print(f"Logged loss {best:.4f}; loaded, {score(Path(arguments.work_dir, 'pretrained')):.4f}.")
