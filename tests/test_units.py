import pytest

from orchestrator.units import parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [(90, 90), ("90s", 90), ("1.5m", 90), ("2 H", 7200), ("1d", 86400), ("1h 30min", 5400), ("1:02:05", 3725)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


def test_milliseconds_are_not_minutes():
    assert parse_duration("500ms") == 0.5


@pytest.mark.parametrize("text", ["", "0", "-1s", "nan", "inf", "1e999", "soon", "5 parsecs", "1:30", "1,5m", True])
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match="Write"):
        parse_duration(text)
