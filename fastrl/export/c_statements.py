"""A graph's operations as loops in C, on one scratch array named `work`."""

import json
import re
from collections.abc import Mapping, Sequence

import numpy as np

from fastrl.export.graph import (
    Constant,
    Convolution,
    Input,
    Join,
    Map,
    Node,
    Product,
    Reduction,
    Resize,
    Shape,
    Tensor,
    evenly_spaced,
    nodes_behind,
    without_repeats,
)

# A NaN passes through the maximum, the minimum and ReLU, as it does in fastrl's kernels.
FUNCTIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "maximum": "policy_max({0}, {1})",
    "minimum": "policy_min({0}, {1})",
    "less": "{0} < {1} ? 1.0f : 0.0f",
    "less_equal": "{0} <= {1} ? 1.0f : 0.0f",
    "equal": "{0} == {1} ? 1.0f : 0.0f",
    "not_equal": "{0} != {1} ? 1.0f : 0.0f",
    "not_finite": "policy_not_finite({0})",
    "where": "{0} != 0.0f ? {1} : {2}",
    "relu": "{0} < 0.0f ? 0.0f : {0}",
    "elu": "{0} < 0.0f ? expm1f({0}) : {0}",
    "sigmoid": "1.0f / (1.0f + expf(-({0})))",
    "abs": "fabsf({0})",
    "round": "rintf({0})",
    "pow": "powf({0}, {1})",
    "atan2": "atan2f({0}, {1})",
    **{
        name: name + "f({0})"
        for name in ("floor", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "erf", "erfc")
    },
}
HELPERS = {
    "policy_max": "static float policy_max(float x, float y) { return x < y || y != y ? y : x; }",
    "policy_min": "static float policy_min(float x, float y) { return x > y || y != y ? y : x; }",
    "policy_not_finite": """\
/* It reads the bits, because -ffast-math removes isfinite. */
static float policy_not_finite(float x)
{
    union { float number; uint32_t bits; } both;
    both.number = x;
    return (both.bits & 0x7f800000u) == 0x7f800000u ? 1.0f : 0.0f;
}""",
}
_NON_FINITE = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}
_NUMBERS_IN_A_LINE = 8
_LINES_IN_A_STAGE = 120
Lines = list[str]


def as_comment(text: str) -> str:
    """One line of ASCII that cannot open or close a comment, hold a trigraph or continue on the next line."""
    escaped = json.dumps(text)[1:-1].replace('\\"', '"')
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", r"\\", escaped)


def _literals(array: np.ndarray) -> list[str]:
    """The shortest that give the same float32 or integer."""
    texts = array.ravel().astype(str).tolist()
    return [_NON_FINITE.get(text) or f"{text}f" for text in texts] if array.dtype.kind == "f" else texts


def _affine_index(places: np.ndarray, indices: Sequence[str]) -> str | None:
    """The places as a sum of multiples of the indices. None if they are not evenly spaced."""
    base = int(places.flat[0])
    strides = [int(places.take(1, axis).flat[0]) - base if n > 1 else 0 for axis, n in enumerate(places.shape)]
    if not np.array_equal(places, evenly_spaced(base, strides, places.shape)):
        return None
    steps = [(index, stride) for index, stride in zip(indices, strides, strict=True) if stride]
    terms = [index if stride == 1 else f"{stride} * {index}" for index, stride in steps]
    return " + ".join([str(base), *terms] if base or not terms else terms)


def indented(lines: Lines) -> Lines:
    return [f"    {line}" for line in lines]


def _block(head: str, body: Lines) -> Lines:
    return [head, *indented(body)] if len(body) == 1 else [f"{head} {{".lstrip(), *indented(body), "}"]


def _loops(indices: Sequence[str], shape: Shape, body: Lines) -> Lines:
    """An axis of the length 1 gets no loop, and no element is addressed with its index."""
    for index, length in reversed(list(zip(indices, shape, strict=True))):
        if length > 1:
            body = _block(f"for (long {index} = 0; {index} < {length}; {index}++)", body)
    return body


def _scoped(indices: Sequence[str], shape: Shape, body: Lines) -> Lines:
    """For a body that declares variables."""
    return _loops(indices, shape, body) if max(shape, default=1) > 1 else _block("", body)


