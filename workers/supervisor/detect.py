"""Finding a loss in what an unmodified script prints."""

import math
import re

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08]")
_NUMBER = r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_VALUE = rf"(?P<value>{_NUMBER}|[-+]?(?:nan|inf(?:inity)?))"
_PAIR = re.compile(
    r"(?<![\w/.])(?P<name>[a-z][\w/.@-]*)(?:(?P<mark>['\"]?\s*[:=]\s*['\"]?)|\s+)"
    rf"(?:(?:tensor|np\.float\d+|array)\(\[?)?{_VALUE}(?![\w/]|\.\d)(?P<percent>\s?%(?!\|))?",
    re.IGNORECASE,
)
_COUNT = r"['\"]?\s*[:=#]?\s*['\"]?\[?\s*(\d{1,3}(?:,\d{3})+(?!\d)|\d+(?:\.\d+)?)"
_OF_TOTAL = r"(?:\s*(?:/|of)\s*(\d+))?"
_STEP = re.compile(
    rf"(?<![\w/])(?:(?:global|train)[_ /])?(?:steps?|iter(?:ation)?|batch(?:_idx)?)"
    rf"{_COUNT}{_OF_TOTAL}",
    re.IGNORECASE,
)
_EPOCH = re.compile(rf"(?<![\w])(?:epoch|ep){_COUNT}", re.IGNORECASE)
#: The count of a progress bar, or of Keras's lines, or `[640/60000`.
_FRACTION = re.compile(
    r"(?:^\s*|\|\s*|(?<![a-z] )(?<!:\s)\[\s*)(\d+)/\s*(\d+)(?![\w/])", re.IGNORECASE
)
_WORD_BEFORE = re.compile(r"([a-z]+)[ \t]$", re.IGNORECASE)

_SPLITS = {"train", "training", "val", "valid", "validation", "eval", "test", "dev"}
_SPLIT_WORD = re.compile(rf"(?<![\w/.-])({'|'.join(_SPLITS)})(?![\w/.-])", re.IGNORECASE)
#: Words that may stand before a metric without changing which one it is.
_PLAIN = {"avg", "average", "mean", "running", "total", "batch", "epoch", "step", "current", "lm"}
#: Words that make it another quantity, or a remark about it.
_OTHER = {
    "best",
    "lowest",
    "min",
    "minimum",
    "max",
    "target",
    "previous",
    "expected",
    "packet",
    "stop",
}
_PROSE = {
    *("a", "an", "the", "is", "was", "are", "be", "been", "has", "have", "had", "will", "would"),
    *("should", "if", "we", "i", "it", "this", "that", "of", "to", "from", "by", "because"),
    *("using", "with", "when", "than", "not", "about", "until", "saving", "saved"),
}

Values = dict[str, float]


def _number(text: str) -> float:
    return float(text.replace(",", ""))


def _words(name: str) -> list[str]:
    return re.split(r"[\s_/.-]+", name.lower().replace("accuracy", "acc"))


