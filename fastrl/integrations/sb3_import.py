"""A trained Stable-Baselines3 model as a Policy."""

import os
import warnings
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import nn

from fastrl._base.treefile import Tree
from fastrl.envs.masks import MASK_KEY
from fastrl.envs.spaces import Observation
from fastrl.integrations.sb3_layers import (
    ClippedMean,
    Dense,
    Layer,
    array_of,
    dense_of,
    layers_of,
    read_extractor,
    refusal,
)
from fastrl.integrations.sb3_network import Network
from fastrl.integrations.sb3_observations import Observations, require_start_at_0
from fastrl.networks.own import NetworkFunction
from fastrl.policies.policy import Policy

_SAMPLES = 32
# Rounding stays far below this, and a layer that was misread does not.
_TOLERANCE = 1e-3
# A subclass that replaces one of these may act in any way.
_ACTING_METHODS = (
    *("predict", "_predict", "forward", "obs_to_tensor", "extract_features", "unscale_action"),
    *("get_distribution", "_get_action_dist_from_latent", "make_actor", "make_q_net"),
)


class _Actor(NamedTuple):
    """The part of a model that chooses actions."""

    extractor: nn.Module
    hidden: list[Layer]
    output: Dense
    head: Tree  # arguments of a Policy
    log_std: np.ndarray = np.zeros(0, np.float32)


def _side_by_side(mean: Dense, log_std: Dense) -> Dense:
    return Dense(np.hstack([mean.matrix, log_std.matrix]), np.hstack([mean.bias, log_std.bias]))


def _with_log_std(mean: Dense, log_std: np.ndarray) -> Dense:
    return _side_by_side(mean, Dense(np.zeros_like(mean.matrix), log_std))


def _gsde_log_std(owner: BasePolicy, extractor: nn.Module, hidden: nn.Module, seen: Observation) -> np.ndarray:
    """That of gSDE's noise, whose variance depends on the last hidden layer, averaged over the observations."""
    warnings.warn(
        "fastrl has no gSDE: the likeliest actions are the model's, but sampled ones get independent noise of about"
        " the same size",
        stacklevel=5,
    )
    with torch.no_grad():
        latent = hidden(BasePolicy.extract_features(owner, owner.obs_to_tensor(seen)[0], extractor))
        variance = (latent**2 @ owner.action_dist.get_std(owner.log_std) ** 2).mean(dim=0)
    return np.log(array_of(variance) + owner.action_dist.epsilon) / 2


def _on_policy_actor(policy: ActorCriticPolicy, seen: Observation) -> _Actor:
    if type(policy.mlp_extractor) is not MlpExtractor:
        raise refusal(f"the mlp_extractor {type(policy.mlp_extractor).__name__}, which is not an MlpExtractor")
    extractor = policy.pi_features_extractor
    modules = policy.mlp_extractor.policy_net
    hidden = layers_of(modules)
    output = dense_of(policy.action_net)
    if isinstance(policy.action_space, spaces.MultiBinary):
        # Each logit becomes a choice between the scores 0 and itself.
        paired = (np.stack([np.zeros_like(each), each], axis=-1).reshape(*each.shape[:-1], -1) for each in output)
        output = Dense(*paired)
    if not isinstance(policy.action_space, spaces.Box):
        return _Actor(extractor, hidden, output, {})
    log_std = _gsde_log_std(policy, extractor, modules, seen) if policy.use_sde else array_of(policy.log_std)
    if policy.squash_output:
        return _Actor(extractor, hidden, _with_log_std(output, log_std), {"action_head": "tanh_gaussian"})
    return _Actor(extractor, hidden, output, {"action_head": "continuous", "initial_log_std": 0.0}, log_std)


def _dqn_actor(policy: DQNPolicy, seen: Observation) -> _Actor:
    *hidden, output = policy.q_net.q_net
    return _Actor(policy.q_net.features_extractor, layers_of(hidden), dense_of(output), {})


def _td3_actor(policy: TD3Policy, seen: Observation) -> _Actor:
    *hidden, output, _tanh = policy.actor.mu
    return _Actor(policy.actor.features_extractor, layers_of(hidden), dense_of(output), {"action_head": "tanh"})


def _sac_actor(policy: SACPolicy, seen: Observation) -> _Actor:
    actor = policy.actor
    hidden = layers_of(actor.latent_pi)
    if actor.use_sde and actor.clip_mean > 0:
        unclipped = dense_of(actor.mu[0])
        hidden.append(ClippedMean(*unclipped, actor.clip_mean))
        features, actions = unclipped.matrix.shape
        mean = Dense(np.eye(actions + features, actions), np.zeros(actions))
    else:
        mean = dense_of(actor.mu)
    if actor.use_sde:
        output = _with_log_std(mean, _gsde_log_std(actor, actor.features_extractor, actor.latent_pi, seen))
    else:
        output = _side_by_side(mean, dense_of(actor.log_std))
    return _Actor(actor.features_extractor, hidden, output, {"action_head": "tanh_gaussian"})