def _indices(shape: Shape) -> list[str]:
    return [f"i{axis}" for axis in range(len(shape))]


def _offsets(nodes: Sequence[Node], results: Sequence[Tensor]) -> dict[Node, int]:
    """Each node gets the first gap in `work` between those that are still needed."""
    last_uses = {operand.node: time for time, node in enumerate(nodes) for operand in node.operands}
    last_uses |= {result.node: len(nodes) for result in results}
    offsets: dict[Node, int] = {}
    alive: list[Node] = []
    for time, node in enumerate(nodes):
        alive = sorted((other for other in alive if last_uses[other] >= time), key=offsets.__getitem__)
        offset = 0
        for other in alive:
            if offset + node.size <= offsets[other]:
                break
            offset = offsets[other] + other.size
        offsets[node] = offset
        alive.append(node)
    return offsets


class Statements:
    """`arguments` has the C array and the offset of each input."""

    def __init__(self, results: Sequence[Tensor], arguments: Mapping[Node, tuple[str, int]]) -> None:
        self._arguments = arguments
        self._nodes = [node for node in nodes_behind(results) if self._is_in_work(node)]
        self._offsets = _offsets(self._nodes, results)
        self._table_names: dict[tuple[str, bytes], str] = {}
        self.tables: list[str] = []  # the definitions of those that the statements so far have used
        self.work_size = max(offset + node.size for node, offset in self._offsets.items())

    @staticmethod
    def _is_in_work(node: Node) -> bool:
        return node.default is not None if isinstance(node, Input) else not isinstance(node, Constant)

    def stages(self) -> list[Lines]:
        """All the operations, in pieces, since compilers are slow on a very long function."""
        stages: list[Lines] = [[]]
        for node in self._nodes:
            if len(stages[-1]) > _LINES_IN_A_STAGE:
                stages.append([])
            stages[-1] += self._of_node(node)
        return stages

    def copy(self, source: Tensor, array: str, offset: int) -> Lines:
        indices = _indices(source.shape)
        target = _affine_index(offset + np.arange(source.size).reshape(source.shape), indices)
        return _loops(indices, source.shape, [f"{array}[{target}] = {self.element(source, indices)};"])

    def element(self, x: Tensor, indices: Sequence[str]) -> str:
        if (values := x.values) is not None:
            assert isinstance(x.node, Constant)
            return self._entry(values, indices, x.node.name)
        array, offset = ("work", self._offsets[x.node]) if x.node in self._offsets else self._arguments[x.node]
        places = offset + x.places
        return f"{array}[{_affine_index(places, indices) or self._entry(places, indices)}]"

    def _entry(self, values: np.ndarray, indices: Sequence[str], name: str = "") -> str:
        values = without_repeats(values)
        if values.size == 1:
            return _literals(values)[0]
        index = _affine_index(np.arange(values.size).reshape(values.shape), indices)
        return f"{self._table(values, name)}[{index}]"

    def _table(self, values: np.ndarray, name: str) -> str:
        kind = "float" if values.dtype.kind == "f" else "int32_t"
        key = kind, values.tobytes()
        if key not in self._table_names:
            identifier = self._table_names[key] = f"policy_table{len(self.tables)}"
            numbers = _literals(values)
            starts = range(0, len(numbers), _NUMBERS_IN_A_LINE)
            rows = ",\n    ".join(", ".join(numbers[start : start + _NUMBERS_IN_A_LINE]) for start in starts)
            comment = f"/* {as_comment(name)} */\n" if name else ""
            self.tables.append(f"{comment}static const {kind} {identifier}[{len(numbers)}] = {{\n    {rows}\n}};")
        return self._table_names[key]

    def _of_node(self, node: Node) -> Lines:
        indices = _indices(node.shape)
        target = self.element(node.whole(), indices)
        match node:
            case Input():
                array, _ = self._arguments[node]
                return _loops(indices, node.shape, [f"{target} = {self._optional(node, array)};"])
            case Map():
                operands = [self.element(operand, indices) for operand in node.operands]
                return _loops(indices, node.shape, [f"{target} = {FUNCTIONS[node.function].format(*operands)};"])
            case Reduction():
                return _scoped(indices, node.shape, self._reduction(node, indices[:-1], target))
            case Product():
                return self._product(node, indices, target)
            case Convolution():
                return self._convolution(node, indices, target)
            case Resize():
                return _scoped(indices, node.shape, self._resize(node, indices, target))
        assert isinstance(node, Join)
        starts = np.cumsum([self._offsets[node], *(part.size for part in node.operands)]).tolist()
        pieces = zip(node.operands, starts, strict=False)
        return [line for part, start in pieces for line in self.copy(part, "work", start)]

    @staticmethod
    def _optional(node: Input, array: str) -> str:
        return f"{array} ? {array}[{'i0' if node.size > 1 else 0}] : {node.default}f"

    def _reduction(self, node: Reduction, outer: Sequence[str], target: str) -> Lines:
        (x,) = node.operands
        each = self.element(x, [*outer, "j"])
        first = "float total = 0.0f;" if node.function == "sum" else "float total = -INFINITY;"
        if node.function == "argmax":
            index = "(float)j" if x.shape[-1] > 1 else "0.0f"
            step = _block(f"if ({each} > total)", [f"total = {each};", f"{target} = {index};"])
            return [first, f"{target} = 0.0f;", *_loops(["j"], x.shape[-1:], step)]
        step = [f"total += {each};" if node.function == "sum" else f"total = policy_max(total, {each});"]
        return [first, *_loops(["j"], x.shape[-1:], step), f"{target} = total;"]

    def _product(self, node: Product, indices: Sequence[str], target: str) -> Lines:
        """The columns are the innermost loop, which compilers can vectorise without reordering a sum."""
        left, right = node.operands
        *rows, column = indices
        term = f"{self.element(left, [*rows, 'j'])} * {self.element(right, ['j', column])}"
        zeros = _loops([column], node.shape[-1:], [f"{target} = 0.0f;"])
        sums = _loops(["j", column], right.shape, [f"{target} += {term};"])
        return _loops(rows, node.shape[:-1], [*zeros, *sums])

    def _convolution(self, node: Convolution, indices: Sequence[str], target: str) -> Lines:
        image, filters = node.operands
        term = f"{self.element(image, ['y', 'x', 'c'])} * {self.element(filters, ['dy', 'dx', 'c', indices[2]])}"
        body = _loops(["c", indices[2]], filters.shape[2:], [f"{target} += {term};"])
        for axis, name in ((1, "x"), (0, "y")):
            corner = f"{node.stride} * {indices[axis]}" if node.shape[axis] > 1 else "0"
            place = f"const long {name} = {corner} + d{name} - {node.margins[axis][0]};"
            skip = f"if ({name} < 0 || {name} >= {image.shape[axis]}) continue;"
            body = _block(f"for (long d{name} = 0; d{name} < {filters.shape[axis]}; d{name}++)", [place, skip, *body])
        zeros = _loops(indices[2:], node.shape[2:], [f"{target} = 0.0f;"])
        return _loops(indices[:2], node.shape[:2], [*zeros, *body])

    def _resize(self, node: Resize, indices: Sequence[str], target: str) -> Lines:
        (planes,) = node.operands
        factors = [f"(double){self.element(planes, [indices[0], 'y', 'x'])}"]
        heads = []
        for overlaps, new, old in zip(node.overlaps, indices[1:], "yx", strict=True):
            factors.append(self._entry(overlaps.astype(np.int64), [new, old]))
            first = (overlaps > 0).argmax(axis=1)
            start, stop = (self._entry(edge, [new]) for edge in (first, first + (overlaps > 0).sum(axis=1)))
            heads.append(f"for (long {old} = {start}; {old} < {stop}; {old}++)")
        sums = _block(heads[0], _block(heads[1], [f"total += {' * '.join(factors)};"]))
        mean = f"total / {planes.shape[1] * planes.shape[2]}.0"
        value = mean if node.byte_gain is None else f"rint(fmin({mean} * {node.byte_gain}, 255.0))"
        return ["double total = 0.0;", *sums, f"{target} = (float)({value});"]
