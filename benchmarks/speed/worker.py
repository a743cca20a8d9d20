"""One contender of one case, in a process of its own.

    python -m benchmarks.speed.worker MODULE:FUNCTION NAME CASE

FUNCTION takes the case and the name, and gives a runner for each workload and facts to record.
The worker warms the runners, saves their answers, and prints the facts. Then each line of its
input names a runner's method, and gets one line back. All lines are JSON.

It needs only NumPy, since PyTorch's interpreter runs it too.
"""

import ctypes
import gc
import importlib
import itertools
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.speed import kernels
from benchmarks.speed.cases import Case

_WARM_UP = 5


class Runner:
    """A subclass has `call(request, wait)`, which gives the answer if it waits.

    Requests are taken in turn. Times are milliseconds. A queued call finds its inputs on the
    device, and a waited one starts from NumPy arrays.
    """

    expected = None
    """The right answers, where the weights are not the original's."""

    clients = 8

    def __init__(self, batches, bucketed=lambda batch: batch):
        self._batches, self._bucketed = batches, bucketed
        self.requests = [self.placed(bucketed(batch)) for batch in batches]

    def placed(self, batch):
        return batch

    def round_trip(self, batch):
        return self.call(self.placed(batch), True)

    def warm_up(self):
        for turn in (self.concurrent, self.waited, self.queued):  # The first compiles side by side.
            turn(_WARM_UP + 2 * len(self.requests))

    def answers(self):
        rows = (len(next(iter(batch.values()))) for batch in self._batches)
        return [self.call(x, True)[:count] for x, count in zip(self.requests, rows, strict=True)]

    def waited(self, calls):
        stamps = [time.perf_counter()]
        for batch in _in_turn(self._batches, calls):
            self.round_trip(self._bucketed(batch))
            stamps.append(time.perf_counter())
        return (np.diff(stamps) * 1000).tolist()

    def concurrent(self, calls):
        """The time for each call, when several clients each wait for theirs."""
        batches = map(self._bucketed, _in_turn(self._batches, calls))
        with ThreadPoolExecutor(self.clients) as pool:
            start = time.perf_counter()
            list((pool.map if self.clients > 1 else map)(self.round_trip, batches))
            return (time.perf_counter() - start) * 1000 / calls

    def queued(self, calls):
        *earlier, last = _in_turn(self.requests, calls)
        start = time.perf_counter()
        for request in earlier:
            self.call(request, False)
        self.call(last, True)
        return (time.perf_counter() - start) * 1000 / calls

    def kernels(self, calls):
        return kernels.profile(self, calls)

    def problem(self):
        return None


def _in_turn(items, count):
    return list(itertools.islice(itertools.cycle(items), count))


def main(maker, name, encoded):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print.
    case = Case(*json.loads(encoded))
    module, function = maker.split(":")
    make = getattr(importlib.import_module(f"benchmarks.speed.{module}"), function)
    runners, facts = make(case, name)
    arrays = {}
    for workload, runner in runners.items():
        runner.warm_up()
        # The answers come last, from the CUDA graph where a contender records one.
        arrays[workload] = np.concatenate(runner.answers())
        if runner.expected is not None:
            arrays[f"{workload} expected"] = np.concatenate(runner.expected)
    np.savez(case.path(f"{name}.npz"), **arrays)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Others are still building, and need the memory.
    streams = {workload: len(runner.requests) for workload, runner in runners.items()}
    print(json.dumps({"streams": streams, "facts": facts}), file=replies)
    for line in sys.stdin:
        workload, method, *arguments = json.loads(line)
        print(json.dumps(getattr(runners[workload], method)(*arguments)), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
