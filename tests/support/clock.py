"""A `Clock` that moves only when a test moves it."""


class ManualClock:
    def __init__(self, time=0.0):
        self.time, self._timers = time, []

    def now(self):
        return self.time

    def call_later(self, seconds, callback):
        self._timers.append((self.time + seconds, callback))

    def advance(self, seconds):
        self.time += seconds
        due = [timer for timer in self._timers if timer[0] <= self.time]
        self._timers = [timer for timer in self._timers if timer[0] > self.time]
        for _, callback in sorted(due, key=lambda timer: timer[0]):
            callback()
