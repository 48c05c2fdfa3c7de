"""Follows `@serve.batch` and `@serve.multiplexed`, for the status. Other code is not slowed."""

from collections import Counter, deque
from typing import Any

from .. import names
from .hooks import Hooks

_RECENT_BATCHES = 32


class DecoratorStats:
    def __init__(self) -> None:
        self._hooks = Hooks()
        self._batches: dict[Any, deque[int]] = {}  # the latest sizes, by Serve's queue
        self._evictions = Counter[Any]()  # by Serve's cache of models
        if not names.DECORATORS.lost:
            from ray.serve.batching import _BatchQueue
            from ray.serve.multiplex import _ModelMultiplexWrapper as Cache

            self._hooks.observe_result(_BatchQueue, "wait_for_batch", self._count_batch)
            self._hooks.observe(Cache, "load_model", self._find_cache)
            self._hooks.observe(Cache, "unload_model_lru", self._count_eviction)

    def read(self) -> dict[str, float]:
        """A batched method's figures have its name after a space. Any thread may call this."""
        stats: dict[str, float] = {}
        for queue, recent in self._batches.copy().items():
            if sizes := recent.copy():
                method = getattr(queue, "_function_name", "")
                stats[f"batch_mean {method}"] = sum(sizes) / len(sizes)
                stats[f"batch_largest {method}"] = max(sizes)
                stats[f"batch_limit {method}"] = queue.max_batch_size
        if caches := dict(self._evictions):
            stats["models"] = sum(len(cache.models) for cache in caches)
            stats["model_limit"] = sum(cache.max_num_models_per_replica for cache in caches)
            stats["model_evictions"] = sum(caches.values())
        return stats

    def close(self) -> None:
        self._hooks.remove_all()

    def _count_batch(self, arguments: tuple[Any, ...], _keywords: Any, batch: Any) -> None:
        # Newer releases also return the size, which the user's `batch_size_fn` may have computed.
        size = batch[1] if isinstance(batch, tuple) else len(batch)
        self._batches.setdefault(arguments[0], deque(maxlen=_RECENT_BATCHES)).append(size)

    def _find_cache(self, arguments: tuple[Any, ...], _keywords: Any, _result: Any) -> None:
        self._evictions.setdefault(arguments[0], 0)

    def _count_eviction(self, arguments: tuple[Any, ...], _keywords: Any, _result: Any) -> None:
        self._evictions[arguments[0]] += 1
