"""Steps that the converter recognises as a whole, and near misses of them."""

import numpy as np
import tensorflow as tf

from tests.random_graphs.drawing import FLOAT, INT, need, step

nn = tf.nn


@step("sequences")
@step("norms")
def gelu(d, x):
    miss = d.miss("half", "one", "slope", "sign", "cubic", "square", "operand", "shared", "wide")
    half = {"half": d.pick(0.55, -0.5), "wide": [[0.5]] * 2}.get(miss, 0.5)
    one, cubic = 1.1 if miss == "one" else 1.0, 0.06 if miss == "cubic" else 0.044715
    slope = {"slope": 1.1, "sign": -1.0}.get(miss, 1.0)
    cube = tf.square if miss == "square" else d.pick(lambda x: x**3, lambda x: x * x * x)
    gate = d.pick(
        lambda x: one + tf.math.erf(x / (2**0.5 * slope)),
        lambda x: tf.math.erf(x * (0.5**0.5 * slope)) + one,
        lambda x: one - tf.math.erf(-x * (0.5**0.5 * slope)),
        lambda x: tf.math.erfc(-x * (0.5**0.5 * slope)),
        lambda x: one + tf.tanh((2 / np.pi) ** 0.5 * slope * (x + cubic * cube(x))),
        lambda x: one + tf.tanh(x * (2 / np.pi) ** 0.5 * slope * (1 + cubic * x * x)),
    )
    join = d.pick(lambda x, g: half * x * g, lambda x, g: x * (g * half), lambda x, g: g * x * half)

    def function(x):
        g = gate(x)
        y = join(x * 2 if miss == "operand" else x, g)
        return [y, g] if miss == "shared" else y

    return function


@step("sequences", FLOAT, range(1, 5))
@step("norms", FLOAT, range(1, 5))
@step("norms", FLOAT, range(1, 5))
def norm(d, x):
    miss = d.miss(
        *("other axis", "two axes", "no mean", "plus mean", "epsilon outside", "epsilons"),
        *("unbiased", "other variance", "shared", "wide gain", "no keepdims", "gain inside"),
    )
    axis = d.pick(-1, -1, d.axis(x))
    axes = sorted({axis % x.rank, d.axis(x) % x.rank}) if miss == "two axes" else [axis]
    spread_axes = [d.axis(x)] if miss == "other axis" else axes
    sizes = [size or 1 for size in x.shape]
    own = [size if a == axis % x.rank else 1 for a, size in enumerate(sizes)][axis:]
    gain, bias = (d.weights(*sizes if miss == "wide gain" else own, around=1.0) for _ in "ab")
    epsilon = d.pick(1e-12, 1e-5, 1e-3, 0.5)
    if miss == "epsilons":
        epsilon = np.linspace(0.1, 0.9, sizes[-1], dtype="float32")

    def mean(x, axes=spread_axes):
        return tf.reduce_mean(x, axes, keepdims=miss != "no keepdims")

    variance = d.pick(
        lambda x, m: mean(tf.square(x - m)),
        lambda x, m: mean(tf.math.squared_difference(x, tf.stop_gradient(m))),
        lambda x, m: mean((c := x - m) * c),
        lambda x, m: mean((x - m) ** 2) - tf.square(mean(x - m)),
    )
    if d.chance(0.2) and np.min(epsilon) > 1e-4:  # It cancels, which a tiny epsilon would magnify.
        variance = lambda x, m: tf.maximum(mean(tf.square(x)) - tf.square(m), 0)  # noqa: E731
    finish = d.pick(
        lambda x, m, v: (x - m) / tf.sqrt(v) * gain() + bias(),
        lambda x, m, v: (x - m) * tf.math.rsqrt(v),
        lambda x, m, v: x * (r := tf.math.rsqrt(v) * gain()) + (bias() - m * r),
        lambda x, m, v: bias() - gain() * (m - x) * v**-0.5,
        lambda x, m, v: (x - m) * tf.math.rsqrt(v) * gain() + x,
    )

    def function(x):
        m = mean(x, axes)
        v = variance(x * 2 if miss == "other variance" else x, m) * (
            1.5 if miss == "unbiased" else 1
        )
        v = tf.square(tf.sqrt(v) + 0.1) if miss == "epsilon outside" else v + epsilon
        centre = {"no mean": lambda: 0.0, "plus mean": lambda: -m}.get(miss, lambda: m)()
        y = finish(x * gain() if miss == "gain inside" else x, centre, v)
        return [y, m, v] if miss == "shared" else y

    return function


