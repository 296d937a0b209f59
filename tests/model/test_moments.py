from datetime import UTC, datetime

import pytest

from mlsched.spec.moments import deadline, upcoming

WEDNESDAY = datetime(2030, 1, 2, 15, 0)


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        "now": 0,
        "90m": 5400,
        "in 2 hours": 7200,
        "now+1hour": 3600,
        "+1d": 86400,
        "18:00": "2030-01-02 18:00",
        "18:00:30": "2030-01-02 18:00:30",
        "9:30": "2030-01-03 09:30",
        "6 PM": "2030-01-02 18:00",
        "noon": "2030-01-03 12:00",
        "midnight": "2030-01-03 00:00",
        "tomorrow": "2030-01-03 00:00",
        "Tomorrow at 9am": "2030-01-03 09:00",
        "9pm tomorrow": "2030-01-03 21:00",
        "tonight 11:00": "2030-01-02 23:00",
        "tonight 2am": "2030-01-03 02:00",
        "mon 8:30": "2030-01-07 08:30",
        "next Friday": "2030-01-04 00:00",
        "wednesday 9am": "2030-01-09 09:00",
        "Jan 31 18:00": "2030-01-31 18:00",
        "1 January": "2031-01-01 00:00",
        "2030-02-01": "2030-02-01 00:00",
        "2030-02-01 6pm": "2030-02-01 18:00",
        "2030/02/01 7:00": "2030-02-01 07:00",
        "2030-02-01T18:00Z": "2030-02-01 18:00+00:00",
    }.items(),
)
def test_times_as_people_type_them(text, expected):
    found = upcoming(text, WEDNESDAY)
    assert found == (datetime.fromisoformat(expected) if isinstance(expected, str) else expected)


@pytest.mark.parametrize(
    "text",
    ["", "soon", "25:00", "1/2", "01.02.2030 9:00", "9am XYZ", "tonight", "-1h", "2030-13-01"],
)
def test_what_is_unclear_is_refused(text):
    with pytest.raises(ValueError, match=r"expected|unclear"):
        upcoming(text, WEDNESDAY)


def test_a_deadline_in_hours_minutes_and_seconds_is_a_duration():
    assert deadline("1:30:00") == 5400
    assert deadline(moment := datetime(2030, 1, 1, tzinfo=UTC)) == moment
