"""Fine-tunes a small model from the Hugging Face hub."""

import os

import transformers
from record import learning_rate, options, publish, stepped
from transformers.trainer_utils import get_last_checkpoint

NAME = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ["awful", "great", "dull", "lovely", "broken", "superb", "poor", "fine"]


class Watch(transformers.TrainerCallback):
    def __init__(self, run):
        self.run = run

    def on_step_end(self, args, state, control, **_):
        stepped(self.run, state.global_step)


tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
count = 40 * int(os.environ.get("WORLD_SIZE", 1))
texts = [f"a {WORDS[i % 8]} film, part {i}" for i in range(count)]
data = [{**tokenizer(text), "labels": i % 2} for i, text in enumerate(texts)]
for run, epochs in enumerate(options.epochs):
    transformers.set_seed(run)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        NAME, num_hidden_layers=1
    )
    model.base_model.embeddings.requires_grad_(False)
    arguments = transformers.TrainingArguments(
        f"out-{run}",
        use_cpu=True,
        num_train_epochs=epochs,
        per_device_train_batch_size=4,
        learning_rate=learning_rate(run, 1e-3),
        lr_scheduler_type="constant" if "constant" in options.variant else "linear",
        logging_steps=1,
        eval_strategy="epoch",
        save_steps=20,
        save_total_limit=1,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data[:8],
        processing_class=tokenizer,
        callbacks=[Watch(run)],
    )
    if "resumes" in options.variant:
        os.makedirs(arguments.output_dir, exist_ok=True)
        output = trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.output_dir))
    else:
        output = trainer.train()
    history = trainer.state.log_history
    publish(
        run,
        [each.detach().numpy() for each in model.parameters()],
        score=[each["eval_loss"] for each in history if "eval_loss" in each][-1],
        ranks=arguments.world_size,
        losses=[each["loss"] for each in history if "loss" in each],
    )
