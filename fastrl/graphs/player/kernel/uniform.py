"""The numbers of `tf.random.stateless_uniform`, bit for bit: Philox 4x32 with ten rounds (Salmon et al., 2011)."""

import numpy as np

from fastrl._ext.jit import inlined
from fastrl.graphs.player.kernel.codes import EXTENT_K
from fastrl.graphs.player.kernel.machine import Floats, Words
from fastrl.graphs.player.kernel.operands import element, operand_at

_LOW = 0xFFFFFFFF
_MANTISSA = 2**23 - 1
# TensorFlow scrambles the seeds under this key.
_SEED_KEY = (0x3EC8F720, 0x02461E29)


@inlined
def _philox(a: int, b: int, c: int, d: int, first_key: int, second_key: int) -> tuple[int, int, int, int]:
    """Each number holds 32 bits."""
    for _ in range(10):
        first = a * 0xD2511F53
        second = c * 0xCD9E8D57
        a = ((second >> 32) ^ b ^ first_key) & _LOW
        b = second & _LOW
        c = ((first >> 32) ^ d ^ second_key) & _LOW
        d = first & _LOW
        first_key += 0x9E3779B9
        second_key += 0xBB67AE85
    return a, b, c, d


@inlined
def _seed(arena: Floats, operand: Words) -> int:
    seed = element(arena, operand, 0, 0, 0)[0]
    return int(seed) if abs(seed) < 2.0**63 else 0


def play_uniform(arena: Floats, instruction: Words, operands: Words) -> int:
    first = _seed(arena, operand_at(operands, 1))
    second = _seed(arena, operand_at(operands, 2))
    mixed = _philox(first & _LOW, (first >> 32) & _LOW, second & _LOW, (second >> 32) & _LOW, *_SEED_KEY)
    count = instruction[EXTENT_K]
    for k in range(0, count, 4):
        bits = _philox(k // 4, 0, mixed[2], mixed[3], mixed[0], mixed[1])
        for index in range(4):
            if k + index < count:
                element(arena, operands, 0, 0, k + index)[0] = np.float32(bits[index] & _MANTISSA) * np.float32(2**-23)
    return 0
