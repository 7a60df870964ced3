import pytest

from tests.support.speculation import draft_lengths


@pytest.fixture
def any_lengths(monkeypatch):
    draft_lengths(monkeypatch, 0, 0, 1, 2, 3, 4, 7)
