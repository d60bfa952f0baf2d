import threading

from jitviz.views.hosts import pump


def test_a_new_view_does_not_wait_out_the_rest_after_a_costly_update(monkeypatch):
    monkeypatch.setattr(pump, "rest_after", lambda seconds: 3600)
    first, second = threading.Event(), threading.Event()

    def go_on():
        first.set()
        return not second.is_set()

    def finish():
        pump.stop(go_on)
        second.set()
        return False

    pump.start(go_on)
    assert first.wait(60)
    pump.start(finish)
    has_run = second.wait(60)
    monkeypatch.undo()
    pump.start(lambda: False)  # another test's view may have kept the thread resting
    assert has_run
