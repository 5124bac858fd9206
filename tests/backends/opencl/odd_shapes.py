"""Random nodes of each light operator, over shapes and layouts that suit no vector."""

from collections.abc import Callable, Sequence
from random import Random

import numpy as np
from onnx import TensorProto

from tests.backends.graphs import Net

_CHANNELS = (1, 3, 17)
_SIZES = (1, 2, 5, 7, 19, 33)


class Draw(Random):
    def shape(self, rank: int) -> list[int]:
        sizes = _SIZES if rank < 5 else _SIZES[:4]
        return [self.choice((1, 2)), self.choice(_CHANNELS), *self.choices(sizes, k=rank - 2)]

    def axes(self, rank: int) -> list[int]:
        chosen = self.sample(range(rank), self.randint(1, rank))
        return [axis - self.choice((0, rank)) for axis in chosen]

    def tensor(self, net: Net, shape: Sequence[int]) -> str:
        """In any order of its axes, and at times with gaps or backwards along one of them."""
        order = self.sample(range(len(shape)), len(shape))
        stored, axis = [shape[axis] for axis in order], self.randrange(len(shape))
        step = self.choice((1, 1, 2, -1))
        stored[axis] *= abs(step)
        bounds = (0, 999) if step > 0 else (-1, -999)
        x = net.add(
            "Slice", net.input(*stored), *(net.constant([n]) for n in (*bounds, axis, step))
        )
        return net.add("Transpose", x, perm=np.argsort(order).tolist())


def chain(net: Net, draw: Draw) -> None:
    shape = draw.shape(4)
    x = draw.tensor(net, shape)
    for _ in range(draw.randint(1, 3)):
        other = draw.tensor(net, [draw.choice((1, n)) for n in shape[draw.randrange(4) :]])
        x = net.add(draw.choice(("Add", "Sub", "Mul", "Max", "Min")), *draw.sample((x, other), 2))
        x = net.add(draw.choice(("Relu", "Elu", "Softplus", "HardSwish", "Tanh", "Gelu")), x)


def selection(net: Net, draw: Draw) -> None:
    shape = draw.shape(3)
    a, b = draw.tensor(net, shape), draw.tensor(net, shape[1:])
    integers = draw.choice((TensorProto.INT32, TensorProto.INT64))
    whole = net.add("Cast", net.add("Mul", a, net.scalar(9)), to=integers)
    test = net.add(draw.choice(("Less", "GreaterOrEqual")), a, b)
    net.add("Where", net.add("Not", test), whole, net.add("Neg", whole))
    net.add("CastLike", net.add("Cast", net.add("Floor", a), to=TensorProto.BOOL), b)
    net.add("Div", net.add("Cast", whole, to=TensorProto.INT64), net.constant(draw.randint(1, 4)))


def softmax(net: Net, draw: Draw) -> None:
    x = draw.tensor(net, draw.shape(4))
    net.add(draw.choice(("Softmax", "LogSoftmax")), x, axis=draw.randint(-4, 3))


def reduction(net: Net, draw: Draw) -> None:
    x, keepdims = draw.tensor(net, draw.shape(4)), draw.randint(0, 1)
    kind = draw.choice(("Max", "Min", "L1", "L2", "SumSquare", "LogSumExp", "Mean", "Sum"))
    # Away from zero, so that a sum does not cancel down to its rounding error.
    raised = net.add("Add", x, net.scalar(1))
    net.add(f"Reduce{kind}", raised, net.constant(draw.axes(4)), keepdims=keepdims)
    net.add(draw.choice(("ArgMax", "ArgMin")), x, axis=draw.randint(-4, 3), keepdims=keepdims)


def normalization(net: Net, draw: Draw) -> None:
    shape = [*draw.shape(3), draw.choice(_SIZES[2:])]
    x, channels, axis = draw.tensor(net, shape), shape[1], draw.randint(1, 3)
    match draw.randrange(5):
        case 0:
            scale, bias = net.weights(*shape[axis:]), net.weights(*shape[axis:])
            net.add("Relu", net.add("LayerNormalization", x, scale, bias, axis=axis))
        case 1:
            net.add("InstanceNormalization", x, net.weights(channels), net.weights(channels))
        case 2:
            x = draw.tensor(net, (2, 2 * channels, *shape[2:]))
            scale, bias = net.weights(2 * channels), net.weights(2 * channels)
            net.add("GroupNormalization", x, scale, bias, num_groups=draw.choice((2, channels)))
        case 3:
            net.add("LRN", x, size=draw.choice((1, 3, 5)), alpha=0.5, beta=draw.uniform(0.5, 1))
        case 4:
            net.add("LpNormalization", net.batch_norm(x, channels), axis=axis, p=draw.randint(1, 2))


