"""Steps of one op or a few."""

import numpy as np
import tensorflow as tf

from tests.random_graphs.drawing import ANY, BOOL, FLOAT, INT, NUMBER, is_variable, need, step

math, nn, raw = tf.math, tf.nn, tf.raw_ops
RANKED = range(1, 6)


@step("floats")
def curve(d, x):
    return d.pick(
        *(tf.tanh, tf.sigmoid, tf.exp, tf.sin, tf.cos, tf.atan, tf.asinh, tf.sinh, tf.cosh),
        *(tf.square, math.erf, math.erfc, math.expm1, nn.elu, nn.selu, nn.softplus, nn.softsign),
        *(nn.silu, nn.leaky_relu, math.log_sigmoid),
    )


@step("floats")
def curve_of_positives(d, x):
    f = d.pick(tf.sqrt, math.rsqrt, math.log, math.log1p, math.reciprocal, tf.acosh)
    shift = d.pick(1e-3, 1.0, 1.5)
    return lambda x: f(tf.abs(x) + shift)


@step("floats")
def power(d, x):
    exponent = d.pick(0.0, 1.0, 2.0, 3.0, 0.5, -1.0, -0.5)
    return lambda x: (x if exponent in (0, 1, 2, 3) else tf.abs(x) + 0.5) ** exponent


@step("floats", exact=True)
@step("images", exact=True)
def corner(d, x):
    return d.pick(nn.relu, nn.relu6, tf.abs, tf.negative, tf.sign, tf.floor, tf.round, math.ceil)


@step("floats")
@step("floats")
@step("images")
def arithmetic(d, x):
    more = math.squared_difference, math.divide_no_nan, math.multiply_no_nan, tf.atan2
    return d.beside(x, d.pick(tf.add, tf.add, tf.subtract, tf.multiply, tf.divide, d.pick(*more)))


@step("floats", NUMBER, exact=True)
@step("integers", (*INT, "uint8"), exact=True)
def bound(d, x):
    if d.chance(0.3):
        low, high = d.pick((0, 6), (1, 1), (0, 1))
        return lambda x: tf.clip_by_value(x, low, high)
    return d.beside(x, d.pick(tf.maximum, tf.minimum))


@step("floats", NUMBER)
def add_n(d, x):
    d.operand(lambda y: (y.dtype, y.least) == (x.dtype, x.least))
    return lambda x, y: tf.add_n([x, y, x])


@step("floats", NUMBER, exact=True)
@step("integers", (*INT, "uint8"), exact=True)
def compare(d, x):
    tests = tf.less, tf.less_equal, tf.greater, tf.greater_equal, tf.equal, tf.not_equal
    return d.beside(x, d.pick(*tests))


@step("floats", ANY, exact=True)
@step("integers", ANY, exact=True)
def select(d, x):
    d.operand(lambda y: y.dtype == "bool")
    other, turn = d.constant(x), d.pick(1, -1)
    if d.chance(0.2):
        return lambda x, flags: tf.compat.v1.where(flags, x, tf.zeros_like(x))
    return lambda x, flags: tf.where(flags, *(x, other())[::turn])


@step("integers", BOOL, exact=True)
def logic(d, x):
    if d.chance(0.3):
        return tf.logical_not
    return d.beside(x, d.pick(tf.logical_and, tf.logical_or, math.logical_xor, tf.equal))


@step("integers", ANY, exact=True)
@step("floats", ANY, exact=True)
def cast(d, x):
    dtype = d.pick("float32", "float32", "int32", "int64", "bool", "uint8")
    if "float" in x.dtype and "int" in dtype:  # A float out of range has no defined result.
        low = 0 if dtype == "uint8" else -99
        return lambda x: tf.cast(tf.clip_by_value(x * 4, low, 99), dtype)
    return lambda x: tf.cast(x, dtype)


@step("floats")
def in_half(d, x):
    f = d.pick(tf.identity, nn.relu, tf.tanh, lambda y: y * y + 1)
    return lambda x: tf.cast(f(tf.cast(x, "float16")), "float32")


@step("integers", INT, exact=True)
@step("integers", INT, exact=True)
def whole_arithmetic(d, x):
    if d.chance(0.25):
        return d.pick(tf.abs, tf.negative, tf.sign, tf.square, nn.relu, lambda x: x**3)
    return d.beside(x, d.pick(tf.add, tf.subtract, tf.multiply, math.squared_difference))


