"""Reports: how they are stored, and the names under which scripts give one metric."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Literal

import msgspec

#: What a supervisor stores with a report, beside its values.
MARKS = (
    *("_counted", "_segment", "_discards", "_total", "_redone", "_doubt", "_resumed"),
    *("_rate", "_fixed_rate"),
)
#: Marks a report with which a trainer's hook only says how far it has come.
TICK = "_hook"
_REPORT = msgspec.json.Decoder(dict[str, float | None])
TRAINING_PREFIXES = ("", "train_", "training_")
#: In order of preference: a test score stands in only where there is no other.
VALIDATION_PREFIXES = ("val_", "valid_", "validation_", "eval_", "dev_", "test_")
_HIGHER_IS_BETTER = (
    r"(^|_)(b?acc|\w*auc\w*|au[rp]\w+|f_?\d+|f_?(beta|measure)|m?a[pr]|m?iou|dice|dsc|jaccard|"
    r"\w*bleu|rouge\w*|meteor|cider|chrf|rewards?|rew|returns?|\w*score|em|exact_match|precision|"
    r"prec|recall|sensitivity|specificity|r2|psnr|s[dn]r|(ms)?ssim|pesq|stoi|n?dcg|mrr|hits?|hr|"
    r"top_?\d+|win|success|pass|spearman\w*|pearson\w*|corr\w*|mcc|kappa|qwk|likelihood|elbo|"
    r"[lu]as|pck|nmi|ari|silhouette|c_?index|concordance|fitness|sharpe)(\d*)($|[_@])"
)
_LOWER_IS_BETTER = (
    r"err|brier|(^|_)(r?msl?e|mae|s?mape|mase|nll|nloglik|ppl|perplexity|[wce]er|[fk]id|bp[bcd]|"
    r"cost|l[12]|b?ce|(cross_)?entropy|crossentropy|kld?|lpips|ece|crps|epe|[af]de|mpjpe|hd95|"
    r"dist(ance)?|regret|latency|(fid|kid|davies_bouldin)_score)($|_)"
)
_PROPORTION = r"acc|auc|(^|_)(f_?1|m?iou|dice|m?ap|precision|recall|top_?\d+)($|[_@])"
_LOSS = r"loss|(^|_)(nll|ppl|perplexity)($|_)"


def _fold(name: str) -> str:
    return re.sub(r"[\s/.-]+", "_", name.lower()).replace("accuracy", "acc")


def natural_mode(metric: str) -> Literal["min", "max"] | None:
    """Whether lower or higher is better, judged by the metric's name; None if unclear."""
    name = _fold(metric)
    if "loss" in name or re.search(_LOWER_IS_BETTER, name):
        return "min"
    return "max" if re.search(_HIGHER_IS_BETTER, name) else None


@lru_cache(maxsize=1024)
def is_loss(metric: str) -> bool:
    return bool(re.search(_LOSS, _fold(metric)))


@lru_cache(maxsize=1024)
def is_proportion(metric: str) -> bool:
    """Whether the metric is a score that cannot exceed 1, or 100 as a percentage."""
    return bool(re.search(_PROPORTION, _fold(metric)))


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

    training = spellings(TRAINING_PREFIXES)
    # Lightning's names for a value that is logged both at each step and for the epoch.
    stepwise = (f"{name}_step" for name in training)
    validation = (name + end for name in spellings(VALIDATION_PREFIXES) for end in ("", "_epoch"))
    return first([*training, *stepwise]), first(validation)


def forms(metric: str, names: Iterable[str]) -> tuple[str | None, str | None]:
    """Which of a report's names are the training and the validation form of `metric`."""
    return _forms(metric, tuple(names))


def is_test(metric: str, name: str | None) -> bool:
    """Whether `name` is a test score, and the user did not ask for it by that name."""
    return name is not None and "test" in _fold(name).split("_") and _fold(name) != _fold(metric)


def parse_lines(data: bytes) -> Iterator[dict[str, float | None]]:
    """Stored reports, one JSON object to a line. None is a value that was not finite."""
    for line in data.splitlines():
        try:
            report = _REPORT.decode(line)
        except ValueError:
            continue  # cut short by a full disk, or by the start of a tail
        if "step" in report and "time" in report:
            yield report
