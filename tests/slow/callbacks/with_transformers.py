import os

import torch
import transformers
from script import options, publish, saving, stepped

from mlsched.transformers import Callback, resume_from


class Watch(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        stepped(state.global_step)


class Trainer(transformers.Trainer):
    def _save_optimizer_and_scheduler(self, folder):
        saving(self.state.global_step)
        super()._save_optimizer_and_scheduler(folder)


torch.manual_seed(0)
config = transformers.GPT2Config(
    vocab_size=8, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
)
model = transformers.GPT2LMHeadModel(config)
rows = [(torch.arange(8) + i) % 8 for i in range(80 * int(os.environ.get("WORLD_SIZE", 1)))]
data = [{"input_ids": row, "labels": row} for row in rows]
arguments = transformers.TrainingArguments(
    output_dir=str(options.folder / "own"),
    use_cpu=True,
    num_train_epochs=options.epochs,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    learning_rate=0.02,
    logging_steps=2,
    eval_strategy="epoch",
    save_strategy="best",
    metric_for_best_model="loss",
    save_only_model=True,
    save_total_limit=1,
    report_to="none",
)
callbacks = [Watch(), Callback(save_every=options.save_every)]
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:8], callbacks=callbacks)
trainer.train(resume_from_checkpoint=resume_from())
publish(trainer.state.global_step, model)