@step("integers", INT, exact=True)
def division(d, x):
    f = d.pick(math.floordiv, math.floormod, tf.truncatediv, tf.truncatemod)
    if f is tf.truncatemod or f is math.floormod:  # TensorFlow's own traps on the lowest by -1.
        return d.beside(x, lambda a, b: f(a, tf.where(tf.abs(b) == 1, b * 3, b) + _is_zero(b)))
    return d.beside(x, lambda a, b: f(a, b + _is_zero(b)))


def _is_zero(x):
    return tf.cast(tf.equal(x, 0), x.dtype)


@step("floats", NUMBER)
@step("integers", INT)
def total(d, x):
    f = d.pick(tf.reduce_sum, tf.reduce_mean, tf.reduce_mean, tf.reduce_prod)
    axes, keep = d.axes(x), d.chance()
    return lambda x: f(x, np.int32(axes), keep)


@step("floats", NUMBER + BOOL, exact=True)
@step("integers", INT + BOOL, exact=True)
def extreme(d, x):
    options = (tf.reduce_any, tf.reduce_all) if x.dtype in BOOL else (tf.reduce_max, tf.reduce_min)
    f, axes, keep = d.pick(*options), d.axes(x), d.chance()
    return lambda x: f(x, np.int32(axes), keep)


@step("floats", NUMBER, RANKED, exact=True)
@step("integers", INT, RANKED, exact=True)
def ranking(d, x):
    if d.chance():
        k = d.number(1, x.least[-1])
        return lambda x: list(math.top_k(x, k))
    f, axis, dtype = d.pick(tf.argmax, tf.argmin), d.axis(x), d.pick(*INT)
    return lambda x: f(x, axis, dtype)


@step("floats", NUMBER, RANKED)
@step("integers", INT, RANKED)
def cumsum(d, x):
    options = d.axis(x), d.chance(), d.chance()
    return lambda x: tf.cumsum(x, *options)


@step("floats", FLOAT, RANKED)
def normalized(d, x):
    f = d.pick(nn.softmax, nn.log_softmax, math.l2_normalize, tf.reduce_logsumexp)
    axis = d.axis(x)
    return lambda x: f(x, axis)


@step("floats", FLOAT, range(2, 6))
@step("sequences", FLOAT, range(2, 6))
def dense(d, x):
    units = d.pick(1, 3, 8, x.width)
    w, bias = d.weights(x.width, units), d.weights(units)
    product = d.pick(
        tf.matmul,
        lambda x, w: tf.tensordot(x, w, 1),
        lambda x, w: tf.einsum("...i,io->...o", x, w),
        lambda x, w: tf.matmul(x, tf.transpose(w), transpose_b=True),
    )
    add = d.pick(nn.bias_add, tf.add, tf.multiply, lambda y, _: y)
    return lambda x: add(product(x, w()), bias())


@step("floats", FLOAT, range(2, 5))
def product(d, x):
    d.operand(lambda y: y.dtype == "float32" and y.rank > 1)
    turned = d.chance(), d.chance()
    return lambda x, y: tf.matmul(x, y, *turned)


@step("floats", FLOAT, range(1, 5))
def einsum(d, x):
    y = d.operand(lambda y: y.dtype == "float32" and y.rank < 5)
    left, right = "abcd"[: x.rank], ""
    for size, fresh in zip(y.least, "wxyz", strict=False):
        same = [a for a, n in zip(left, x.least, strict=True) if n == size and a not in right]
        right += d.random.choice([*same, *same, fresh])
    letters = sorted({*left, *right})
    result = "".join(d.random.sample(letters, d.random.randint(0, min(4, len(letters)))))
    equation = d.pick(f"{left},{right}->{result}")
    return lambda x, y: tf.einsum(equation, x, y)


@step("floats", exact=True)
def grid(d, x):
    low, high, bits, narrow = d.pick(-1.0, -6.0, 0.0), d.pick(1.0, 6.0), d.pick(4, 8), d.chance()
    return lambda x: tf.quantization.fake_quant_with_min_max_args(x, low, high, bits, narrow)


@step("shapes", ANY, RANKED, exact=True)
@step("images", ANY, RANKED, exact=True)
def transpose(d, x):
    order = d.order(x)
    return lambda x: tf.transpose(x, order)