_READERS = {ActorCriticPolicy: _on_policy_actor, DQNPolicy: _dqn_actor, TD3Policy: _td3_actor, SACPolicy: _sac_actor}


def _kind_of(model: object) -> type[BasePolicy]:
    """Which of the readers suits its policy."""
    if not isinstance(model, BaseAlgorithm):
        remedy = "; load it first, as with PPO.load(path)" if isinstance(model, str | os.PathLike) else ""
        raise TypeError(f"model must be a Stable-Baselines3 model, got {model!r:.80}{remedy}")
    own = type(model.policy)
    kind = next((kind for kind in _READERS if issubclass(own, kind)), None)
    if kind is None:
        raise refusal(f"the policy {own.__name__}, which is not that of PPO, A2C, DQN, DDPG, TD3 or SAC")
    for name in _ACTING_METHODS:
        if getattr(own, name, None) is not getattr(kind, name, None):
            raise refusal(f"the policy {own.__name__}, which replaces the method {name} of {kind.__name__}")
    return kind


def _read(model: BaseAlgorithm, kind: type[BasePolicy], observations: Observations) -> tuple[_Actor, Network]:
    require_start_at_0(model.action_space)
    model.policy.set_training_mode(False)  # As `predict` does.
    actor = _READERS[kind](model.policy, observations.samples(_SAMPLES)[1])
    branches, joint = read_extractor(actor.extractor)
    return actor, Network(observations, branches, joint + actor.hidden, actor.output)


def _require_same_actions(model: BaseAlgorithm, policy: Policy, observations: Observations) -> None:
    raw, seen = observations.samples(_SAMPLES)
    theirs = model.predict(seen, deterministic=True)[0]
    if isinstance(model.action_space, spaces.Box):
        ours = policy.act(raw)
    else:  # Rounding may break a tie the other way, so the model's choice need only be as likely as ours.
        ours = policy.query(raw, "log_prob")["log_prob"]
        theirs = policy.query(raw, "log_prob", action=theirs.astype(model.action_space.dtype))["log_prob"]
    if not np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE * max(np.abs(theirs).max(), 1)):
        raise refusal(
            "the model: model.predict chooses other actions than its layers give, as a hook or a subclass may"
        )


def import_policy(
    model: BaseAlgorithm, vec_normalize: VecNormalize | None = None, *, observation_space: Space | None = None
) -> Policy:
    """The policy of a PPO, A2C, DQN, DDPG, TD3 or SAC model. Its critics and its optimiser stay behind.

    It takes unscaled observations, since it holds the statistics of `vec_normalize`, which is by default that of the
    model's environment. `observation_space` is that of the environment in which it is to act, by default the model's
    own. It may have the channels of images last, and a stack of frames on a first axis, as `FrameStackObservation` has.

    The result is checked against `model.predict`. It also samples from the same distribution, except after gSDE, and
    after DQN, where it draws from the softmax of Q. PPO with `squash_output` gives a policy of SAC's kind.

    A features extractor of your own must be a chain of `Linear`, `Conv2d`, `Flatten`, `Dropout` and activations, or
    one for each part of a Dict, joined by `torch.cat`. The activations are `Tanh`, `ReLU`, `ELU`, `LeakyReLU`, `ReLU6`,
    `Hardtanh`, `Sigmoid`, `SiLU`, `GELU`, `Softplus` and `Mish`. Anything else raises a ValueError that names it.
    """
    kind = _kind_of(model)
    observations = Observations(model, vec_normalize, observation_space)
    actor, network = _read(model, kind, observations)
    policy = Policy(observations.space, model.action_space, **network.arguments(), **actor.head)
    policy = policy.with_weights(np.concatenate([*network.weights, actor.log_std]))
    mean = np.concatenate([part.mean for part in network.inputs])
    std = np.concatenate([part.std for part in network.inputs])
    policy = policy.with_observation_stats(mean, std, clip=network.clip)
    _require_same_actions(model, policy, observations)
    if MASK_KEY in observations.parts and not isinstance(model.action_space, spaces.Box):
        warnings.warn(f"the policy obeys the observation's {MASK_KEY!r}, which the model only saw", stacklevel=2)
    return policy


def import_network(
    model: BaseAlgorithm, vec_normalize: VecNormalize | None = None, *, observation_space: Space | None = None
) -> NetworkFunction | None:
    """The `network` of the policy that `import_policy` gives for the same arguments, or None if that needs none.

    The built-in layers have one activation throughout (tanh, ReLU, ELU, or a leaky ReLU of slope 0.2), and dense layers
    for only one image. Any other model becomes a network function, as does SAC with gSDE, and a Dict in which a part
    outside `norm_obs_keys` can exceed `clip_obs`. Files hold no code, so to train such a policy from a file, or to load
    its run, pass this as `network`.
    """
    kind = _kind_of(model)
    _, network = _read(model, kind, Observations(model, vec_normalize, observation_space))
    return network.arguments().get("network")
