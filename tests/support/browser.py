"""Drives headless Chromium with real key presses and clicks, through the DevTools protocol on a pipe."""

import base64
import itertools
import json
import os
import select
import subprocess
import tempfile
from pathlib import Path

PROGRAM = os.environ.get("FERRY_CHROMIUM", "chromium")
"""`.ci/run` sets the variable, which makes a missing browser a failure and not a reason to skip."""

_FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--log-level=3",
    "--disable-dev-shm-usage",
    "--disable-extensions",
    # The browser itself reaches no host, and a notebook's frames stay in the process of their page.
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--disable-features=IsolateSandboxedIframes",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # It refuses to start its sandbox as root.
]
_KEY_CODES = {
    "Tab": 9, "Enter": 13, "Escape": 27, "PageUp": 33, "PageDown": 34, "End": 35, "Home": 36,
    "ArrowLeft": 37, "ArrowUp": 38, "ArrowRight": 39, "ArrowDown": 40,
}  # fmt: skip
_PATIENCE = 120


class Browser:
    """One tab. `requests` and `complaints` tell what its page has asked for, and what went wrong."""

    def __init__(self):
        self._profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        # Chromium reads commands from descriptor 3, and answers on 4.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh"]
        self._process = subprocess.Popen(
            [*shell, PROGRAM, *_FLAGS, f"--user-data-dir={self._profile.name}", "about:blank"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._numbers, self._unread, self._session, self._events = itertools.count(1), b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def close(self):
        with self._profile, self._process:
            self._process.stdin.close()  # The browser ends when its pipe does.

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], _PATIENCE)[0], "Chromium does not answer."
            more = os.read(self._process.stdout.fileno(), 1 << 20)
            assert more, f"{PROGRAM} has ended."
            self._unread += more
        raw, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(raw)
        if "method" in message:
            self._events.append(message)
        return message

    def call(self, method, **params):
        number = next(self._numbers)
        command = {"id": number, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != number:
            pass
        assert "error" not in message, message
        return message["result"]

    def _seen(self, *methods):
        return [event["params"] for event in self._events if event["method"] in methods]

    @property
    def requests(self):
        return [event["request"]["url"] for event in self._seen("Network.requestWillBeSent")]

    @property
    def complaints(self):
        return self._seen("Runtime.exceptionThrown", "Log.entryAdded")

    def open(self, file, width=1280, height=800, scheme="light", scale=1):
        self.resize(width, height, scale)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self._events.clear()
        self.call("Page.navigate", url=Path(file).resolve().as_uri())
        while not self._seen("Page.loadEventFired"):
            self._receive()
        return self

    def resize(self, width, height, scale=1):
        size = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def evaluate(self, expression, frame=None):
        """Returns the value of a JavaScript expression, in the page or in its frame of that number."""
        where = {}
        if frame is not None:
            frames = self.call("Page.getFrameTree")["frameTree"]["childFrames"]
            world = self.call("Page.createIsolatedWorld", frameId=frames[frame]["frame"]["id"])
            where = {"contextId": world["executionContextId"]}
        answer = self.call(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True, **where
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, expression="e.textContent", frame=None):
        """Returns the value of `expression` for each element `e` that the CSS selector matches."""
        return self.evaluate(
            f"Array.from(document.querySelectorAll({json.dumps(selector)}), e => {expression})", frame
        )

    def settle(self):
        """Waits until the page has handled a scroll or a new size, and has been drawn."""
        self.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def press(self, *keys):
        """Each key is a character, or a name such as "Enter"."""
        for key in keys:
            event = {"key": key, "windowsVirtualKeyCode": _KEY_CODES.get(key, 0)}
            text = {"Enter": "\r"}.get(key, "" if key in _KEY_CODES else key)
            self.call("Input.dispatchKeyEvent", type="keyDown", text=text, **event)
            self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def click(self, selector, text=""):
        """Clicks near the top left corner of the first match whose text starts with `text`."""
        boxes = self.each(selector, "[e.textContent, e.getBoundingClientRect().toJSON()]")
        box = next(box for content, box in boxes if content.startswith(text))
        for kind in ("mousePressed", "mouseReleased"):
            point = {"x": box["x"] + 6, "y": box["y"] + 6}
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **point)

    def screenshot(self):
        self.settle()
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])
