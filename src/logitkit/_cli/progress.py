"""Progress on stderr."""

import sys
import time


class Progress:
    """Shows a percentage after a delay: in place on a terminal, and else a line for each 10%."""

    DELAY_SECONDS = 2.0

    def __enter__(self) -> "Progress":
        self.start, self.shown = time.monotonic(), -1
        self.terminal = sys.stderr.isatty()
        return self

    def __call__(self, share: float) -> None:
        percent = int(100 * share) if self.terminal else 10 * int(10 * share)
        if percent > self.shown and time.monotonic() - self.start >= self.DELAY_SECONDS:
            self.shown = percent
            end = "\r" if self.terminal else "\n"
            print(f"{percent}% done", end=end, file=sys.stderr, flush=True)

    def __exit__(self, *exception: object) -> None:
        if self.terminal and self.shown >= 0:
            print(" " * len("100% done"), end="\r", file=sys.stderr, flush=True)
