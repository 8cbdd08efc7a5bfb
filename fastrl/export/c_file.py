"""A model as one file of C99, which needs only libm and no heap."""

import itertools
import string
from collections.abc import Sequence

from fastrl.export.c_statements import HELPERS, Lines, Statements, as_comment, indented
from fastrl.export.graph import Model, Node, Port

# Floats of scratch space. More would overflow the stack of a small thread or a microcontroller.
MOST_ON_STACK = 4096
# C promises no more of a `long`.
_MOST_FLOATS = 2**31 - 1

_FILE = string.Template("""\
/* A policy, exported by fastrl. Compile it as C99 or later, and link with -lm.
 *
 * Every array holds floats, with each part in row-major order. A discrete value is the number itself.
 *
$layout
 *
 * To use this file as a header, define POLICY_DECLARATIONS_ONLY and include it.
 * To link several policies, rename each one's three functions, as with -Dpolicy_act=left_act.
 */
#ifndef POLICY_FORMAT
#define POLICY_FORMAT 1
#define POLICY_OBSERVATION_SIZE $observation_size
#define POLICY_ACTION_SIZE $action_size
#define POLICY_MASK_SIZE $mask_size
#define POLICY_STATE_SIZE $state_size
#define POLICY_WORK_SIZE $work_size

#ifdef __cplusplus
extern "C" {
#endif

/* The likeliest action. It is NaN where policy_step would fail.
 * $memory_note */
void policy_act(const float *observation, float *action);

/* Begins a new episode for policy_act. */
void policy_reset(void);

/* As policy_act, with arrays of your own. Each of these may be NULL:
 *   mask   1 for each allowed choice and 0 for the others, entry after entry of the action.
 *   state  The policy's memory, which the call advances. Zeros begin an episode.
 *   work   Scratch space. $work_note
 * Returns 0, or 1 if an input is not finite, a discrete one is not in its space, the mask allows nothing or the
 * network overflows. The action is then NaN, and the state is as it was. */
int policy_step(const float *observation, const float *mask, float *state, float *action, float *work);

#ifdef __cplusplus
}
#endif
#endif

#ifndef POLICY_DECLARATIONS_ONLY
#include <math.h>
#include <stddef.h>
#include <stdint.h>

$definitions

static int policy_forward(const float *observation, const float *mask, float *state, float *action, float *work)
{
$body
}

static int policy_forward_alone(const float *observation, const float *mask, float *state, float *action)
{
    ${storage}float work[POLICY_WORK_SIZE];
    return policy_forward(observation, mask, state, action, work);
}

int policy_step(const float *observation, const float *mask, float *state, float *action, float *work)
{
    if (work)
        return policy_forward(observation, mask, state, action, work);
    return policy_forward_alone(observation, mask, state, action);
}

$acting
#endif
""")
_STAGE = string.Template("""\
static void policy_stage$number(const float *observation, const float *mask, const float *state, float *work)
{
    (void)observation, (void)mask, (void)state;
$body
}""")
_WITH_MEMORY = """\
static float policy_state[POLICY_STATE_SIZE];

void policy_reset(void)
{
    for (long i = 0; i < POLICY_STATE_SIZE; i++)
        policy_state[i] = 0.0f;
}

void policy_act(const float *observation, float *action)
{
    policy_step(observation, NULL, policy_state, action, NULL);
}"""
_WITHOUT_MEMORY = """\
void policy_reset(void) {}

void policy_act(const float *observation, float *action)
{
    policy_step(observation, NULL, NULL, action, NULL);
}"""
_REMEMBERS = "This policy remembers its steps in a static array: call policy_reset between episodes, on one thread."
_FORGETS = "This policy has no memory."
_ON_STACK = "Without it, the call uses the stack, and any number of threads may act at once."
_STATIC = "Without it, the call uses a static array, so only one thread may act at a time."


def _starts(ports: Sequence[Port]) -> list[int]:
    """Of each, and then the end of the last."""
    return list(itertools.accumulate((port.tensor.size for port in ports), initial=0))


def _layout(array: str, ports: Sequence[Port]) -> list[str]:
    lines = []
    for port, start in zip(ports, _starts(ports), strict=False):
        span = f"{start}..{start + port.tensor.size - 1}" if port.tensor.size > 1 else start
        if port.tensor.size:
            lines.append(f" *   {array}[{span}] is {as_comment(port.description)}.")
    return lines


def _statements(model: Model) -> Statements:
    places = zip(model.observations, _starts(model.observations), strict=False)
    arguments: dict[Node, tuple[str, int]] = {port.tensor.node: ("observation", start) for port, start in places}
    arguments |= {x.node: (name, 0) for name, x in (("mask", model.mask), ("state", model.state)) if x}
    results = [model.failed, *(port.tensor for port in model.actions), *filter(None, [model.next_state])]
    return Statements(results, arguments)


def _stage(number: int, lines: Lines) -> str:
    return _STAGE.substitute(number=number, body="\n".join(indented(lines)))


def _body(model: Model, statements: Statements, stages: int) -> str:
    lines = [f"policy_stage{number}(observation, mask, state, work);" for number in range(stages)]
    for port, start in zip(model.actions, _starts(model.actions), strict=False):
        lines += statements.copy(port.tensor, "action", start)
    if model.next_state:
        lines += ["if (state) {", *indented(statements.copy(model.next_state, "state", 0)), "}"]
    lines.append(f"return {statements.element(model.failed, ['0'])} != 0.0f;")
    return "\n".join(indented(lines))


def c_source(model: Model) -> bytes:
    statements = _statements(model)
    if statements.work_size > _MOST_FLOATS:
        raise ValueError(f"cannot export a network that needs {statements.work_size:,} floats of scratch space to C")
    stages = [_stage(number, lines) for number, lines in enumerate(statements.stages())]
    body = _body(model, statements, len(stages))
    helpers = [definition for name, definition in HELPERS.items() if any(name in stage for stage in stages)]
    is_small = statements.work_size <= MOST_ON_STACK
    return _FILE.substitute(
        layout="\n".join([*_layout("observation", model.observations), *_layout("action", model.actions)]),
        observation_size=_starts(model.observations)[-1],
        action_size=_starts(model.actions)[-1],
        mask_size=model.mask.size if model.mask else 0,
        state_size=model.state.size if model.state else 0,
        work_size=statements.work_size,
        memory_note=_REMEMBERS if model.state else _FORGETS,
        work_note=_ON_STACK if is_small else _STATIC,
        definitions="\n\n".join([*statements.tables, *helpers, *stages]),
        body=body,
        storage="" if is_small else "static ",
        acting=_WITH_MEMORY if model.state else _WITHOUT_MEMORY,
    ).encode("ascii")
