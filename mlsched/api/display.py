"""Making a job's output, and any other text of a user's, safe and tidy to show."""

import codecs
import re

_ESCAPE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|[ -/]*[0-~])"
#: tqdm draws an inner bar by going down some lines, and then up again.
_NESTED_BAR = r"(\n{1,9})([^\n]{0,1000}?)((?:\x1b\[A)+)"
_CONTROL = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
_UNPRINTABLE = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
#: A line longer than this is shown in parts, without waiting for its end.
_MAX_HELD = 64 * 1024


def printable(text: str) -> str:
    """Return the text as one line, with every control character escaped."""
    if text.isprintable():
        return text
    return re.sub(_UNPRINTABLE, lambda match: match[0].encode("unicode_escape").decode(), text)


def _plain(text: str) -> str:
    return re.sub(_CONTROL, "", re.sub(_ESCAPE, "", text))


def _last_frame(line: str) -> str:
    """What a terminal would be showing after all of a progress bar's redraws."""
    return next(
        (frame for frame in reversed(line.split("\r")) if frame.strip()), line.rpartition("\r")[2]
    )


class Display:
    """Turns a stream of bytes into text without escape codes, with progress bars collapsed."""

    def __init__(self, redraw: bool = False) -> None:
        #: On a terminal, the unfinished line is shown and drawn again in place.
        self._redraw = redraw
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._shown = ""

    def feed(self, data: bytes) -> str:
        text = self._held + self._decoder.decode(data)
        if "\x1b[A" in text:
            text = re.sub(
                _NESTED_BAR,
                lambda bar: "\n" * (len(bar[1]) - len(bar[3]) // 3) + f"\r{bar[2]}\r",
                text,
            )
        whole, newline, self._held = text.rpartition("\n")
        text = _plain(whole)
        if "\r" in text:
            text = "\n".join(map(_last_frame, text.split("\n")))
        text += newline
        if "\r" in self._held:
            earlier, _, current = self._held.rpartition("\r")
            self._held = f"{_last_frame(_plain(earlier))}\r{current}"
        if len(self._held) > _MAX_HELD:
            text, self._held = text + _last_frame(_plain(self._held)), ""
        if not self._redraw:
            return text
        unfinished = _last_frame(_plain(self._held))
        shown, self._shown, text = self._shown, unfinished, text + unfinished
        return text.removeprefix(shown) if text.startswith(shown) else f"\r\x1b[K{text}"

    def finish(self) -> str:
        """Return any unfinished text, as a last line."""
        self._held += self._decoder.decode(b"", final=True)
        return self.feed(b"\n") if self._held else ""


def render(data: bytes) -> str:
    display = Display()
    return display.feed(data) + display.finish()
