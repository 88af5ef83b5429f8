import threading
import time


class Clock:
    """Stands in for the `time` module. Sleeping moves it on at once."""

    def __init__(self):
        self.now, self._lock = 0.0, threading.Lock()

    def monotonic(self):
        return self.now

    def time(self):
        return self.now

    def sleep(self, seconds):
        with self._lock:
            self.now += seconds
        time.sleep(0)
