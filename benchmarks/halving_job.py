"""An ordinary Hugging Face fine-tuning, which knows nothing of mlsched.

MiniLM learns to tell from a docstring which package of Python's standard library it is from.
"""

import argparse
import ast
import random
import sysconfig
import tempfile
from pathlib import Path

import transformers

NAME = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = (
    *("asyncio", "email", "http", "importlib", "logging"),
    *("multiprocessing", "tkinter", "unittest", "urllib", "xml"),
)
HELD_OUT = 200


def docstrings(package: str) -> list[str]:
    paths = sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py"))
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))
    found = (ast.get_docstring(n) for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef))
    return list(dict.fromkeys(filter(None, found)))[:300]


parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--schedule")
parser.add_argument("--seed", type=int)
options = parser.parse_args()
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
data = [
    {**tokenizer(text, truncation=True, max_length=20), "labels": label}
    for label, package in enumerate(PACKAGES)
    for text in docstrings(package)
]
random.Random(options.seed).shuffle(data)
transformers.set_seed(options.seed)
model = transformers.AutoModelForSequenceClassification.from_pretrained(
    NAME, num_labels=len(PACKAGES), num_hidden_layers=2
)
model.base_model.embeddings.requires_grad_(False)
with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=200,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=100,
        learning_rate=options.lr,
        lr_scheduler_type=options.schedule,
        warmup_steps=10,
        eval_strategy="steps",
        eval_steps=20,
        save_strategy="no",
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=data[HELD_OUT:],
        eval_dataset=data[:HELD_OUT],
        processing_class=tokenizer,
    )
    trainer.train()
