"""Check one case's contenders, and time them in turns."""

import contextlib

import numpy as np

from benchmarks.speed.processes import Failure, say

_LIMIT, _INT8_LIMIT = 1e-3, 1e-2
"""The largest distance from the right answer."""
_TOKENS_LIMIT = 0.1
"""The share that may differ. Rounding tips a near tie, and the tokens after it follow."""
_WAITED_MS, _QUEUED_MS, _FEWEST_CALLS, _MOST_CALLS = 50, 120, 3, 250
_FEWEST_CONCURRENT = 32
_PATIENCE = 60


async def race(contenders, workload, rounds, gives_tokens=False):
    """A row for each contender: its figures, or its problem."""
    ready = {name: c for name, c in contenders.items() if not isinstance(c, str)}
    rows = {name: {"problem": contenders[name]} for name in contenders if name not in ready}
    turns = {name: [] for name in ready}

    def asker(name):
        return lambda *message: ready[name].process.ask([workload, *message], _PATIENCE)

    @contextlib.contextmanager
    def dropping(name):
        try:
            yield
        except Failure as failure:
            rows[name] = {"problem": str(failure)}
            del turns[name]

    for name in list(turns):
        with dropping(name):
            rows[name] = {"error": _checked(name, ready, workload, gives_tokens)}
    for _ in range(rounds):
        # The original is slow, and no close ratio rests on it.
        for name in [name for name in turns if name != "original" or not turns[name]]:
            with dropping(name):
                turns[name].append(await _turn(asker(name), ready[name].streams[workload]))
    for name in list(turns):
        with dropping(name):
            if problem := await asker(name)("problem"):
                raise Failure(problem)
            waited, queued, concurrent = zip(*turns[name], strict=True)
            average = np.mean if ready[name].streams[workload] > 1 else np.median
            rows[name] |= {
                "queued_ms": _short(np.median(queued)),
                "waited_ms": _short(average(np.concatenate(waited))),
                "concurrent_ms": _short(np.median(concurrent)),
                "queued_spread": _short(max(queued) / min(queued)),
            }
    return {name: rows[name] for name in contenders}


async def profiles(contenders, workload):
    """The kernels of each contender but the original."""
    found = {}
    for name, contender in contenders.items():
        if name != "original" and not isinstance(contender, str):
            message = [workload, "kernels", max(contender.streams[workload], _FEWEST_CALLS)]
            try:
                found[name] = await contender.process.ask(message, _PATIENCE)
            except Failure as failure:
                say(f"no profile of {name}: {failure}")
    return found


async def _turn(ask, stream):
    """A stream is run whole, since its requests differ."""
    guess = await ask("queued", _FEWEST_CALLS)  # It also wakes the GPU.
    waited, queued = (
        stream if stream > 1 else int(np.clip(budget / guess, _FEWEST_CALLS, _MOST_CALLS))
        for budget in (_WAITED_MS, _QUEUED_MS)
    )
    times = await ask("waited", waited), await ask("queued", queued)
    return *times, await ask("concurrent", max(queued, _FEWEST_CONCURRENT))


def _checked(name, ready, workload, gives_tokens):
    """Against the original, or XLA's program where the original did not run."""
    answers = ready[name].answers
    expected = answers.get(f"{workload} expected")
    if expected is None:
        reference = ready.get("original") or ready.get("xla")
        if reference is None:
            raise Failure("there is no answer to compare with")
        expected = reference.answers[workload]
    error, limit = _distance(answers[workload], expected), _INT8_LIMIT if "int8" in name else _LIMIT
    if gives_tokens and error < np.inf:
        error, limit = np.mean(answers[workload] != expected), _TOKENS_LIMIT
    if not error <= limit:
        raise Failure(f"answered wrongly, at a distance of {error:.2g}")
    return _short(error)


def _distance(actual, expected):
    """Of the worst example: the cosine distance, except that it also sees a wrong scale."""
    if actual.shape != expected.shape:
        return np.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return np.max(np.sum((actual - expected) ** 2, 1) / (2 * np.sum(expected**2, 1)))


def _short(number):
    return float(f"{number:.4g}")
