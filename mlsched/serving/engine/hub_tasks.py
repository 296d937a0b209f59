"""Classifying, embedding and reranking, as each model's own library does it."""

import base64
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image, ImageOps, UnidentifiedImageError

from mlsched.errors import BadInput
from mlsched.serving.engine import by_length
from mlsched.serving.engine.model import Model, Pipeline, with_processing

#: What the model is timed and tuned on.
_SENTENCE = "The new machine arrived on Monday, and by the evening our jobs were running on it."
_QUESTION = "When did the machine arrive?"
MAX_PIXELS = 64_000_000
#: Pillow would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_Features = dict[str, Any]


class _Head(torch.nn.Module):
    """Takes one tensor from all that a network gives."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network


class _Logits(_Head):
    def forward(self, features: _Features) -> Any:
        return self.network(**features).logits


class _Embeddings(_Head):
    def forward(self, features: _Features) -> Any:
        return self.network(dict(features))["sentence_embedding"][:, : self.network.truncate_dim]


class _TextModel(torch.nn.Module):
    def __init__(
        self,
        tokenize: Callable[..., _Features],
        network: torch.nn.Module,
        after: Callable[[torch.Tensor], object],
        device: str,
    ) -> None:
        super().__init__()
        self.tokenize, self.network, self.after, self._device = tokenize, network, after, device

    def forward(self, **texts: list[str]) -> object:
        return self.after(by_length.run(self.network, self.tokenize(**texts), self._device))


def _labelled(config: Any) -> Callable[[torch.Tensor], object]:
    def after(logits: torch.Tensor) -> object:
        if config.problem_type != "regression":
            are_apart = config.problem_type == "multi_label_classification" or logits.shape[1] == 1
            logits = logits.sigmoid() if are_apart else logits.softmax(1)
        scores, best = logits.max(1)
        return {"label": [str(config.id2label[index]) for index in best.tolist()], "score": scores}

    return after


def _scored(config: Any) -> Callable[[torch.Tensor], object]:
    """A cross-encoder's scores go through a sigmoid, unless its configuration says otherwise."""
    named = getattr(config, "sentence_transformers", {}).get("activation_fn") or getattr(
        config, "sbert_ce_default_activation_function", ""
    )
    is_raw = str(named).endswith("Identity")
    return lambda logits: {"score": logits[:, -1] if is_raw else logits[:, -1].sigmoid()}


def _read_image(content: bytes) -> Image.Image:
    """An image file, as it is or in base64."""
    if content.isascii():
        content = base64.b64decode(content.rpartition(b";base64,")[2] + b"==")
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"an image is none of {', '.join(_FORMATS)}, or base64 of one") from None
    if image.width * image.height > MAX_PIXELS or max(image.size) > 200 * min(image.size):
        raise ValueError(
            f"an image is {image.width} x {image.height}; the limits are {MAX_PIXELS:,} pixels "
            "and sides of 200 to 1"
        )
    return ImageOps.exif_transpose(image).convert("RGB")


def _most_tokens(tokenizer: Any, network: Any) -> int:
    positions = getattr(network.config, "max_position_embeddings", None) or 1 << 20
    # RoBERTa and its kin number their positions from after the padding token.
    skipped = getattr(getattr(network.base_model, "embeddings", None), "padding_idx", -1)
    return int(min(tokenizer.model_max_length, positions - 1 - (skipped or 0)))


class Loader(NamedTuple):
    folder: str
    device: str
    allows_code: bool

    def _network(self, kind: Any) -> Any:
        network, notes = kind.from_pretrained(
            self.folder,
            dtype=torch.float32,
            trust_remote_code=self.allows_code,
            output_loading_info=True,
        )
        if missing := sorted(notes["missing_keys"]):
            raise BadInput(f"it has no weights for {missing[0]}, so its answers would be random")
        return network.eval().to(self.device)

    def _text_model(self, module: _TextModel, tokenizer: Any, most: int, **texts: str) -> Model:
        example = {name: [text] for name, text in texts.items()}
        features = module.tokenize(**example)
        tensors = {name: v.to(self.device) for name, v in features.items() if torch.is_tensor(v)}
        network = Model(module.network, (features | tensors,), {}, device=self.device)
        model = Model(module, (), example, device=self.device, network=network)
        if not hasattr(tokenizer, "backend_tokenizer"):
            return model
        counter = type(backend := tokenizer.backend_tokenizer).from_str(backend.to_str())
        counter.no_padding()
        counter.enable_truncation(most)
        return model._replace(
            tokenizer=counter.to_str(), item_size=len(counter.encode(*texts.values()))
        )

    def text_classifier(self, reranks: bool) -> Model:
        network = self._network(transformers.AutoModelForSequenceClassification)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            self.folder, trust_remote_code=self.allows_code
        )
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise BadInput("it has no tokenizer; save that into the same folder")
        config, most = network.config, _most_tokens(tokenizer, network)
        if tokenizer.pad_token is None or config.pad_token_id is None:  # as in GPT-2
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            config.pad_token_id = tokenizer.pad_token_id
        options = {"max_length": most, "return_tensors": "pt", "return_attention_mask": True}

        def tokenize(text: list[str], query: list[str] | None = None) -> _Features:
            columns = (query, text) if query else (text,)
            return dict(
                tokenizer(*columns, padding=True, padding_side="right", truncation=True, **options)
            )

        after = _scored(config) if reranks else _labelled(config)
        module = _TextModel(tokenize, _Logits(network), after, self.device)
        texts = {"query": _QUESTION} if reranks else {}
        return self._text_model(module, tokenizer, most, **texts, text=_SENTENCE)

    def embedder(self) -> Model:
        from sentence_transformers import SentenceTransformer  # it takes seconds

        network = SentenceTransformer(
            self.folder,
            device=self.device,
            trust_remote_code=self.allows_code,
            model_kwargs={"dtype": torch.float32},
        ).eval()
        prompt = network.prompts.get(network.default_prompt_name or "")
        module = _TextModel(
            lambda text: dict(network.preprocess(text, prompt=prompt)),
            _Embeddings(network),
            lambda vectors: {"embedding": vectors},
            self.device,
        )
        most = network.max_seq_length or 1 << 20
        return self._text_model(module, network.tokenizer, most, text=_SENTENCE)

    def image_classifier(self) -> Model:
        network = self._network(transformers.AutoModelForImageClassification)
        processor = transformers.AutoImageProcessor.from_pretrained(
            self.folder, trust_remote_code=self.allows_code
        )

        def before(image: list[bytes]) -> _Features:
            # One at a time, as a photograph is far larger than what is made of it.
            each = (processor(_read_image(file), return_tensors="pt") for file in image)
            return {"pixel_values": torch.cat([one["pixel_values"] for one in each])}

        after = _labelled(network.config)
        pipeline = Pipeline(before, network, lambda result: after(result.logits), self.device)
        Image.radial_gradient("L").convert("RGB").save(example := io.BytesIO(), "JPEG")
        return with_processing(pipeline, {"image": [example.getvalue()]}, self.device)
