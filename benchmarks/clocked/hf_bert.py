"""Hugging Face's Trainer on a small BERT."""

import tempfile

import torch
from clock import Clock
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments

clock = Clock()


class Timer(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = clock.tick(16)


config = BertConfig(vocab_size=1000, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=256)
data = [{"input_ids": torch.randint(1000, (32,)), "labels": number % 2} for number in range(2048)]
with tempfile.TemporaryDirectory() as out:
    arguments = TrainingArguments(
        out, per_device_train_batch_size=16, num_train_epochs=1000, save_strategy="no", use_cpu=True
    )
    Trainer(BertForSequenceClassification(config), arguments, train_dataset=data, callbacks=[Timer()]).train()
