"""A run's training time, and its progress line."""

import statistics
import time
from collections import deque
from datetime import timedelta

from unet_kit.utils import logger

LOG_INTERVAL = 5  # seconds
QUICK_FLAGS = "--recipe tuned --model unet --width 8 --target regions --minutes 5 --runs runs-quick"


class TrainingTimer:
    """Sums the step durations. Pauses, such as a laptop's sleep, are excluded."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.recent_durations: deque[float] = deque(maxlen=9)
        self.restart()

    def restart(self) -> None:
        """Exclude the time since the last step."""
        self.step_start = time.perf_counter()

    def record_step(self) -> None:
        duration = time.perf_counter() - self.step_start
        self.restart()
        self.recent_durations.append(duration)
        median = statistics.median_low(self.recent_durations)
        if len(self.recent_durations) == 1:  # the first step includes one-time setup
            duration = min(duration, 1)
        elif duration > 10 * median + 0.5:
            duration = median
        self.seconds += duration


class ProgressLogger:
    """Logs the throughput, and warns once if this run and the queued ones will take hours."""

    def __init__(self, queued_run_count: int) -> None:
        self.queued_run_count = queued_run_count
        self.has_warned = False
        self.previous: tuple[float, float] | None = None  # seconds and progress at the last line
        self.slice_count = 0

    def record_step(self, seconds: float, progress: float, batch_size: int) -> bool:
        """Return whether a line is due. The first step only starts the measurement."""
        if self.previous is None:
            self.previous = seconds, progress
            return False
        self.slice_count += batch_size
        return seconds - self.previous[0] >= LOG_INTERVAL

    def log_progress(self, seconds: float, progress: float, text: str) -> None:
        assert self.previous
        elapsed = seconds - self.previous[0]
        seconds_per_run = elapsed / max(progress - self.previous[1], 1e-12)
        remaining = timedelta(seconds=round((1 - progress) * seconds_per_run))
        logger.info(f"{text}, {self.slice_count / elapsed:.1f} slices/s, {remaining} left")

        hours = (1 - progress + self.queued_run_count) * seconds_per_run / 3600
        if hours > 1 and not self.has_warned:
            logger.warning(f"This will take {hours:.1f} hours. For a quick run, use {QUICK_FLAGS}")
            self.has_warned = True
        self.previous = seconds, progress
        self.slice_count = 0
