"""From a step to bytecode, pass by pass.

1. `tracing` traces the step at fixed shapes. `translation` folds constants and shape arithmetic, and turns slices,
   reshapes and transposes into views. Loops of a fixed length are written out, and each branch of a condition gets a
   guard.
2. `epilogues` moves biases and ReLUs into products, and `fusion` joins chains of element-wise operations into single
   passes. `aliasing` updates the weights in place.
3. `scheduling` draws up a few plans for the threads, and keeps the one with the shortest estimate.
4. `allocation` reuses memory that is no longer read, and `encoding` writes the kernel's tables.
"""

import numpy as np

from fastrl.graphs.player.bytecode import Bytecode, Place, Places
from fastrl.graphs.player.kernel.codes import OVERHANG
from fastrl.graphs.player.lowering import costs
from fastrl.graphs.player.lowering.aliasing import update_state, write_in_place
from fastrl.graphs.player.lowering.allocation import Arena, place_temporaries
from fastrl.graphs.player.lowering.encoding import Encoder
from fastrl.graphs.player.lowering.epilogues import absorb_epilogues
from fastrl.graphs.player.lowering.fusion import fuse
from fastrl.graphs.player.lowering.operations import Operation, readers_of, without_dead
from fastrl.graphs.player.lowering.scheduling import schedule
from fastrl.graphs.player.lowering.tiling import split_sums
from fastrl.graphs.player.lowering.tracing import Traced, trace
from fastrl.graphs.player.lowering.views import Role, View
from fastrl.graphs.seam import Signature


def _optimized(traced: Traced) -> list[Operation]:
    results = {view.buffer for view in (*traced.next_state, *traced.outputs.values())}
    operations = without_dead(traced.operations, results)
    operations = absorb_epilogues(operations, results)
    operations = fuse(operations, results)
    operations = write_in_place(operations, results)
    operations = update_state(operations, traced.state, traced.next_state)
    return split_sums(operations)


def _place_constants(arena: Arena, operations: list[Operation]) -> np.ndarray:
    buffers = [buffer for buffer in readers_of(operations) if buffer.role is Role.CONSTANT]
    arena.add(buffers)
    constants = np.zeros(arena.size, np.float32)
    for buffer in buffers:
        constants[arena.offsets[buffer] :][: buffer.size] = buffer.values
    return constants


def _place_arguments(arena: Arena, traced: Traced) -> Places:
    def place(view: View) -> Place:
        arena.add([view.buffer])
        return Place(arena.offsets[view.buffer], view.shape)

    state, batch, scalars = (tuple(map(place, views)) for views in (traced.state, traced.batch, traced.scalars))
    return Places(state, batch, scalars, {name: place(view) for name, view in traced.outputs.items()})


def lower(signature: Signature, most_lanes: int) -> Bytecode:
    traced = trace(signature)
    operations = _optimized(traced)
    tasks = schedule(operations, most_lanes)
    arena = Arena()
    constants = _place_constants(arena, operations)
    places = _place_arguments(arena, traced)
    place_temporaries(arena, tasks)
    tables = Encoder(arena).tables(tasks)
    nanoseconds = round(sum(map(costs.duration, operations)))
    return Bytecode(*tables, constants, arena.size + OVERHANG, places, nanoseconds)
