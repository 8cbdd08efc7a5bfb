"""Writes a map's terms as codes for the kernel's one running value."""

from fastrl.graphs.player.kernel.codes import Code
from fastrl.graphs.player.lowering.operations import REDUCTIONS, Term
from fastrl.graphs.player.lowering.views import Buffer, Role, View

Link = tuple[int, View]

_SYMMETRIC = (Code.ADD, Code.MULTIPLY, Code.MAXIMUM, Code.MINIMUM, Code.EQUAL, Code.NOT_EQUAL, Code.MERGE)
_MIRRORED = {
    Code.SUBTRACT: Code.SUBTRACT_FROM,
    Code.DIVIDE: Code.DIVIDE_INTO,
    Code.LESS: Code.GREATER,
    Code.LESS_EQUAL: Code.GREATER_EQUAL,
}
# The code that does the same with its operands swapped.
_SWAPPED: dict[int, int] = {code: code for code in _SYMMETRIC}
_SWAPPED.update(_MIRRORED.items())
_SWAPPED.update((second, first) for first, second in _MIRRORED.items())


def _reads(code: int) -> bool:
    return code < Code.STORE


def chain_of(terms: list[Term]) -> list[Link]:
    links: list[Link] = []
    held = None
    for code, target, sources in terms:
        if code in _SWAPPED and sources[1] == held:
            code = _SWAPPED[code]
            sources = sources[::-1]
        if sources[0] != held:
            held = sources[0]
            links.append((Code.LOAD, held))
        if code in REDUCTIONS:
            links.append((code, target))
            continue
        if code != Code.LOAD:
            links.append((code, sources[-1] if _reads(code) else target))
        links.append((Code.SPILL if target.buffer.role is Role.REGISTER else Code.STORE, target))
        held = target
    read = {view.buffer for code, view in links if _reads(code)}
    return [(code, view) for code, view in links if code != Code.SPILL or view.buffer in read]


def scratch_slots(links: list[Link]) -> dict[Buffer, int]:
    """A slot for each value that is spilled."""
    last_reads = {view.buffer: index for index, (code, view) in enumerate(links) if _reads(code)}
    slots: dict[Buffer, int] = {}
    vacant: list[int] = []
    count = 0
    for index, (code, view) in enumerate(links):
        if code == Code.SPILL:
            slots[view.buffer] = vacant.pop() if vacant else count
            count = max(count, slots[view.buffer] + 1)
        elif view.buffer in slots and last_reads[view.buffer] == index:
            vacant.append(slots[view.buffer])
    return slots