@step("norms", FLOAT, range(2, 5))
def norm_by_batch_norm(d, x):
    """As Keras 2 writes a layer norm."""
    width, gain = x.width, d.weights(x.width, around=1.0)

    def function(x):
        rows = tf.reshape(x, [1, -1, width, 1])
        ones = tf.ones([tf.shape(rows)[1]])
        y = tf.compat.v1.nn.fused_batch_norm(rows, ones, ones * 0, data_format="NCHW")[0]
        return tf.reshape(y, tf.shape(x)) * gain()

    return function


def _floats(m):
    return tf.cast(m, "float32")


def _flags(m):
    return tf.cast(m, "bool")


def _masking(d):
    """A function of scores and of a mask of the keys."""
    fill = d.pick(-1e4, -1e4, -1e9, -1e9, -1e30, float(np.finfo("f4").min), -np.inf, -3.0, 1e4)
    place = d.pick(
        lambda s, m: m,
        lambda s, m: m,
        lambda s, m: tf.linalg.matrix_transpose(m),
        lambda s, m: _flags(m) & tf.linalg.matrix_transpose(_flags(m)),
        lambda s, m: (steps := tf.range(tf.shape(s)[-1]))[:, None] >= steps,
        lambda s, m: _flags(m) & ((steps := tf.range(tf.shape(s)[-1]))[:, None] > steps),
        lambda s, m: tf.linalg.band_part(tf.ones(tf.shape(s)[-2:]), -1, 0),
    )
    selections = [
        lambda s, m: tf.where(_flags(m), s, fill),
        lambda s, m: tf.where(~_flags(m), fill, s),
        lambda s, m: s + tf.where(_flags(m), 0.0, fill),
        lambda s, m: tf.where(_flags(m), s, s + fill),
    ]
    products = [
        lambda s, m: s + (1 - _floats(m)) * fill,
        lambda s, m: (1 - _floats(_flags(m))) * fill + s,
        lambda s, m: s - (_floats(m) - 1) * fill,
        lambda s, m: s + _floats(m) * fill,
        lambda s, m: s * _floats(m) + fill * (1 - _floats(m)),
        lambda s, m: s * _floats(m),
        lambda s, m: tf.minimum(s, (1 - 2 * _floats(m)) * fill),
    ]
    apply = d.pick(*selections, *products * bool(np.isfinite(fill)))
    return lambda s, m: apply(s, place(s, m))


def _on_scores(d, heads):
    if d.chance(0.6):
        return _masking(d)
    bias, scale = d.weights(heads, 1, 1, around=0.5), d.pick(0.5, 0.35, 3.0, -0.5, 1e-3)
    return d.pick(
        lambda s, m: s * scale,
        lambda s, m: s / scale if abs(scale) > 0.1 else s + 1e-9,
        lambda s, m: s * bias(),
        lambda s, m: s + bias() * _floats(tf.range(tf.shape(s)[-1])),
        lambda s, m: scale - s,
        lambda s, m: 4 * tf.tanh(s / 4),
        lambda s, m: tf.linalg.matrix_transpose(s),
        lambda s, m: s + tf.linalg.matrix_transpose(s),
    )


def _spelled(s, axis=-1, top_axis=-1):
    powers = tf.exp(s - tf.reduce_max(s, top_axis, keepdims=True))
    return powers / tf.reduce_sum(powers, axis, keepdims=True)


DEAD_ROWS = []
"""It grows when adding -1e9 or so hides a row throughout, whose scores the guard must bound."""


