"""An ordered parallel map with bounded memory."""

import collections
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], thread_count: int
) -> Generator[Result]:
    """Yields `function(item)` for each of `items` in order, and computes at most `thread_count + 1` results ahead."""
    if len(items) == 1:
        yield function(items[0])
        return
    futures: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
