"""Drives headless Chromium over its DevTools pipe, so that no port is opened and no host is looked up."""

import itertools
import json
import os
import select
import shutil
import subprocess

import pytest

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--autoplay-policy=no-user-gesture-required",
]


class Browser:
    def __init__(self, profile):
        program = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
        flags = [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        # Chromium reads commands from descriptor 3 and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", program, *flags, "about:blank"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._numbers, self._buffer, self._session, self.events = itertools.count(1), b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def close(self):
        self._process.stdin.close()  # Chromium ends when its pipe does.
        self._process.wait(60)
        self._process.stdout.close()

    def _receive(self):
        while b"\0" not in self._buffer:
            assert select.select([self._process.stdout], [], [], 120)[0], "Chromium does not answer"
            data = self._process.stdout.read(1 << 20)
            assert data, "Chromium has ended"
            self._buffer += data
        text, _, self._buffer = self._buffer.partition(b"\0")
        self.events.append(json.loads(text))
        return self.events[-1]

    def call(self, method, **params):
        number = next(self._numbers)
        message = {"id": number, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self._receive()).get("id") != number:
            pass
        assert "result" in answer, answer
        return answer["result"]

    def open(self, file, width=1280):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False)
        self.events.clear()
        self.call("Page.navigate", url=file.as_uri())
        while not self._seen("Page.loadEventFired"):
            self._receive()

    def _seen(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def wait_for(self, condition):
        self.evaluate(
            f"new Promise(done => {{ const poll = () => ({condition}) ? done() : setTimeout(poll, 20); poll() }})"
        )

    def text(self, selector):
        return self.evaluate(f"document.querySelector({selector!r}).innerText")

    def point(self, selector):
        """Scrolls an element to the middle of the window, and returns where its centre is."""
        return self.evaluate(
            f"{{ const e = document.querySelector({selector!r}); e.scrollIntoView({{block: 'center'}});"
            "const box = e.getBoundingClientRect(); [box.x + box.width / 2, box.y + box.height / 2] }"
        )

    def mouse(self, kind, x, y, **more):
        self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, **{"button": "left", "clickCount": 1, **more})

    def click(self, selector, **more):
        x, y = self.point(selector)
        self.mouse("mouseMoved", x, y, button="none")
        for kind in ("mousePressed", "mouseReleased"):
            self.mouse(kind, x, y, **more)

    def faults(self):
        """Returns the page's uncaught exceptions, logged errors and requests to a network."""
        urls = [event["request"]["url"] for event in self._seen("Network.requestWillBeSent")]
        errors = [event for event in self._seen("Log.entryAdded") if event["entry"]["level"] == "error"]
        remote = [url for url in urls if not url.startswith(("file:", "blob:", "data:"))]
        return self._seen("Runtime.exceptionThrown") + errors + remote