def _notice_dead_rows(scores):
    top = np.abs(scores.max(-1, initial=-np.inf))
    if ((top > 5e5) & (top < 1e12)).any():
        DEAD_ROWS.append(True)


@step("attention", FLOAT, [3])
def attention(d, x):
    d.operand(lambda m: m.least == x.least[:2] and m.shape == x.shape[:2])
    heads, size = d.pick(1, 2, 4), d.pick(2, 16, 16)
    groups = d.pick(heads, heads, 1, max(1, heads // 2))
    projections = [d.weights(x.width, size * count) for count in (heads, groups, groups)]
    scales = [d.pick(1.0, 1.0, size**-0.5, -0.5, 2.0) for _ in "qk"]
    changes = [_on_scores(d, heads) for _ in range(d.number(0, 3))]
    softmax = d.pick(
        *[nn.softmax] * 6,
        _spelled,
        lambda s: nn.softmax(s - tf.reduce_max(s, -1, keepdims=True)),
        lambda s: nn.softmax(s - tf.reduce_max(s, -2, keepdims=True)),
        lambda s: nn.softmax(s, -2),
        lambda s: _spelled(s, -2, -2),
    )
    afterwards = d.pick(
        *[lambda p, m: p] * 4,
        lambda p, m: p * _floats(m),
        lambda p, m: p * (1 - _floats(m)),
        lambda p, m: tf.where(_flags(m), p, 0.0),
        lambda p, m: tf.where(_flags(m), p, 0.5),
        lambda p, m: p * _floats(tf.linalg.matrix_transpose(m)),
        lambda p, m: tf.linalg.matrix_transpose(p),
    )
    product = d.pick(
        lambda q, k: tf.matmul(q, k, transpose_b=True),
        lambda q, k: tf.einsum("bhqd,bhkd->bhqk", q, k),
        lambda q, k: tf.linalg.matrix_transpose(tf.matmul(k, q, transpose_b=True)),
        lambda q, k: tf.reshape(
            tf.matmul(*(tf.reshape(y, [-1, tf.shape(y)[2], size]) for y in (q, k)), False, True),
            [-1, heads, tf.shape(q)[2], tf.shape(k)[2]],
        ),
    )
    repeat = d.pick(lambda y, n: tf.repeat(y, n, 1), lambda y, n: tf.tile(y, [1, n, 1, 1]))
    also = d.pick(None, None, None, None, "scores", "weights")

    def split(y, count):
        y = tf.transpose(tf.reshape(y, [tf.shape(y)[0], -1, count, size]), [0, 2, 1, 3])
        return y if count == heads else repeat(y, heads // count)

    def function(x, mask):
        mask = mask[:, None, None]
        q, k, v = map(split, [x @ w() for w in projections], (heads, groups, groups))
        scores = first = product(
            *(y if n == 1 else y * n for y, n in zip((q, k), scales, strict=True))
        )
        for change in changes:
            scores = change(scores, mask)
        if tf.executing_eagerly():
            _notice_dead_rows(scores.numpy())
        weights = softmax(scores)
        y = tf.transpose(afterwards(weights, mask) @ v, [0, 2, 1, 3])
        y = tf.reshape(y, [tf.shape(x)[0], tf.shape(x)[1], heads * size])
        return {None: y, "scores": [y, first], "weights": [y, weights]}[also]

    return function


def _cell(d, width, is_standard):
    """A function of two states and an item, which gives two states."""
    kind = d.pick("lstm", "lstm", "gru", "gru", "simple", "sum", "norm")
    gates = {"lstm": 4, "gru": 3}.get(kind, 1)
    w, u = (d.weights(width, gates * width) for _ in "wu")
    b, r = (d.weights(gates * width) for _ in "br")
    miss = d.miss("gate", "curve", "order", "forget", "peephole", "state", "swapped", "clip")
    miss = None if is_standard else miss
    gate = nn.softsign if miss == "gate" else tf.sigmoid
    curve = nn.relu6 if miss == "curve" else tf.tanh
    order = d.pick(d.random.sample(range(gates), gates)) if miss == "order" else range(gates)

    def parts(y):
        return [part for _, part in sorted(zip(order, tf.split(y, gates, -1), strict=True))]

    def lstm(h, c, x):
        i, f, g, o = parts(x @ w() + (c if miss == "state" else h) @ u() + b())
        f = {"forget": lambda: f + 1, "peephole": lambda: f + c}.get(miss, lambda: f)()
        c = gate(f) * c + tf.sigmoid(i) * tf.tanh(g)
        c = tf.clip_by_value(c, -0.3, 0.3) if miss == "clip" else c
        return (tf.sigmoid(o) * curve(c), c)[:: -1 if miss == "swapped" else 1]

    def gru(h, c, x):
        given, kept = parts(x @ w() + b()), parts((c if miss == "state" else h) @ u() + r())
        z, reset = tf.sigmoid(given[0] + kept[0]), gate(given[1] + kept[1])
        new = curve(
            given[2] * reset + kept[2] if miss == "peephole" else given[2] + reset * kept[2]
        )
        z = 1 - z if miss == "swapped" else z
        return z * h + ((0.9 if miss == "forget" else 1) - z) * new, h if miss == "clip" else c

    return {
        "lstm": lstm,
        "gru": gru,
        "simple": lambda h, c, x: (curve(x @ w() + h @ u()), h),
        "sum": lambda h, c, x: (h * 0.5 + x, tf.maximum(c, x)),
        "norm": lambda h, c, x: (nn.softmax(h + x), c + tf.reduce_mean(x, 0)),
    }[kind]


@step("loops", FLOAT, [3])
@step("loops", FLOAT, [3])
def recurrence(d, x):
    need(x.width <= 8)
    is_odd = d.chance()  # Then the loop differs from a layer's, and otherwise the cell may.

    def usually(*options):
        return d.pick(*options) if is_odd and d.chance(0.4) else options[0]

    cell, is_masked = _cell(d, x.width, is_odd), usually(False, True)
    start, stride, short, most = usually(0, 1), usually(1, 2), usually(0, 1), usually(None, 2)
    going = usually(tf.less, lambda i, n: n > i, lambda i, n: i <= n - 1)
    at = usually(lambda i, n: i, lambda i, n: n - 1 - i, lambda i, n: 0, lambda i, n: i // 2)
    to = usually(lambda i, n: i, lambda i, n: n - 1 - i, lambda i, n: 0)
    reads = usually("array", "slice", "gather")
    writes = usually("h", "c", "old h", "item", "counter")
    results = d.pick([0], [1], [0, 1, 2], [2], [0, 3])
    first = d.pick(tf.zeros_like, tf.tanh)

    def function(x):
        n, series = tf.shape(x)[1], tf.transpose(x, [1, 0, 2])
        items = tf.TensorArray("float32", n, clear_after_read=False).unstack(series)
        read = {
            "array": items.read,
            "slice": lambda i: x[:, i],
            "gather": lambda i: tf.gather(series, i),
        }

        def body(i, h, c, seen):
            item = read[reads](at(i, n))
            new = cell(h, c, item)
            if is_masked:
                new = [tf.where(item[:, :1] > 0, *pair) for pair in zip(new, (h, c), strict=True)]
            kept = {"h": new[0], "c": new[1], "old h": h, "item": item}.get(writes)
            return i + stride, *new, seen.write(to(i, n), h * _floats(i) if kept is None else kept)

        h = first(tf.reduce_sum(x, 1))
        seen = tf.TensorArray("float32", n, element_shape=h.shape)
        i, h, c, seen = tf.while_loop(
            lambda i, *_: going(i, n - short), body, (start, h, -h, seen), maximum_iterations=most
        )
        return [(lambda: h, seen.stack, lambda: c, lambda: i)[k]() for k in results]

    return function


@step("loops", FLOAT + INT, range(1, 5))
@step("flow", FLOAT + INT, range(1, 5))
def functional(d, x):
    change = d.pick(tf.add, tf.maximum, lambda a, b: b - a, lambda a, b: b, lambda a, b: a)
    backward = d.chance()
    return d.pick(
        lambda x: tf.scan(change, x, reverse=backward),
        lambda x: tf.scan(change, x, tf.reduce_max(x, 0), reverse=backward),
        lambda x: (tf.foldr if backward else tf.foldl)(change, x),
        lambda x: tf.map_fn(lambda row: change(row, tf.reduce_sum(row)), x),
        lambda x: tf.map_fn(lambda row: tf.scan(change, tf.reshape(row, [-1])), x),
        lambda x: tf.map_fn(lambda rows: change(*rows), (x, x[::-1]), fn_output_signature=x.dtype),
    )


@step("loops", FLOAT, range(2, 5))
@step("flow", FLOAT, range(2, 5))
def counted(d, x):
    w, axis = d.weights(x.width, x.width), d.axis(x)
    start, stride, dtype = d.number(-2, 2), d.pick(1, 2, 3, -1, -2), d.pick(*INT)
    tests = (tf.less, tf.less_equal) if stride > 0 else (tf.greater, tf.greater_equal)
    going, bound = d.pick(*tests), d.pick(lambda n: n, lambda n: n // 2, lambda n: n * 0 + 3)
    change = d.pick(
        lambda i, a, b: (tf.tanh(a @ w()), b),
        lambda i, a, b: (b, a),
        lambda i, a, b: (tf.sin(a + _floats(i)), a + b),
        lambda i, a, b: (tf.where(i % 2 == 0, a, b * 0.5), a),
        lambda i, a, b: (tf.cond(i > 0, lambda: tf.tanh(a @ w()), lambda: -a), b),
    )

    def function(x):
        end = bound(tf.shape(x, dtype)[axis]) * int(np.sign(stride))
        return tf.while_loop(
            lambda i, *_: going(i, end),
            lambda i, *state: (i + stride, *change(i, *state)),
            (tf.constant(start, dtype), x, -x),
        )

    return function


@step("flow", FLOAT, range(2, 5))
def branches(d, x):
    w, axis = d.weights(x.width, x.width), d.axis(x)
    options = [
        lambda x: nn.relu(x @ w()) @ w() + 1,
        tf.identity,
        tf.zeros_like,
        lambda x: x[:1] * 2,
        lambda x: tf.tanh(x) - 1,
    ]
    ways = [d.pick(*options) for _ in range(3)]
    compare = d.pick(tf.equal, tf.not_equal, tf.less, tf.less_equal, tf.greater, tf.greater_equal)
    other = d.pick(
        lambda x: tf.shape(-x)[axis],
        lambda x: tf.shape(tf.concat([x, x], axis))[axis],
        lambda x: tf.shape(x)[axis] - 1,
        lambda x: tf.shape(x)[axis] // 2,
        lambda x: tf.shape(x)[-1],
        lambda x: 0,
    )
    number = d.pick(
        lambda x: tf.shape(x)[axis] % 3,
        lambda x: tf.cast(tf.reduce_max(x) > 1, "int32"),
        lambda x: tf.shape(x)[-1] % 4 - 1,
    )
    if d.chance():
        return lambda x: tf.cond(
            compare(tf.shape(x)[axis], other(x)), lambda: ways[0](x), lambda: ways[1](x)
        )
    if d.chance():
        return lambda x: tf.switch_case(number(x), [lambda f=f: f(x) for f in ways])
    return lambda x: tf.cond(number(x) > 0, lambda: ways[0](x), lambda: ways[1](x))


@step("flow", FLOAT, range(2, 5))
def called(d, x):
    w = d.weights(x.width, x.width)

    def inner(x):
        return tf.tanh(x @ w()) + x

    def function(x):
        f = inner if tf.executing_eagerly() else tf.function(inner, autograph=False)
        return f(f(x))

    return function
