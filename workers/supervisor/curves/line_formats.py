"""The metrics that one line of output states, as opposed to those that it only mentions."""

import math
import re
from typing import NamedTuple

from .marks import Values

_LONGEST_WORD = 600

_NUMBER = r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
VALUE = rf"(?P<value>{_NUMBER}|[-+]?(?:nan|inf(?:inity)?))"
_PAIR = re.compile(
    r"(?<![\w/.])(?P<name>[a-z][\w/.@-]{0,63})(?:(?P<mark>['\"]?\s*[:=]\s*['\"]?)|\s+)"
    rf"(?:(?:tensor|np\.float\d+|array)\(\[?)?{VALUE}(?![\w/]|\.\d)(?P<percent>\s?%(?!\|))?"
    rf"(?: \(\s*(?P<average>{_NUMBER})\))?",
    re.IGNORECASE,
)
#: Each pattern rewrites one line format as `name: value`, or removes misleading text.
_REWRITES = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08]", ""),
        (r"^.{0,80}?\b(?-i:INFO|DEBUG|WARNING)\b(?::[\w.]+:)?", ""),
        (r"^\[?[\d/-]{5,10}[ T]\d\d:\d\d:\d\d[.,\d]*\]?", ""),
        (r"(?<!\S)\S*\.(?:ckpt|pth?|h5|hdf5|keras|safetensors|bin|pkl|npz|onnx|tar)\b\S*", ""),
        (r"(?-i:(?<=[a-z])(?=Loss|Acc))", "_"),
        (
            r"\b(\w*loss)(?: \([a-z ]+\))? (?:at|after|in) ((?:step|epoch|iter\w*) \d+)\s*[:=]",
            r"\2 \1:",
        ),
        (r"loss at (iter\w* +\d+) \|", r"\1"),
        (r"\bloss value:", "loss:"),
        (r"(\d,? )(\w*loss) is (?=\S+\s*$)", r"\1\2: "),
    )
]

#: The words for each part of the data, and the prefix that a metric of it gets.
SPLITS = {
    **dict.fromkeys(("train", "training"), ""),
    **dict.fromkeys(("val", "valid", "validation", "validating"), "val_"),
    **dict.fromkeys(("eval", "evaluation", "evaluating"), "eval_"),
    **dict.fromkeys(("test", "testing"), "test_"),
    "dev": "dev_",
}
HELD_OUT = tuple({prefix for prefix in SPLITS.values() if prefix})
SPLIT_WORD = re.compile(rf"(?<![\w/.-])({'|'.join(SPLITS)})(?![\w/-]|\.\w)", re.IGNORECASE)
#: Words that may go with a metric without changing which one it is.
_PLAIN = {"avg", "average", "mean", "running", "total", "batch", "epoch", "step", "current", "lm"}
#: Words that mark a value as a best so far, a setting or an auxiliary term.
_OTHER = {
    *("best", "lowest", "min", "minimum", "max", "target", "previous", "expected"),
    *("packet", "stop", "aux", "kl", "reg"),
}
#: Words that make the line a sentence.
_PROSE = {
    *("a", "an", "the", "is", "was", "are", "be", "been", "has", "have", "had", "will", "would"),
    *("should", "if", "we", "this", "that", "of", "to", "from", "by", "because", "using", "with"),
    *("when", "than", "not", "about", "until", "resumed", "resuming", "loaded", "restored"),
}
_GRADIENT = re.compile(r"grad|gnorm|(^|_)norm$")
#: Such as `train/lr`, `lr-Adam` or `current learning rate`, and not `min_lr` or `lr_decay`.
RATE_NAME = re.compile(
    r"(?<![\w/.-])(?<!base )(?<!min )(?<!max )(?<!initial )"
    r"(?:(?:train|training|optim|optimizer|cur|curr|current|last)[/_.])?"
    r"(?:lr|learning[ _-]?rate)(?:[/_](?:pg|group)?_?0|-[a-z]+(?:/pg1)?)?",
    re.IGNORECASE,
)
_RATE = re.compile(
    rf"{RATE_NAME.pattern}(?: of group 0)?(?: (?:is|to|set to|now))?['\"]?(?:\s*[:=]\s*|\s+)"
    rf"['\"]?(?:\w+\.?\w*\()?\[?(?P<value>{_NUMBER})(?![\w/%])",
    re.IGNORECASE,
)
RATE_CUES = (b"lr ", b"lr:", b"lr=", b"learning")
#: Source code, as tracebacks and warnings quote it, or the summary that ends a Hugging Face run.
_NOT_A_RECORD = re.compile(r"^\s+[\w.]+ [-+]?= [^\s,]+\s*$|^\w+ = 0\.?0?\s*$|'train_runtime'")


class Found(NamedTuple):
    values: Values
    #: The values, with running averages in their place for lines such as `Loss 0.4 (0.7)`.
    averages: Values
    #: The words that say whose values these are, such as `ema`, and the one just before a name.
    label: tuple[str, ...] = ()
    qualifier: str = ""
    #: The names of all its numbers, by which one kind of line is told from another.
    form: tuple[str, ...] = ()
    has_broken_gradient: bool = False


