"""The option `hindsight` of the shared replay: what it needs of a run, and where its goals are judged.

- A step is drawn only once its episode has ended. An episode counts as truncated once it has waited for 1,000 steps, if
  it cannot go on after a resume, or if updates are due before any episode has ended. Checkpoints hold the waiting
  steps.
- With `n_step`, every reward in the sum is computed anew, and the sum stops where the new goal ends the episode.
- With priorities, a step has one priority, from its error under the goal with which it was last drawn.
- `policy_keys` and `value_keys` must have "desired_goal". The replay keeps "achieved_goal" even if no network sees it.
- Demonstrated steps get new goals like any others. They have no info, so `hindsight_info` is refused with them.
- `recurrent` and `expert` are refused, since stored memories and advice belong to the real goal. So are images that
  must be stacked, resized or rearranged for convolutions.
"""

import numpy as np

from fastrl._ext.rollout import Batch
from fastrl.arrays.replay.hindsight import Goals
from fastrl.envs.compiled_goals import compiled_judge
from fastrl.envs.goals import ACHIEVED, DESIRED, columns_of
from fastrl.rollouts.engines import Engine
from fastrl.rollouts.stepped_engine import SteppedEngine
from fastrl.training.demonstrations import DemonstrationSettings
from fastrl.training.run import Run
from fastrl.training.settings import HindsightSettings


def goals_of(run: Run, engine: Engine) -> Goals:
    keys = run.settings_of(HindsightSettings).hindsight_info
    if run.actor.extend:
        raise ValueError("hindsight cannot be used with an expert, whose advice was given for the real goal")
    if run.actor.frames:
        raise ValueError("hindsight cannot be used with images that are stacked, resized or moved for convolutions")
    if keys and run.settings_of(DemonstrationSettings).demonstrations is not None:
        raise ValueError("hindsight_info cannot be used with demonstrations, whose steps have no info")
    space = engine.spaces[0]
    if env := run.source.compiled:
        if keys:
            raise ValueError("hindsight_info is for Gymnasium environments; a compiled compute_reward takes no info")
        judge = compiled_judge(env.compute_reward, env.compute_terminated, space).__call__
    elif isinstance(engine, SteppedEngine):
        engine.follow_goals(keys)
        judge = engine.judge
    else:
        raise ValueError("hindsight cannot reach the compute_reward of a Gymnasium environment on a cluster")
    return Goals(columns_of(space, ACHIEVED), columns_of(space, DESIRED), len(keys), judge)


def count_reached_goals(run: Run, goals: Goals, batch: Batch) -> None:
    """The networks see those as desired goals too. Were the real goal fixed, its scaling would blow them up."""
    if run.settings.normalize_observations:
        observations = np.array(batch.observations)
        observations[..., goals.desired] = batch.next_observations[..., goals.achieved]
        run.observation_stats.update(observations, valid=None if batch.valid.all() else batch.valid)


def kept_info(engine: Engine) -> dict[str, np.ndarray]:
    """That of the engine's latest batch, as an argument of the buffer's `add`. Mostly there is none."""
    return {"info": engine.kept_info} if isinstance(engine, SteppedEngine) and engine.kept_info.size else {}
