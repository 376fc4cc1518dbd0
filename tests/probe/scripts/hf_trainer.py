"""Hugging Face's Trainer on a small BERT, with accumulation and evaluation."""

import sys

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

config = BertConfig(vocab_size=100, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
data = [{"input_ids": torch.randint(100, (12,)), "labels": number % 2} for number in range(512)]
arguments = TrainingArguments(
    output_dir="out",
    per_device_train_batch_size=int(sys.argv[-1]),
    per_device_eval_batch_size=5,
    gradient_accumulation_steps=2,
    num_train_epochs=1000,
    eval_strategy="steps",
    eval_steps=3,
    save_steps=5,
    save_total_limit=1,
)
Trainer(BertForSequenceClassification(config), arguments, train_dataset=data, eval_dataset=data[:20]).train()