def number(text: str) -> float:
    return float(text.replace(",", ""))


def words(name: str) -> list[str]:
    return re.split(r"[\s_/.-]+", name.lower().replace("accuracy", "acc"))


def squeeze(line: str) -> str:
    """Remove long runs of blanks and very long words, on which patterns would backtrack."""
    return " ".join(word for word in line.split() if len(word) <= _LONGEST_WORD)


def tidy(line: str) -> str:
    if _NOT_A_RECORD.search(line[:200]):
        return ""
    line = squeeze(line)
    for pattern, replacement in _REWRITES:
        line = pattern.sub(replacement, line)
    return line


def learning_rate(line: str) -> float | None:
    lowered = line.lower()
    found = ("lr" in lowered or "rate" in lowered) and _RATE.search(squeeze(line))
    return rate if found and 0 <= (rate := number(found["value"])) < math.inf else None


def is_sentence(line: str) -> bool:
    found = _letters(line)
    return not (_PROSE.isdisjoint(found) and _OTHER.isdisjoint(found))


def _letters(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())


def find(line: str, wanted: set[str], positioned: bool, heading: str = "") -> Found:
    """The `wanted` quantities of a tidied line, and with them any accuracy.

    `positioned`: the line has a step or an epoch. `heading`: the prefix that the line above set.
    """
    pairs = list(_PAIR.finditer(line))
    gaps = [
        line[a.end() if a else 0 : b.start()] for a, b in zip([None, *pairs], pairs, strict=False)
    ]
    stray = _letters(_PAIR.sub(" ", line))
    only_fields = all(word in SPLITS or word in _PLAIN for word in stray)
    plain: dict[str, re.Match[str]] = {}
    qualified: list[tuple[str, re.Match[str]]] = []
    has_wanted = in_sentence = False
    qualifier = ""
    for pair, gap in zip(pairs, gaps, strict=True):
        before = _letters(re.sub(r"^\s*of \d+", "", gap))
        in_sentence = in_sentence or not _PROSE.isdisjoint(before)
        name, quantity = _name(pair["name"].lower(), wanted)
        if (
            not quantity
            or in_sentence
            or not _OTHER.isdisjoint(before)
            or (quantity == "loss" and pair["percent"])
        ):
            continue
        whole = pair["value"].lstrip("+-").isdigit()
        if not (
            positioned
            or (only_fields and (pair["mark"] or not whole))
            or (pair["mark"] and not whole)
        ):
            continue
        if SPLITS.keys().isdisjoint(words(name)):
            # The latest such word holds, as in `train loss 2.1 acc 0.4, val loss 2.2 acc 0.3`.
            splits = SPLIT_WORD.findall(line, 0, pair.start())
            name = (SPLITS[splits[-1].lower()] if splits else heading) + name
        has_wanted = has_wanted or quantity in wanted
        if re.search(r"[a-z] $", gap, re.IGNORECASE) and before[-1] not in {*SPLITS, *_PLAIN}:
            qualified.append((name, pair))
            qualifier = before[-1]
        else:
            plain.setdefault(name, pair)
    # `mse loss` is the loss if the line has no other. Of `recon loss` and `style loss`, neither is.
    names = [name for name, _ in qualified]
    chosen = (
        {name: pair for name, pair in qualified if names.count(name) == 1} | plain
        if has_wanted
        else {}
    )
    if not chosen:
        return Found({}, {})
    others = {"_".join(words(pair["name"])): number(pair["value"]) for pair in pairs}
    opening = _letters(_PAIR.sub(" ", line[: min(pair.start() for pair in chosen.values())]))
    return Found(
        {name: number(pair["value"]) for name, pair in chosen.items()},
        {name: number(pair["average"] or pair["value"]) for name, pair in chosen.items()},
        label=tuple(word for word in opening if word not in SPLITS and word not in _PLAIN),
        qualifier="" if plain else qualifier,
        form=tuple(others),
        has_broken_gradient=any(
            _GRADIENT.search(name) and not math.isfinite(value) for name, value in others.items()
        ),
    )


def _name(name: str, wanted: set[str]) -> tuple[str, str | None]:
    """The name to record, and the quantity that it names if that is one of interest."""
    parts = [word for word in words(name) if word not in SPLITS]
    if "_".join(parts) in wanted:
        return name, "_".join(parts)
    quantity = "_".join(word for word in parts if word not in _PLAIN)
    if not _PLAIN.isdisjoint(parts):
        name = "_".join(word for word in words(name) if word not in _PLAIN)
    return name, quantity if quantity in wanted or quantity == "acc" else None


def quantity(name: str, wanted: set[str]) -> str | None:
    """Which of the `wanted` quantities the name stands for."""
    return found if (found := _name(name, wanted)[1]) in wanted else None
