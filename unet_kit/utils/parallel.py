"""Process patients on a thread pool. NumPy, zlib and torch release the GIL."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from unet_kit.utils import logger
from unet_kit.utils.errors import UserError

CORE_COUNT = os.process_cpu_count() or 1
WORKER_COUNT = min(8, CORE_COUNT)


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], worker_count: int = WORKER_COUNT
) -> Iterator[R]:
    """Like `map`. Few results are buffered, so memory does not grow with the item count."""
    with ThreadPoolExecutor(worker_count) as pool:
        yield from pool.map(function, items, buffersize=worker_count + 1)


def map_skipping_errors[T, R](
    function: Callable[[T], R], items: Iterable[tuple[str, T]], worker_count: int = WORKER_COUNT
) -> Iterator[tuple[T, R]]:
    """Yield (item, result) for each (name, item). Log and skip items that raise a UserError."""

    def call_function(named_item: tuple[str, T]) -> tuple[T, R] | None:
        name, item = named_item
        try:
            return item, function(item)
        except UserError as error:
            logger.warning(f"{name}: skipped: {error}")
            return None

    return filter(None, map_in_threads(call_function, items, worker_count))
