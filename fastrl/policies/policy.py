"""The policy as users hold it: from observations to what `env.step` takes."""

import copy
import dataclasses
import importlib
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import ArrayLike

from fastrl._base import checks, seeds
from fastrl._base.atomic import replacing
from fastrl._base.buffers import frozen
from fastrl._base.paths import FilePath
from fastrl._base.treefile import Tree, write_tree
from fastrl.envs.masks import Mask, MaskCodec
from fastrl.envs.spaces import (
    Action,
    ActionCodec,
    ObservationCodec,
    boxes_of,
    describe_space,
    is_bounded,
    only_parts,
    ordered_like,
    rebuild_space,
)
from fastrl.envs.text_parts import warn_of_text, without_text
from fastrl.export.files import format_of
from fastrl.networks.encoder import Convolutions
from fastrl.networks.own import NetworkFunction
from fastrl.networks.spec import InputScaling, NetworkSpec
from fastrl.networks.torso import Torso
from fastrl.policies.actor import Actor
from fastrl.policies.body import DEFAULT_HIDDEN, DEFAULT_RECURRENT_SIZE, Body, stored_architecture
from fastrl.policies.critic import Critic
from fastrl.policies.exporting.step import model_of
from fastrl.policies.fitting import is_alike, require_same_actions
from fastrl.policies.guidance import Advisor, Guide, missing_expert
from fastrl.policies.heads import SQUASHED_HEADS, box_entries, build_head, has_linear_outputs, is_binned, output_count
from fastrl.policies.images import Image
from fastrl.policies.queries import Query, Recalled, answer, check_outputs, inputs_and_memories, next_state
from fastrl.policies.readings import ChannelAxis, ImageScale, Reading, check_keys
from fastrl.policies.scaling import checked_vector, on_rows_of, scaling_of

OUTPUT_GAIN = 0.01
_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))