def pooling(net: Net, draw: Draw) -> None:
    rank, op = draw.randint(1, 3), draw.choice(("MaxPool", "AveragePool", "LpPool"))
    kernel = draw.choices((2, 3), k=rank)
    x = draw.tensor(net, [*draw.shape(2), *draw.choices((5, 7, 10), k=rank)])
    window = {"kernel_shape": kernel, "strides": draw.choices((1, 2), k=rank)}
    if draw.random() < 0.3:
        window["auto_pad"] = draw.choice(("SAME_UPPER", "SAME_LOWER", "VALID"))
    else:
        window["pads"] = draw.choices((0, 1), k=2 * rank)
        window["dilations"] = draw.choices((1, 2), k=rank)
        switches = ("ceil_mode", "count_include_pad") if op == "AveragePool" else ("ceil_mode",)
        window[draw.choice(switches)] = draw.randint(0, 1)
    net.add(op, x, **window)
    net.add(f"Global{op}", net.add("Abs", x))


def padding(net: Net, draw: Draw) -> None:
    x = draw.tensor(net, [*draw.shape(2), 5, 7])
    mode = draw.choice(("constant", "constant", "edge", "reflect", "wrap"))
    pads = draw.choices(range(-1 if mode == "constant" else 0, 4), k=4)
    net.add("Pad", x, net.constant(pads), net.scalar(0.5), net.constant([2, -1]), mode=mode)


def lookup(net: Net, draw: Draw) -> None:
    shape, axis = draw.shape(3), draw.randint(-3, 2)
    x, op = draw.tensor(net, shape), draw.choice(("Gather", "GatherElements"))
    wanted = shape if op == "GatherElements" else draw.choice(((), (5,), (2, 3)))
    indices = draw.choices(range(-shape[axis], shape[axis]), k=int(np.prod(wanted)))
    net.add(op, x, net.feed(np.reshape(indices, wanted).astype(draw.choice("iq"))), axis=axis)


def movement(net: Net, draw: Draw) -> None:
    x = draw.tensor(net, (2, 4 * draw.choice(_CHANNELS), 2 * draw.choice(_SIZES), 6))
    left, right = net.add_several("Split", x, net.constant([2, 4]), outputs=2, axis=-1)
    net.add("Tile", net.add("SpaceToDepth", left, blocksize=2), net.constant([2, 1, 1, 3]))
    y = net.add("DepthToSpace", right, blocksize=2, mode=draw.choice(("DCR", "CRD")))
    net.add("Flatten", net.add("Concat", net.add("Neg", y), y, axis=draw.randrange(4)), axis=2)


def resizing(net: Net, draw: Draw) -> None:
    shape = [*draw.shape(2), *draw.choices(_SIZES[2:], k=2)]
    x, mode = draw.tensor(net, shape), draw.choice(("nearest", "linear", "cubic"))
    placings = ["half_pixel", "asymmetric", "pytorch_half_pixel"]
    if draw.random() < 0.5:
        target = [net.constant(np.float32([1, 1, *draw.choices((0.5, 0.75, 1, 1.5, 2), k=2)]))]
    else:
        target = ["", net.constant([*shape[:2], *draw.choices((2, 6, 13, 40), k=2)])]
        placings.append("align_corners")
    rounding = draw.choice(("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"))
    placing = draw.choice(placings)
    net.add(
        "Resize",
        *(x, "", *target),
        mode=mode,
        nearest_mode=rounding,
        coordinate_transformation_mode=placing,
    )


def attention(net: Net, draw: Draw) -> None:
    batch, heads = draw.shape(2)
    queries, keys, depth, width = draw.choices(_SIZES, k=4)
    q = draw.tensor(net, (batch, heads, queries, depth))
    k = draw.tensor(net, (batch, draw.choice((1, heads)), depth, keys))
    scores = net.add("Div", net.add("MatMul", q, k), net.scalar(depth**0.5))
    if draw.random() < 0.7:
        scores = net.add("Add", scores, draw.tensor(net, (draw.choice((1, queries)), keys)))
    net.add("MatMul", net.add("Softmax", scores), draw.tensor(net, (batch, heads, keys, width)))


FAMILIES = (
    chain,
    selection,
    softmax,
    reduction,
    normalization,
    pooling,
    padding,
    lookup,
    movement,
    resizing,
    attention,
)


def odd_net(family: Callable[[Net, Draw], None], cases: int, seed: int = 0) -> Net:
    net, draw = Net(opset=21), Draw(seed)
    for _ in range(cases):
        family(net, draw)
    return net
