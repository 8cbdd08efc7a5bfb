"""How off-policy agents behave while they collect: random actions, action noise and parameter noise."""

from typing import NamedTuple

import numpy as np

from fastrl._ext.dense import pack
from fastrl._ext.heads import CHOICES, Head, all_finite, draw, recall, retain, to_action
from fastrl._ext.jit import inlined, kernel
from fastrl._ext.network import Network
from fastrl._ext.rollout import Workspace, collect_with
from fastrl._ext.streams import gaussian, unit


class Explorer(NamedTuple):
    """Noise has a row for each environment, and starts afresh with each of its episodes."""

    network: Network
    head: Head
    weights: np.ndarray
    packed: np.ndarray  # one row, or with parameter noise each environment's weights + sigma * perturbation
    perturbations: np.ndarray  # no rows without parameter noise
    perturbed: np.ndarray  # 1 for the weights that take noise, else 0
    sigma: np.float32
    random_share: float  # of the network's actions, which are replaced by uniform ones
    mentor: np.ndarray  # the packed weights of a second network, whose softmax is sampled
    mentor_share: float
    action_noise: np.ndarray  # x <- keep * x + spread * N(0, 1) at each step
    keep: float
    spread: float
    samples: bool  # whether actions are drawn from the network's distribution, rather than being its likeliest
    always_observes: bool  # whether the network also runs before a uniform action, for the sake of its memory


@inlined
def _draw_uniform(head: Head, mask: np.ndarray, stream: np.ndarray, sample: np.ndarray) -> None:
    if head.kind != CHOICES:
        for i in range(len(sample)):
            sample[i] = 2.0 * unit(stream) - 1.0
        return
    for i in range(len(sample)):
        first = head.edges[i]
        choices = head.edges[i + 1] - first
        allowed = 0
        for j in range(choices):
            allowed += len(mask) == 0 or mask[first + j]
        remaining = int(unit(stream) * allowed)
        for j in range(choices):
            if len(mask) == 0 or mask[first + j]:
                if remaining == 0:
                    sample[i] = j
                remaining -= 1


@inlined
def _explore(
    explorer: Explorer, env: int, age: int, observation: np.ndarray, mask: np.ndarray, workspace: Workspace
) -> float:
    head = explorer.head
    stream = workspace.stream
    sample = workspace.sample
    noise = explorer.action_noise[env]
    packed = explorer.packed[env if len(explorer.perturbations) else 0]
    if age == 0:
        for i in range(len(noise)):
            noise[i] = 0.0
        if len(explorer.perturbations):
            perturbation = explorer.perturbations[env]
            for i in range(len(perturbation)):
                perturbation[i] = gaussian(stream) * explorer.perturbed[i]
            pack(explorer.network.layers, explorer.weights, perturbation, explorer.sigma, packed)
    samples = explorer.samples
    is_uniform = False
    if explorer.mentor_share > 0 and unit(stream) < explorer.mentor_share:
        packed = explorer.mentor
        samples = True
    elif explorer.random_share > 0:
        is_uniform = unit(stream) < explorer.random_share
    outcome = 0.0
    if explorer.always_observes or not is_uniform:
        outcome = draw(explorer.network, head, packed, observation, mask, samples, stream, workspace.work, sample)
    if is_uniform:
        _draw_uniform(head, mask, stream, sample)
        return outcome
    for i in range(len(noise) if explorer.spread > 0 else 0):
        noise[i] = explorer.keep * noise[i] + explorer.spread * gaussian(stream)
        sample[i] = min(max(sample[i] + noise[i], -1.0), 1.0)
    return outcome


_collect_explored = collect_with(_explore)


@kernel
def collect_explored(*arguments: object) -> tuple[int, int]:
    """Fill a batch with an Explorer. Returns (status, env)."""
    return _collect_explored(*arguments)


@kernel
def explore_rows(
    explorer: Explorer,
    observations: np.ndarray,
    masks: np.ndarray,
    ages: np.ndarray,
    streams: np.ndarray,
    workspace: Workspace,
    samples: np.ndarray,
    actions: np.ndarray,
    outcomes: np.ndarray,
) -> bool:
    """One step of each environment. False if a network overflowed."""
    for env in range(len(observations)):
        workspace.stream[0] = streams[env]
        if len(workspace.memories):
            recall(workspace.memories[env], workspace.work)
        outcomes[env] = _explore(explorer, env, ages[env], observations[env], masks[env], workspace)
        if len(workspace.memories):
            retain(workspace.work, workspace.memories[env])
        streams[env] = workspace.stream[0]
        for i in range(len(workspace.sample)):
            samples[env, i] = workspace.sample[i]
        to_action(explorer.head, workspace.sample, actions[env])
    return all_finite(outcomes)
