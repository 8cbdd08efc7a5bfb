"""Loops of a fixed length inside a step."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence

from fastrl.graphs.library import Tensor, tf

_unrolled = contextvars.ContextVar("unrolled", default=False)


@contextlib.contextmanager
def unrolled_loops() -> Iterator[None]:
    """Within the block, `recur` writes its turns out one by one, so that the graph has no loop."""
    token = _unrolled.set(True)
    try:
        yield
    finally:
        _unrolled.reset(token)


def recur(advance: Callable[..., Tensor], first: Tensor, inputs: Tensor, fixed: Sequence[Tensor]) -> Tensor:
    """The states `advance(state, inputs[t], *(each[t] for each in fixed))` for all t, joined along their first axis.

    The gradient flows into `first` and `inputs`, but not into what is `fixed`.
    """
    length = inputs.shape[0]
    fixed = [tf.stop_gradient(each) for each in fixed]
    if _unrolled.get():
        states = [first]
        for arguments in zip(*map(tf.unstack, (inputs, *fixed)), strict=True):
            states.append(advance(states[-1], *arguments))
        return tf.concat(states[1:], axis=0)
    # A TensorArray's gradient takes one slice at a turn, where that of indexing would add up whole arrays.
    slices = tf.TensorArray(inputs.dtype, length, element_shape=inputs.shape[1:]).unstack(inputs)

    def turn(t: Tensor, state: Tensor, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        state = advance(state, slices.read(t), *(tf.stop_gradient(each[t]) for each in fixed))
        return t + 1, state, states.write(t, state)

    start = tf.constant(0), first, tf.TensorArray(first.dtype, length, element_shape=first.shape)
    written = tf.while_loop(lambda t, *_: t < length, turn, start, maximum_iterations=length)[2]
    return tf.reshape(written.stack(), [length * first.shape[0], *first.shape[1:]])