@step("shapes", ANY, exact=True)
def reshape(d, x):
    cut, size = d.number(0, x.rank), d.pick(1, 2, 3, x.shape[-1] or 1 if x.rank else 1)
    target = d.pick(
        lambda s: [-1],
        lambda s: [-1, size],
        lambda s: tf.concat([s[:cut], [-1]], 0),
        lambda s: tf.concat([[-1], s[cut:]], 0),
        lambda s: tf.concat([s[:-1], [size, s[-1] // size]], 0),
        lambda s: [tf.reduce_prod(s[:cut]), tf.reduce_prod(s[cut:])],
        lambda s: s[::-1],
    )
    return lambda x: tf.reshape(x, target(tf.shape(x)))


@step("shapes", ANY, exact=True)
def unit_axis(d, x):
    if (ones := [axis for axis, size in enumerate(x.shape) if size == 1]) and d.chance(0.7):
        axis = d.pick(*ones)
        return lambda x: tf.squeeze(x, axis)
    axis = d.axis(x, 1)
    return lambda x: tf.expand_dims(x, axis)


@step("shapes", ANY, RANKED, exact=True)
@step("shapes", ANY, RANKED, exact=True)
def index(d, x):
    def cut():
        ends = (d.random.choice([None, None, None, 0, 1, 2, -1, -2, 99, -99]) for _ in "ab")
        return slice(*ends, d.random.choice([None, None, 2, -1, -2]))

    parts = [d.random.choice([cut(), cut(), slice(None), 0, -1, 1, None]) for _ in x.shape]
    parts = d.pick(tuple(parts[: d.number(1, x.rank)]), (..., parts[0]))
    return lambda x: x[parts]


@step("shapes", ANY, RANKED, exact=True)
def cut_by_size(d, x):
    axis, other = d.number(0, x.rank - 1), d.operand(lambda y: y.rank)
    measured, shift = d.axis(other), d.number(-2, 2)
    size = d.pick(lambda n: n + shift, lambda n: n // 2, lambda n: (n + 1) // 2, lambda n: -n)
    unit = np.int32(np.arange(x.rank) == axis)
    take = d.pick(
        lambda x, n: x[(slice(None),) * axis + (slice(n),)],
        lambda x, n: x[(slice(None),) * axis + (slice(n, None),)],
        lambda x, n: x[(slice(None),) * axis + (n,)],
        lambda x, n: tf.slice(x, unit * 0, unit * (n + 1) - 1),
        lambda x, n: tf.slice(x, unit * n, unit * 0 - 1),
        lambda x, n: tf.split(x, [n, -1], axis, num=2),
        lambda x, n: tf.gather(x, tf.range(n), axis=axis),
        lambda x, n: tf.roll(x, n, axis),
        lambda x, n: tf.tile(x, unit * (n - 1) + 1),
        lambda x, n: tf.pad(x, tf.stack([unit * 0, unit * n], 1)),
    )
    return lambda x, y: take(x, size(tf.shape(y)[measured]))


@step("shapes", ANY, exact=True)
@step("images", ANY, exact=True)
def join(d, x):
    d.operand(lambda y: (y.dtype, y.rank) == (x.dtype, x.rank))
    f, axis = (tf.concat, d.axis(x)) if x.rank and d.chance(0.7) else (tf.stack, d.axis(x, 1))
    return lambda x, y: f([x, y], axis)


@step("shapes", ANY, RANKED, exact=True)
def split(d, x):
    axis, count = d.axis(x), d.number(1, 3)
    return d.pick(
        lambda x: tf.split(x, count, axis),
        lambda x: tf.split(x, [count, -1], axis),
        lambda x: tf.unstack(x, count, axis),
    )


@step("shapes", ANY, range(1, 5), exact=True)
@step("images", ANY, [4], exact=True)
def pad(d, x):
    amounts = d.pick([[d.random.choice([0, 0, 1, 2]) for _ in "ab"] for _ in x.shape])
    mode = d.pick("CONSTANT", "CONSTANT", "REFLECT", "SYMMETRIC")
    fill = np.array(mode == "CONSTANT" and d.chance(), x.dtype)
    return lambda x: tf.pad(x, amounts, mode, fill)


@step("shapes", ANY, RANKED, exact=True)
def repeat(d, x):
    axis, times = d.axis(x), d.pick([d.random.choice([1, 1, 2]) for _ in x.shape])
    return d.pick(
        lambda x: tf.tile(x, times),
        lambda x: tf.repeat(x, 2, axis),
        lambda x: tf.reverse(x, [axis]),
        lambda x: tf.roll(x, -3, axis),
        lambda x: tf.broadcast_to(x, tf.concat([[2], tf.shape(x)], 0)),
    )


@step("shapes", ANY, exact=True)
def spread(d, x):
    d.operand(lambda y: y.rank >= x.rank)
    return lambda x, y: tf.broadcast_to(x, tf.shape(y))


@step("shapes", ANY, RANKED, exact=True)
@step("integers", ANY, RANKED, exact=True)
def from_shape(d, x):
    axis, dtype = d.axis(x), tf.as_dtype(d.pick(*INT))
    return d.pick(
        lambda x: tf.shape(x, dtype),
        lambda x: tf.size(x, dtype),
        lambda x: tf.cast(tf.shape(x)[axis], "float32"),
        lambda x: tf.range(tf.shape(x, dtype)[axis]),
        lambda x: tf.range(tf.shape(x, dtype)[axis], -1, -2),
        lambda x: tf.fill(tf.shape(x)[1:], 0.5),
        lambda x: tf.eye(tf.shape(x)[axis]),
        tf.ones_like,
    )


@step("shapes", NUMBER, range(2, 6), exact=True)
def matrix(d, x):
    low, high = d.number(-1, 1), d.number(-1, 1)
    return d.pick(
        lambda x: tf.linalg.band_part(x, low, high),
        lambda x: tf.linalg.set_diag(x, -tf.linalg.diag_part(x)),
        tf.linalg.diag_part,
        tf.linalg.diag,
    )


@step("shapes", ANY, RANKED, exact=True)
@step("integers", ANY, RANKED, exact=True)
def gather(d, x):
    ids = d.operand(lambda y: y.dtype in INT and x.rank + y.rank <= 5)
    axis = d.number(0, x.rank - 1)
    batch = d.number(0, min(axis, ids.rank, 1))

    def function(x, ids):
        inside = ids % tf.maximum(tf.shape(x, ids.dtype)[axis], 1)
        if axis == 0 and ids.shape.rank % 2:
            return tf.gather_nd(x, inside[..., None])
        return tf.gather(x, inside, axis=axis, batch_dims=batch)

    return function


@step("integers", INT, range(4), exact=True)
def lookup(d, x):
    table, axis, depth = d.weights(7, 4), d.axis(x, 1), d.pick(1, 5)
    return d.pick(
        lambda x: nn.embedding_lookup(table(), x % 7),
        lambda x: tf.one_hot(x, depth, axis=axis),
        lambda x: tf.one_hot(x, depth, 3, -1),
        lambda x: tf.sequence_mask(x, depth),
        lambda x: raw.Bucketize(input=tf.cast(x, "float32"), boundaries=[-1, 0, 2.5]),
    )


@step("integers", NUMBER, RANKED)
def segments(d, x):
    d.operand(lambda y: y.dtype in INT and y.rank and y.least == x.least[: y.rank])
    f = d.pick(math.unsorted_segment_sum, math.unsorted_segment_max, math.unsorted_segment_mean)
    return lambda x, ids: f(x, ids % 4 - 1, 3)


@step("shapes", NUMBER, range(2, 5), exact=True)
def reverse_rows(d, x):
    d.operand(lambda y: y.dtype in INT and y.least[:1] == x.least[:1])

    def function(x, ids):
        first = tf.reshape(ids, [tf.shape(ids)[0], -1])[:, 0]
        return tf.reverse_sequence(x, first % (tf.shape(x, ids.dtype)[1] + 1), 1, 0)

    return function


def _window(d):
    return [d.number(1, 3), d.number(1, 3)], d.pick([1, 1], [1, 1], [2, 2], [2, 1], [3, 3])


@step("images", FLOAT, [4])
@step("images", FLOAT, [4])
@step("images", FLOAT, [4])
def convolution(d, x):
    """With what may be folded into it before and after, or nearly may."""
    (window, strides), padding = _window(d), d.pick("SAME", "SAME", "VALID")
    rate = d.pick(1, 1, 2) if strides == [1, 1] else 1
    kind = d.pick("plain", "plain", "depthwise", "grouped", "by blocks")
    need(kind != "grouped" or x.width % 2 == 0)
    reads, filters = x.width // (1 + (kind == "grouped")), d.pick(2, 4)
    w, units = d.weights(*window, reads, filters), filters * (x.width if kind == "depthwise" else 1)
    gain, shift = (d.weights(*d.pick([units], [units], [], [1, 1, units]), around=1) for _ in "ab")
    moments = [d.weights(units, around=1.0) for _ in range(4)]
    margins = [[0, 0], [d.number(0, 2), 1], [1, 0], [0, 0]]
    before = d.pick(
        tf.identity, lambda x: tf.pad(x, margins), lambda x: tf.pad(x, margins, constant_values=1)
    )
    after = d.pick(
        tf.identity,
        lambda y: y * gain() + shift(),
        lambda y: shift() - y / gain(),
        # With two constants, Grappler aborts on the source itself.
        lambda y: y / gain() / shift() if is_variable(shift) else y / gain(),
        lambda y: gain() / (tf.abs(y) + 1),
        lambda y: [y * gain(), y + shift()],
        lambda y: nn.relu(nn.bias_add(y, moments[0]())) * gain(),
        lambda y: nn.batch_normalization(y + shift(), *(m() for m in moments), 1e-3),
        lambda y: tf.compat.v1.nn.fused_batch_norm(y, *(m() for m in moments), is_training=False)[
            0
        ],
    )

    def function(x):
        x = before(x)
        if kind == "depthwise":
            steps = [1, strides[0], strides[0], 1]
            return after(nn.depthwise_conv2d(x, w(), steps, padding, dilations=[rate] * 2))
        if kind == "by blocks":
            return after(nn.atrous_conv2d(x, w(), 2, padding))
        return after(nn.conv2d(x, w(), strides, padding, dilations=rate))

    return function


@step("images", FLOAT, [4])
def transposed_convolution(d, x):
    (window, strides), padding = _window(d), d.pick("SAME", "VALID")
    w = d.weights(*window, 3, x.width)
    extra = np.maximum(np.subtract(window, strides), 0) * (padding == "VALID")

    def function(x):
        size = tf.concat([tf.shape(x)[:1], tf.shape(x)[1:3] * strides + extra, [3]], 0)
        return nn.conv2d_transpose(x, w(), size, strides, padding)

    return function


@step("images", FLOAT, [3])
@step("sequences", FLOAT, [3])
def convolution_1d(d, x):
    w, stride = d.weights(d.number(1, 3), x.width, 4), d.pick(1, 2)
    padding = d.pick("SAME", "VALID")
    return lambda x: nn.conv1d(x, w(), stride, padding)


@step("images", FLOAT, [3, 4])
@step("images", FLOAT, [4])
def pool(d, x):
    window, strides = (sizes[: x.rank - 2] for sizes in _window(d))
    f, padding = d.pick(nn.max_pool, nn.avg_pool), d.pick("SAME", "VALID")
    return lambda x: f(x, window, strides, padding)


@step("images", (*NUMBER, "uint8"), [4])
def resize(d, x):
    f = d.pick(raw.ResizeBilinear, raw.ResizeNearestNeighbor, raw.ResizeBicubic)
    options = d.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    size = d.pick(lambda s: [5, 3], lambda s: [1, 1], lambda s: s * 2, lambda s: (s + 1) // 2)
    return lambda x: f(images=x, size=size(tf.shape(x)[1:3]), **options)


@step("images", NUMBER, [4], exact=True)
def blocks(d, x):
    window, strides = ([1, *sizes, 1] for sizes in _window(d))
    padding = d.pick("SAME", "VALID")
    return d.pick(
        lambda x: nn.space_to_depth(x, 2),
        lambda x: nn.depth_to_space(x, 2),
        lambda x: tf.space_to_batch(x, [2, 1], [[0, 2], [1, 0]]),
        lambda x: tf.batch_to_space(x, [1, 2], [[0, 0], [0, 1]]),
        lambda x: tf.repeat(tf.repeat(x, 2, 1), 2, 2),
        lambda x: tf.image.extract_patches(x, window, strides, [1] * 4, padding),
    )


@step("flow", NUMBER, exact=True)
def without_a_rule(d, x):
    """It cuts the graph. The last one also gives a size that depends on the data."""
    return d.pick(
        lambda x: tf.bitcast(x, x.dtype),
        lambda x: tf.reshape(tf.io.parse_tensor(tf.io.serialize_tensor(x), x.dtype), tf.shape(x)),
        lambda x: tf.boolean_mask(flat := tf.reshape(x, [-1]), tf.range(tf.size(flat)) % 3 != 1),
    )


@step("flow", ANY, RANKED, exact=True)
def checked(d, x):
    axis, limit = d.axis(x), d.number(1, 2)

    def function(x):
        with tf.control_dependencies([tf.debugging.assert_greater_equal(tf.shape(x)[axis], limit)]):
            return tf.identity(x)

    return function
