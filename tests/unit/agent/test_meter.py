import pytest

from gateway.agent import meter


def test_the_error_of_a_meter_that_cannot_start_does_not_grow_with_each_reading(monkeypatch):
    monkeypatch.setattr(meter, "_error", RuntimeError("this Ray lacks a name"))

    def frames():
        with pytest.raises(RuntimeError, match="lacks a name") as raised:
            meter.read(None)
        return len(raised.traceback)

    assert frames() == frames()
