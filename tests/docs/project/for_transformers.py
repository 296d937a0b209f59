from functools import partial

import torch
import transformers

config = transformers.GPT2Config(
    vocab_size=8, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
)
model = transformers.GPT2LMHeadModel(config)
args = transformers.TrainingArguments("out", use_cpu=True, logging_steps=2, report_to="none")
data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 32
Trainer = partial(transformers.Trainer, train_dataset=data)