def _streams(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.integers(2**64, size=count, dtype=np.uint64)


class Policy:
    """A network, its input statistics and its action head. It never changes, and never needs TensorFlow.

    For Box actions, `action_head` is "continuous" (the outputs as they are), "scaled" (-1 and 1 map to the
    bounds), "tanh" (squashed into them), "tanh_gaussian" (squashed, with a deviation for each observation),
    "uniform:K" (K evenly spaced values for each entry) or "custom:-1,...,1" (chosen ones). With
    `initial_log_std`, the first two are Gaussian. Discrete actions have categorical outputs. In a Dict or a Tuple of
    actions, each part has its own, and `action_head` applies to every Box. A `guided` policy also sees an expert's
    action and value: see `with_expert`.

    `recurrent` ("gru" or "lstm") adds a cell after the hidden layers. `value_head` adds a value to the outputs.

    Any of `convolutions`, `image_size`, `frame_stack`, `join_after`, `image_keys`, `channel_axis` and `image_scale`
    makes the observation's images inputs of their own, which the other parts join after `join_after` hidden layers.
    `conv_layer_norm` is `layer_norm` for the convolutions.

    `network`, a function of (layers, observation), takes the place of the hidden layers and convolutions. With `keys`,
    the policy has only those parts of a Dict observation, and ignores any others that it is given.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        hidden: tuple[int, ...] = DEFAULT_HIDDEN,
        activation: str = "tanh",
        layer_norm: bool = False,
        action_head: str = "continuous",
        initial_log_std: float | None = None,
        clip_actions: bool = True,
        guided: bool = False,
        recurrent: str | None = None,
        recurrent_size: int = DEFAULT_RECURRENT_SIZE,
        convolutions: str | Convolutions | None = None,
        image_size: tuple[int, int] | None = None,
        frame_stack: int = 1,
        join_after: int = 0,
        value_head: bool = False,
        orthogonal_init: bool = False,
        seed: int = 0,
        network: NetworkFunction | Torso | None = None,
        keys: Sequence[str] | None = None,
        conv_layer_norm: bool = False,
        image_keys: Sequence[str] | None = None,
        channel_axis: ChannelAxis | None = None,
        image_scale: ImageScale | None = None,
        images: Sequence[Reading] | None = None,  # Not public: what a file stores in place of the last three.
    ) -> None:
        self._keys = None if keys is None else check_keys("keys", keys)
        chosen = only_parts(observation_space, self._keys)
        warn_of_text(chosen, self._keys or ())
        self._observe(copy.deepcopy(without_text(chosen, self._keys or ())))
        self._action_space = copy.deepcopy(action_space)
        self._actions = ActionCodec(self._action_space)
        self._action_head = action_head
        self._clip_actions = checks.boolean("clip_actions", clip_actions)
        log_std = 0.0 if initial_log_std is None else checks.real("initial_log_std", initial_log_std, -50, 50)
        gaussian = has_linear_outputs(action_space, action_head) and initial_log_std is not None
        self._check_bins(action_space, action_head)
        head = build_head(action_space, action_head, gaussian, self._clip_actions)
        if checks.boolean("guided", guided) and action_head not in SQUASHED_HEADS:
            raise ValueError(f"a guided policy needs the action_head 'tanh' or 'tanh_gaussian', got {action_head!r}")
        if guided and self._actions.has_parts:
            raise ValueError(f"a guided policy needs Box actions, got {action_space}")
        self._masks = MaskCodec(self._action_space)
        body = Body(
            hidden=hidden,
            activation=activation,
            layer_norm=layer_norm,
            recurrent=recurrent,
            recurrent_size=recurrent_size,
            convolutions=convolutions,
            image_size=image_size,
            frame_stack=frame_stack,
            join_after=join_after,
            conv_layer_norm=conv_layer_norm,
            image_keys=image_keys,
            channel_axis=channel_axis,
            image_scale=image_scale,
            images=images,
            value_head=value_head,
            network=network,
        )
        log_stds = box_entries(head) if gaussian else 0
        advice = self._actions.size + 1 if guided else 0
        prepared = body.images_in(self._observation_space)
        spec, frames = body.build(self._observation_space, prepared, output_count(head), log_stds, advice)
        rng = seeds.generator(seeds.check_seed(seed), "policy weights")
        orthogonal = checks.boolean("orthogonal_init", orthogonal_init)
        weights = self._first_weights(spec, rng, log_std, orthogonal)
        unscaled = InputScaling.identity(spec.inputs)
        self._std = unscaled.scale
        self._actor = Actor(spec, head, weights, unscaled, missing_expert if guided else None, frames, prepared)
        if spec.encoder:
            vars(self).update(vars(self.with_observation_stats(unscaled.shift, unscaled.scale, clip=None)))

    def _observe(self, space: Space) -> None:
        self._observation_space = space
        self._observations = ObservationCodec(space)
        is_box = isinstance(space, spaces.Box) and self._observations.dtype == np.float32
        self._box_shape = space.shape if is_box else None

    def _check_bins(self, space: Space, action_head: str) -> None:
        if is_binned(action_head) and not all(is_bounded(box).all() for box in boxes_of(space)):
            raise ValueError(f"the bounds must be finite for action_head {action_head!r}, got {space}")

    def _first_weights(
        self, spec: NetworkSpec, rng: np.random.Generator, log_std: float, orthogonal: bool
    ) -> np.ndarray:
        return frozen(spec.initial_weights(rng, OUTPUT_GAIN, log_std, orthogonal), np.float32)

    @property
    def observation_space(self) -> Space:
        return self._observation_space

    @property
    def action_space(self) -> Space:
        return self._action_space

    @property
    def activation(self) -> str | None:
        """After each hidden layer and convolution: "tanh", "relu", "elu" or "lrelu", whose slope below 0 is 0.2.

        None where a `network` of your own makes all the hidden layers.
        """
        spec = self._actor.spec
        return None if spec.torso and not spec.hidden else spec.activation

    @property
    def action_head(self) -> str | None:
        """How the outputs become the entries of a Box. None for actions without one, where the largest output wins."""
        return self._action_head if boxes_of(self._action_space) else None

    @property
    def observation_clip(self) -> float | None:
        """The network sees (observation - observation_mean) / observation_std, clipped at plus and minus this."""
        return None if math.isinf(self._actor.scaling.clip) else self._actor.scaling.clip

    @property
    def clip_actions(self) -> bool:
        return self._clip_actions

    @property
    def weights(self) -> np.ndarray:
        """The read-only flat vector: W (row-major) then b, layer by layer, then any log_std."""
        return self._actor.weights.view()

    @property
    def named_weights(self) -> dict[str, np.ndarray]:
        """Views of `weights`: "l0/w", "l0/b", ..., "out/w", "out/b" and any "log_std".

        Those of a `network` come first, under the names that it gave them.
        """
        return self._actor.spec.named(self.weights)

    @property
    def observation_mean(self) -> np.ndarray:
        return self._actor.scaling.shift.view()

    @property
    def observation_std(self) -> np.ndarray:
        return self._std.view()

    def act(self, observation: object, *, rng: np.random.Generator | None = None, mask: Mask | None = None) -> Any:
        """The action for one observation, or actions for a batch: the likeliest, or sampled with `rng`.

        `mask` is true for each allowed choice of a discrete space. For a Dict or a Tuple, it may have a mask or None
        for each part. An observation's "action_mask" applies too.
        """
        if mask is None and (action := self._act_once(observation, rng)) is not None:
            return action
        query = read_query(self, observation, rng, mask)
        acts = self._actor.act(query.rows, query.masks, query.streams, self._actor.new_workspace())
        return self._actions.decode(acts.actions, query.batch_shape)

    def step(
        self,
        observation: object,
        state: ArrayLike | None = None,
        *,
        episode_start: ArrayLike | None = None,
        rng: np.random.Generator | None = None,
        mask: Mask | None = None,
    ) -> tuple[Any, np.ndarray]:
        """As `act`, for a policy that remembers: returns (action, the `state` for the next call).

        A state of None begins new episodes, as does `episode_start` for the rows that it flags. It also works for a
        policy without memory.
        """
        stateless = state is None or (type(state) is np.ndarray and state.shape == (0,) and state.dtype in _FLOATS)
        if stateless and episode_start is None and mask is None:
            action = self._act_once(observation, rng)
            if action is not None:
                return action, np.zeros(0, np.float32)
        query = read_query(self, observation, rng, mask, Recalled(state, episode_start))
        workspace = self._actor.new_workspace(rows=len(query.rows))
        workspace.memories[:] = query.memories
        acts = self._actor.act(query.rows, query.masks, query.streams, workspace)
        return self._actions.decode(acts.actions, query.batch_shape), next_state(self._actor, query, workspace.memories)

    def _act_once(self, observation: object, rng: np.random.Generator | None) -> np.ndarray | np.integer | None:
        """The short way for the usual call. None leaves all others, and every complaint, to the general one."""
        if type(observation) is not np.ndarray or observation.shape != self._box_shape:
            return None
        if observation.dtype not in _FLOATS or not self._actor.is_plain:
            return None
        if rng is not None and not isinstance(rng, np.random.Generator):
            return None
        stream = None if rng is None else _streams(rng, 1)
        action = self._actor.act_once(observation.flatten(), stream)
        return None if action is None else self._actions.decode(action, ())

    def query(
        self,
        observation: object,
        outputs: str | Sequence[str],
        *,
        action: Action | None = None,
        state: ArrayLike | None = None,
        episode_start: ArrayLike | None = None,
        rng: np.random.Generator | None = None,
        mask: Mask | None = None,
    ) -> dict[str, Any]:
        """A dict of the named outputs: "action", "log_prob", "prob", "entropy", "value", "hidden" or "state".

        The likelihood is that of `action` if given, and else that of the policy's own, drawn as by `step`. For a
        tanh_gaussian head, the density includes the squashing, and is 0 beyond the bounds. For Dict and Tuple actions,
        the log-probability and the entropy are sums over the parts.
        """
        names = check_outputs(self._actor, outputs, action is not None)
        query = read_query(self, observation, rng, mask, Recalled(state, episode_start))
        return answer(self._actor, self._actions, query, names, action)

    def with_weights(self, weights: ArrayLike) -> "Policy":
        """A copy with another flat vector."""
        return self._changed(weights=checked_vector("weights", weights, self._actor.spec.size))

    def with_observation_stats(self, mean: ArrayLike, std: ArrayLike, *, clip: float | None = 5.0) -> "Policy":
        """A copy whose network sees clip((observation - mean) / std, +-clip), over flattened observations.

        An image policy's come after resizing and stacking, and its pixels keep their own scale.
        """
        scaling, spread = scaling_of(self._actor, mean, std, clip)
        policy = self._changed(scaling=scaling)
        policy._std = spread
        return policy

    def with_expert(self, expert: "Policy | Advisor | Callable[[Any], object]") -> "Policy":
        """A copy of a guided policy that consults `expert`: a policy, or a function from one observation to an
        action or to (action, value)."""
        if self._actor.extend is None:
            raise ValueError("expert applies only to a policy that was trained with one")
        if isinstance(expert, Policy):
            expert = advisor_of(expert, None)
        if isinstance(expert, Advisor):
            seen = ordered_like(self._observation_space, expert.policy.observation_space)
            check_fits(expert.policy, seen, self._action_space)
        elif not callable(expert):
            raise TypeError(f"expert must be a policy or a function of the observation, got {expert!r}")
        return self._changed(extend=Guide(expert, self._observation_space, self._actions, self._actor.head))

    def save(self, path: FilePath) -> None:
        """Write a file for `fastrl.load_policy`."""
        write_tree(path, "policy", {"policy": self._to_tree()})

    def export(self, path: FilePath, *, mask_input: bool = False) -> None:
        """Write the likeliest action, with all that leads to it, as an ONNX model (.onnx) or as one C file (.c).

        `mask_input` gives the ONNX model an input for an action mask, which the C file can always take.
        """
        content_of, always_takes_mask = format_of(path)
        if checks.boolean("mask_input", mask_input) and not self._masks.size:
            raise ValueError(f"a mask needs a Discrete, MultiDiscrete or MultiBinary action, got {self._action_space}")
        own = narrowed(self)
        takes_mask = mask_input or always_takes_mask
        model = model_of(own._actor, own._observation_space, own._actions, own._masks, takes_mask)
        content = content_of(model)
        with replacing(path) as stream:
            stream.write(content)

    def __repr__(self) -> str:
        spec = self._actor.spec
        layers = f"network={spec.torso}" if spec.torso else f"hidden={spec.hidden}"
        return f"Policy({self._observation_space}, {self._action_space}, {layers}, {spec.size:,} weights)"

    def __reduce__(self) -> tuple[Callable[..., "Policy"], tuple[object, ...]]:
        return plain_policy_from_tree, (self._to_tree(),)

    def __deepcopy__(self, _: object) -> "Policy":
        return self

    def _to_tree(self) -> Tree:
        if (own := narrowed(self)) is not self:
            return own._to_tree()
        actor = self._actor
        architecture = architecture_of(self) | {"network": actor.spec.torso and actor.spec.torso.to_tree()}
        return {
            "observation_space": describe_space(self.observation_space),
            "action_space": describe_space(self.action_space),
            "architecture": architecture,
            "weights": actor.weights,
            "expert": _advisor_to_tree(actor.extend),
            "observation_mean": self.observation_mean,
            "observation_std": self.observation_std,
            "observation_clip": self.observation_clip,
        }

    def _only(self) -> "Policy":
        return self

    def _on_rows_of(self, space: Space, images: tuple[Image, ...]) -> "Policy":
        """On observations of another space that has the policy's parts. It sees no others, and does not scale them."""
        moved = self._changed()
        moved._actor, moved._std = on_rows_of(self._actor, self._std, space, images, self._keys)
        moved._observe(space)
        return moved

    def _changed(self, **parts: Any) -> "Policy":
        policy = object.__new__(Policy)
        vars(policy).update(vars(self), _actor=dataclasses.replace(self._actor, **parts))
        return policy


class _StoredPolicy(Policy):
    """Draws no weights, so that a small file cannot claim a huge network."""

    def __init__(self, tree: Tree) -> None:
        self._stored_weights = tree["weights"]
        spaces = rebuild_space(tree["observation_space"]), rebuild_space(tree["action_space"])
        super().__init__(*spaces, **stored_architecture(tree))

    def _check_bins(self, space: Space, action_head: str) -> None:
        """A policy that was stored with bins between huge bounds still opens."""

    def _first_weights(
        self, spec: NetworkSpec, rng: np.random.Generator, log_std: float, orthogonal: bool
    ) -> np.ndarray:
        return checked_vector("weights", vars(self).pop("_stored_weights"), spec.size)


def narrowed(policy: Policy) -> Policy:
    """The policy as users get it, which asks for no part of an observation that only a critic sees."""
    own = only_parts(policy.observation_space, policy._keys)
    if policy._keys is None or is_alike(own, policy.observation_space):
        return policy
    return policy._on_rows_of(own, policy._actor.own_images)


def read_query(
    policy: Policy,
    observation: object,
    rng: np.random.Generator | None = None,
    mask: Mask | None = None,
    recalled: Recalled | None = None,
) -> Query:
    """Without anything `recalled`, a policy that remembers is refused."""
    if rng is not None and not isinstance(rng, np.random.Generator):
        raise TypeError(f"rng must be a numpy.random.Generator, got {rng!r}")
    batch_shape = policy._observations.batch_shape(observation)
    rows = policy._observations.encode(observation, batch_shape)
    if not np.isfinite(rows).all():
        raise ValueError(f"observation must be finite, got {rows[~np.isfinite(rows)][0]}")
    masks = policy._masks.for_query(mask, observation, batch_shape)
    rows, memories = inputs_and_memories(policy._actor, rows, batch_shape, recalled)
    streams = None if rng is None else _streams(rng, len(rows))
    return Query(batch_shape, rows, masks, streams, memories)


def single_policy(policy: Policy) -> Policy:
    """The policy itself or, for a team, the one that all its agents must have."""
    return policy._only()


def actor_of(policy: Policy) -> Actor:
    return policy._actor


def check_fits(policy: Policy, observation_space: Space, action_space: Space) -> None:
    """Refuse an environment whose spaces the policy was not made for."""
    own = policy.observation_space
    if not is_alike(own, observation_space):
        raise ValueError(f"the policy has the observation space {own}, but the environment has {observation_space}")
    require_same_actions(policy.action_space, action_space, own)
    if policy._observations.size != ObservationCodec(observation_space).size or (
        actor_of(policy).action_size != ActionCodec(action_space).size
    ):
        raise ValueError("the policy's spaces were changed after it was made")


def tree_of(policy: Policy) -> Tree:
    return policy._to_tree()


def advisor_of(policy: Policy, critic: Tree | None) -> Advisor:
    policy = single_policy(policy)
    if policy._actor.state_size or policy._actor.frames:
        raise ValueError("expert must be a policy without memory, codes, frame stacking or resizing")
    return Advisor(policy, policy._actor, None if critic is None else Critic.from_tree(critic, policy._actor))


def _advisor_to_tree(guide: object) -> Tree | None:
    """A saved agent's advice is data and travels with the policy. A function must be given again."""
    if not (isinstance(guide, Guide) and isinstance(guide.expert, Advisor)):
        return None
    critic = guide.expert.critic
    return {"policy": tree_of(guide.expert.policy), "critic": critic and critic.to_tree()}


def architecture_of(policy: Policy) -> Tree:
    """The arguments that build a policy like this one."""
    actor = policy._actor
    return vars(Body.of(actor)) | {
        "guided": actor.extend is not None,
        "action_head": policy.action_head or "continuous",
        "initial_log_std": 0.0 if actor.spec.log_stds else None,
        "clip_actions": policy.clip_actions,
        "keys": policy._keys,
    }


def plain_policy_from_tree(tree: Tree) -> Policy:
    """A policy without codes. `serialization.policy_from_tree` reads every kind."""
    if "levels" in tree:
        raise ValueError("a level or an expert has levels of its own")
    policy: Policy = _StoredPolicy(tree)
    mean = tree["observation_mean"]
    std = tree["observation_std"]
    clip = tree["observation_clip"]
    if expert := tree["expert"]:
        policy = policy.with_expert(advisor_of(plain_policy_from_tree(expert["policy"]), expert["critic"]))
    return policy.with_observation_stats(mean, std, clip=clip)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Policies pickled by earlier versions look for their reader in this module."""
        if name != "policy_from_tree":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module("fastrl.policies.serialization").policy_from_tree
