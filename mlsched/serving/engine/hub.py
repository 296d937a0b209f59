"""Models of the Hugging Face Hub, or from a folder, with their own pre- and post-processing."""

import os
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub.errors import HFValidationError
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from mlsched.errors import BadInput
from mlsched.serving.engine import hub_tasks
from mlsched.serving.engine.model import Model
from mlsched.serving.engine.order import Order

_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.safetensors"]
_PICKLES = "pytorch_model*.bin"
_OTHER_ENGINES = ["onnx/*", "openvino/*", "coreml/*", "checkpoint-*/*"]


def _download(given: str, patterns: list[str]) -> Path:
    name, _, revision = given.partition("@")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name,
                revision=revision or None,
                allow_patterns=patterns,
                ignore_patterns=_OTHER_ENGINES,
            )
        )
    except HFValidationError:
        raise BadInput(f"there is no folder {Path(given).absolute()} on this node") from None
    except OSError as error:
        cause = str(error).strip().partition("\n")[0]
        raise BadInput(
            f"it is no folder, and the hub does not give it ({cause}); check its name, and set "
            "HF_TOKEN if it is private"
        ) from None


def _find(given: str, order: Order) -> Path:
    """The model's folder. Code and pickles are not even downloaded unless they are allowed."""
    if (folder := Path(given).expanduser()).is_dir():
        return folder
    folder = _download(given, patterns := _FILES + ["*.py"] * order.allows_code)
    needs_pickles = order.allows_pickles and _without_safetensors(folder)
    return _download(given, [*patterns, f"*{_PICKLES}"]) if needs_pickles else folder


def _without_safetensors(folder: Path) -> bool:
    """Whether the network, or a layer that sentence-transformers adds, has no such weights."""
    parts = (folder, *folder.glob("*_Dense"), *(p.parent for p in folder.glob(f"?_*/{_PICKLES}")))
    return not all(any(part.glob("*.safetensors")) for part in parts)


def _task(folder: Path, config: Any) -> str:
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("ForImageClassification") or config.model_type == "timm_wrapper":
        return "classify"
    if architecture.endswith("ForSequenceClassification"):
        return "rerank" if config.num_labels == 1 and not config.problem_type else "classify"
    is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and architecture.endswith(
        ("Model", "ForMaskedLM", "ForPreTraining")
    )
    if (folder / "modules.json").exists() or (is_encoder and not config.is_encoder_decoder):
        return "embed"
    raise BadInput(
        f"it is a {architecture or config.model_type}, and no classifier, embedder or reranker; "
        "run its own server with `serve -- COMMAND`, or write a file.py:build"
    )


def load(given: str, order: Order) -> Model:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = _find(given, order)
    if not (folder / "config.json").is_file():
        raise BadInput("it has no config.json; save it with `save_pretrained`")
    if _without_safetensors(folder) and not order.allows_pickles:
        raise BadInput(
            "it has no weights as safetensors. A pickle can run any code, so give "
            "--allow-pickle only if you trust it"
        )
    try:
        config = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=order.allows_code
        )
        task = order.task or _task(folder, config)
        loader = hub_tasks.Loader(os.fspath(folder), order.device, order.allows_code)
        if task == "embed":
            return loader.embedder()
        is_visual = (folder / "preprocessor_config.json").exists() or hasattr(
            config, "pretrained_cfg"
        )
        return loader.image_classifier() if is_visual else loader.text_classifier(task == "rerank")
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise BadInput("it brings its own code; give --trust-remote-code to run that") from None
        raise
    except ImportError as error:
        raise BadInput(f"it needs another package: {' '.join(str(error).split())[:300]}") from None
