"""Reports: how they are stored, and the names under which scripts give one metric."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Literal

import msgspec

from mlsched.model.patterns import lazy

#: Marks a stored report whose step is only a count of reports.
COUNTED = "_counted"
_REPORT = msgspec.json.Decoder(dict[str, float | None])
TRAINING_PREFIXES = ("", "train_", "training_")
#: In order of preference: a test score stands in only where there is no other.
VALIDATION_PREFIXES = ("val_", "valid_", "validation_", "eval_", "dev_", "test_")
_HIGHER_IS_BETTER = lazy(
    r"(^|_)(acc|auc|auroc|auprc|f1|m?ap|m?iou|dice|bleu|rouge\w*|meteor|reward|return|score|em|"
    r"exact_match|precision|recall|r2|psnr|ssim|ndcg|mrr|hits?|top_?\d+|win|success|pass|"
    r"spearman\w*|pearson\w*|corr\w*|mcc|kappa|likelihood|elbo)(\d*)($|[_@])"
)
_LOWER_IS_BETTER = lazy(
    r"loss|err|(^|_)(r?mse|mae|mape|nll|ppl|perplexity|wer|cer|fid|bpc|cost)($|_)"
)


def _fold(name: str) -> str:
    return re.sub(r"[\s/.-]+", "_", name.lower()).replace("accuracy", "acc")


def natural_mode(metric: str) -> Literal["min", "max"] | None:
    """None if the name does not say."""
    name = _fold(metric)
    return (
        "min"
        if _LOWER_IS_BETTER.search(name)
        else "max"
        if _HIGHER_IS_BETTER.search(name)
        else None
    )


@lru_cache(maxsize=1024)
def _forms(metric: str, names: tuple[str, ...]) -> tuple[str | None, str | None]:
    wanted = _fold(metric)
    present = {_fold(name): name for name in names}

    def first(candidates: Iterable[str]) -> str | None:
        return next((present[name] for name in candidates if name in present), None)

    if wanted.startswith(VALIDATION_PREFIXES):
        base = wanted.partition("_")[2]
        return None, first([wanted, *(prefix + base for prefix in VALIDATION_PREFIXES[:-1])])

    def spellings(prefixes: tuple[str, ...]) -> list[str]:
        return [n for p in prefixes for n in (p + wanted, f"{wanted}_{p[:-1]}")]

    return first(spellings(TRAINING_PREFIXES)), first(spellings(VALIDATION_PREFIXES))


def forms(metric: str, names: Iterable[str]) -> tuple[str | None, str | None]:
    """Which of a report's names are the training and the validation form of `metric`."""
    return _forms(metric, tuple(names))


def parse_lines(data: bytes) -> Iterator[dict[str, float | None]]:
    """Stored reports, one JSON object to a line. None is a value that was not finite."""
    for line in data.splitlines():
        try:
            report = _REPORT.decode(line)
        except ValueError:
            continue  # cut short by a full disk, or by the start of a tail
        if "step" in report and "time" in report:
            yield report