class Detector:
    """Reads lines in order. It remembers the epoch and step, which many lines give only in part."""

    def __init__(self, metric: str, pattern: str | None) -> None:
        self._metric = metric
        self._pattern = re.compile(pattern) if pattern else None
        own = [word for word in _words(metric) if word not in _SPLITS] or _words(metric)
        self._main = {"loss", "_".join(own)}
        #: A line without one of these, in lower case, is not worth parsing.
        self.cues = () if pattern else (b"loss", b"epoch", own[0].encode())
        self._epoch: float | None = None
        self._last: tuple[float | None, float, float | None, list[str]] | None = None
        self._step_base = 0.0
        self._on_bar: Values = {}

    def read(self, line: str, redrawn: bool = False) -> Values | None:
        """The line's metrics, with `step` and `epoch` where known. `redrawn`: it ended in CR."""
        line = _ESCAPES.sub("", line)
        if self._pattern:
            return self._match(self._pattern, line)
        if epoch := _EPOCH.search(line):
            self._epoch = _number(epoch[1])
        step = _STEP.search(line) or _FRACTION.search(line)
        values = self._pairs(line, positioned=bool(step or epoch))
        if is_bar := redrawn or "%|" in line:
            # A bar shows its last values again at each redraw. Only a change is news.
            values = {n: v for n, v in values.items() if self._on_bar.get(n) != v}
            self._on_bar.update(values)
        if not values:
            return None
        if step:
            total = float(step[2]) if step[2] else None
            values["step"] = self._global_step(_number(step[1]), total, sorted(values), is_bar)
        elif self._last:
            values["step"] = self._step_base + self._last[1]
        elif epoch and self._epoch is not None and "." not in epoch[1]:
            values["step"] = self._epoch
        if self._epoch is not None:
            values["epoch"] = self._epoch
        return values

    def _match(self, pattern: re.Pattern[str], line: str) -> Values | None:
        if not (match := pattern.search(line)):
            return None
        names = {index: name for name, index in pattern.groupindex.items()}
        values: Values = {}
        for index, text in enumerate(match.groups(), start=1):
            if text and (number := re.match(rf"\s*{_VALUE}", text, re.IGNORECASE)):
                values.setdefault(names.get(index, self._metric), _number(number["value"]))
        measured = [name for name in values if name not in ("step", "epoch")]
        only_name = pattern.groupindex.keys() - {"step", "epoch"}
        if len(only_name) == len(measured) == 1 and self._metric not in measured[0]:
            values[self._metric] = values.pop(measured[0])
        if "step" not in values and (step := _STEP.search(line) or _EPOCH.search(line)):
            values["step"] = _number(step[1])
        return values if measured else None

    def _pairs(self, line: str, positioned: bool) -> Values:
        values: Values = {}
        has_main = False
        stray = re.findall(r"[a-z]+", _PAIR.sub(" ", line).lower())
        is_prose = not _PROSE.isdisjoint(stray)
        only_fields = all(word in _SPLITS or word in _PLAIN for word in stray)
        for pair in _PAIR.finditer(line):
            name, split, base = self._name(pair, line)
            if base not in self._main and base != "acc":
                continue
            whole = pair["value"].lstrip("+-").isdigit()
            if pair["mark"]:
                doubtful = (whole and not only_fields) or is_prose
                accepted = positioned or not doubtful
            else:
                accepted = not is_prose and (positioned or (only_fields and not whole))
            if accepted and not (base == "loss" and pair["percent"]):
                values.setdefault(f"{split}_{name}" if split else name, _number(pair["value"]))
                has_main = has_main or base in self._main
        return values if has_main else {}

    def _name(self, pair: re.Match[str], line: str) -> tuple[str, str | None, str | None]:
        """The name to record, a split to put before it, and the quantity that it names."""
        name = pair["name"].lower()
        words = _words(name)
        before = _WORD_BEFORE.search(line[max(0, pair.start() - 16) : pair.start()])
        word = before[1].lower() if before else None
        if word in _OTHER or word == "the":
            return name, None, None
        base = "_".join(w for w in words if w not in _SPLITS)
        if base not in self._main:
            base = "_".join(w for w in words if w not in _SPLITS and w not in _PLAIN)
            if not _PLAIN.isdisjoint(words):
                name = "_".join(w for w in words if w not in _PLAIN)
        if not _SPLITS.isdisjoint(words):
            return name, None, base
        # The latest such word holds, as in `train loss 2.1 acc 0.4, val loss 2.2 acc 0.3`.
        split = ["train", *_SPLIT_WORD.findall(line, 0, pair.start())][-1].lower()
        return name, None if split in ("train", "training") else split, base

    def _global_step(
        self, step: float, total: float | None, names: list[str], is_bar: bool
    ) -> float:
        """Count on across epochs, where a script's own step starts again with each."""
        if self._last:
            epoch, last, last_total, last_names = self._last
            whole_again = step == total and names == last_names and not is_bar
            if step < last or (step == last and (epoch != self._epoch or whole_again)):
                self._step_base += last_total or last + (step == 0)
        self._last = (self._epoch, step, total, names)
        return self._step_base + step if math.isfinite(step) else self._step_base
