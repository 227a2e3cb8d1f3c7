"""A stand-in for the kubelet's side of one container's log, with rotation and dead connections.

Like the kubelet, it serves a new request only from the newest file, while an open stream goes on
into the next. tests/cluster/test_long_logs.py checks that against the real one.
"""

from contextlib import suppress
from datetime import datetime, timedelta, timezone

from tests.support.api_server import ApiServer


class Kubelet(ApiServer):
    def __init__(self):
        super().__init__()
        # A cluster node's timestamps are in its own time zone.
        self.started_at = datetime.now(timezone(timedelta(hours=9)))
        self.is_running, self.is_gone, self.streams = True, False, []
        self._clock, self._file, self.asked = self.started_at, [], 0

    async def print(self, *lines, after=1):
        """Each line comes `after` seconds later than the one before it."""
        for line in lines:
            self._clock += timedelta(seconds=after)
            stamp = self._clock.isoformat(timespec="microseconds").replace("+", "000+")
            self._file.append((self._clock, f"{stamp} {line}".encode()))
            for stream in self.streams:
                with suppress(ConnectionError):
                    await stream.write(self._file[-1][1])

    def append(self, text):
        """Adds to an unfinished last line, which no stream is reading."""
        at, line = self._file.pop()
        self._file.append((at, line + text.encode()))

    def rotate(self):
        self._file = []

    def drop_in_silence(self):
        self.streams = []

    def exit(self):
        self.is_running = False
        for stream in self.streams:
            stream.end()

    async def _answer(self, request):
        query = request.query
        self.asked += 1
        if self.is_gone:
            await request.reply({"message": "not found"}, 404)
            return
        lines = self._file[len(self._file) - int(query.get("tailLines", len(self._file))) :]
        since = datetime.fromisoformat(query.get("sinceTime", "2000-01-01T00:00:00Z"))
        text = b"".join(line for at, line in lines if at >= since)
        await request.write(text[: int(query.get("limitBytes", len(text)))])
        if "follow" in query and self.is_running:
            self.streams.append(request)
        else:
            request.end()
