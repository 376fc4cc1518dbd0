"""Rank 0 loads every rank's batches. Written anew from the report huggingface/transformers 25593."""

import os
import sys
import tempfile
import time

os.environ.setdefault("HF_HUB_OFFLINE", "1")
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments

FIXED = os.environ.get("FIXED") == "1"
EPOCHS = int(sys.argv[1]) if len(sys.argv) > 1 else 3
SAMPLES = 768
torch.manual_seed(0)
tokens, labels = torch.randint(64, (SAMPLES, 8)), torch.randint(2, (SAMPLES,))


class Keys(IterableDataset):
    def __len__(self):
        return SAMPLES

    def __iter__(self):
        return ({"key": i} for i in range(SAMPLES))


def fetch(rows):
    keys = [row["key"] for row in rows]
    time.sleep(0.0028 * len(keys))  # stands for reading the records from object storage
    return {"input_ids": tokens[keys], "labels": labels[keys]}


def device_work(module, inputs):
    time.sleep(0.045)  # stands for the device's work


class Clock(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        if dist.is_initialized():
            dist.barrier()
        self.start = time.perf_counter()

    def on_train_end(self, args, state, control, **kwargs):
        if dist.is_initialized():
            dist.barrier()
        if state.is_world_process_zero:
            print(f"whole_run_samples_per_s={EPOCHS * SAMPLES / (time.perf_counter() - self.start):.1f}")


config = BertConfig(
    vocab_size=64,
    hidden_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=16,
    max_position_embeddings=8,
)
model = BertForSequenceClassification(config)
model.bert.register_forward_pre_hook(device_work)
with tempfile.TemporaryDirectory() as out:
    args = TrainingArguments(
        output_dir=out,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=16,
        remove_unused_columns=False,
        dataloader_num_workers=1,
        dataloader_persistent_workers=True,
        dataloader_pin_memory=False,
        accelerator_config={"dispatch_batches": not FIXED},  # guilty
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(model=model, args=args, train_dataset=Keys(), data_collator=fetch, callbacks=[Clock()]).train()
if dist.is_initialized():
    dist.destroy_process_group()
