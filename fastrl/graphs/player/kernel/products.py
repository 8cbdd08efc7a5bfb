"""Matrix products, a tile of registers at a time. Each element is summed in the order of j, whatever its tile."""

from fastrl._ext.jit import inlined
from fastrl.graphs.player.kernel.codes import CODE, EXTENT_I, EXTENT_J, EXTENT_K, SPLAT, STRIDE_I, STRIDE_J, Finish
from fastrl.graphs.player.kernel.machine import Floats, Words, floats_on_stack, shifted
from fastrl.graphs.player.kernel.operands import element, operand_at
from fastrl.graphs.player.kernel.tiles import Tile, add_outer_product, add_rows, gated, rectified, repeated, store_rows
from fastrl.graphs.player.kernel.vectors import REGISTER, Block, lane_count, load_like, store_first, zeros

TARGET, LEFT, RIGHT, ADDEND, GATE = range(5)
# Six rows of this width fill three quarters of the registers: AVX-512 has 32 of them, and older CPUs have 16.
_WIDE = 64 if REGISTER == 16 else 2 * REGISTER
_HALF = _WIDE // 2
_QUARTER = max(_WIDE // 4, REGISTER)
_CACHED_FLOATS = 2**12
_PACKED_FLOATS = 2**15
_ROWS_WORTH_PACKING = 24

# Some columns of the right factor: the first float, and the stride of the rows.
Panel = tuple[Floats, int]


@inlined
def _play_tile(arena: Floats, instruction: Words, operands: Words, panel: Panel, i: int, k: int, tile: Tile) -> None:
    zero = tile[0]
    left = operand_at(operands, LEFT)
    column = element(arena, left, i, 0, 0)
    row, stride = panel
    for _ in range(instruction[EXTENT_J]):
        tile = add_outer_product(tile, column, left[STRIDE_I], load_like(row, zero))
        column = shifted(column, left[STRIDE_J])
        row = shifted(row, stride)

    addend = operand_at(operands, ADDEND)
    if addend[SPLAT]:
        tile = add_outer_product(tile, element(arena, addend, i, 0, k), addend[STRIDE_I], zero + 1.0)
    else:
        tile = add_rows(tile, element(arena, addend, i, 0, k), addend[STRIDE_I])
    target = operand_at(operands, TARGET)
    if target[CODE] == Finish.RELU:
        tile = rectified(tile)
    elif target[CODE] == Finish.GATE:
        gate = operand_at(operands, GATE)
        tile = gated(tile, element(arena, gate, i, 0, k), gate[STRIDE_I])
    store_rows(element(arena, target, i, 0, k), target[STRIDE_I], tile, instruction[EXTENT_K] - k)


@inlined
def _panel(arena: Floats, instruction: Words, right: Words, k: int, zero: Block, room: Floats) -> Panel:
    """Rows that are far apart evict each other from the cache, so those that many tiles read are packed into `room`."""
    first = element(arena, right, 0, 0, k)
    stride = right[STRIDE_J]
    depth = instruction[EXTENT_J]
    width = lane_count(zero)
    is_worth_it = instruction[EXTENT_I] >= _ROWS_WORTH_PACKING and depth * stride > _CACHED_FLOATS
    if not is_worth_it or depth * width > _PACKED_FLOATS:
        return first, stride
    for j in range(depth):
        store_first(shifted(room, j * width), load_like(shifted(first, j * stride), zero), width)
    return room, width


@inlined
def _play_panel(arena: Floats, instruction: Words, operands: Words, k: int, zero: Block, room: Floats) -> int:
    """All rows of as many columns as `zero` has lanes. Returns that number."""
    panel = _panel(arena, instruction, operand_at(operands, RIGHT), k, zero, room)
    i = 0
    while i < instruction[EXTENT_I]:
        remaining = instruction[EXTENT_I] - i
        if remaining >= 6 and remaining != 8:
            _play_tile(arena, instruction, operands, panel, i, k, repeated(zero, 6))
            i += 6
        elif remaining >= 4:
            _play_tile(arena, instruction, operands, panel, i, k, repeated(zero, 4))
            i += 4
        elif remaining >= 2:
            _play_tile(arena, instruction, operands, panel, i, k, repeated(zero, 2))
            i += 2
        else:
            _play_tile(arena, instruction, operands, panel, i, k, repeated(zero, 1))
            i += 1
    return lane_count(zero)


def play_product(arena: Floats, instruction: Words, operands: Words) -> int:
    room = floats_on_stack(_PACKED_FLOATS)
    k = 0
    while k < instruction[EXTENT_K]:
        remaining = instruction[EXTENT_K] - k
        if remaining > _HALF:
            k += _play_panel(arena, instruction, operands, k, zeros(_WIDE), room)
        elif remaining > _QUARTER:
            k += _play_panel(arena, instruction, operands, k, zeros(_HALF), room)
        else:
            k += _play_panel(arena, instruction, operands, k, zeros(_QUARTER), room)
    return 0
