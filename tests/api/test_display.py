from hypothesis import given, settings
from hypothesis import strategies as st

from mlsched.api.display import Display, printable, render


def test_a_progress_bar_is_collapsed_to_its_last_frame():
    assert render(b"start\r\n 1%\r50%\r100%\r\ndone") == "start\n100%\ndone\n"


def test_a_bar_inside_a_bar_is_collapsed_too():
    frames = b"".join(b"\n\rinner %d\x1b[A\router %d" % (n, n) for n in range(50))
    assert render(frames + b"\ndone\n") == "outer 49\ndone\n"


def test_broken_utf8_and_escape_codes_do_no_harm():
    assert render(b"\xff\x1b]0;title\x07\x1b[2J\x1b[31mred\x07\tx\n") == "\ufffdred\tx\n"


def test_an_endless_line_is_shown_without_waiting_for_its_end():
    display = Display()
    assert len("".join(display.feed(b"x" * 50_000) for _ in range(10))) >= 400_000


def test_on_a_terminal_a_bar_is_redrawn_in_place():
    display = Display(redraw=True)
    assert [display.feed(part) for part in (b"a 1%", b"\ra 2%", b" ok\n")] == [
        "a 1%",
        "\r\x1b[Ka 2%",
        " ok\n",
    ]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["a", "é", "\r", "\n", "\x1b[1m", "\r\n"])), st.integers(1, 5))
def test_the_text_does_not_depend_on_how_the_bytes_arrive(parts, size):
    data, display = "".join([*parts, "\n"]).encode(), Display()
    pieces = [display.feed(data[i : i + size]) for i in range(0, len(data), size)]
    assert "".join(pieces) == render(data)


def test_a_name_stays_on_its_line():
    assert printable("a\nb\x1b[2Jé") == "a\\nb\\x1b[2Jé"
