"""Tiny runs that between them use every algorithm, and every option that changes an update or the stored state.

They use public names only, so that they also run on the first release. Stored files depend on them: add cases, but
never change one.
"""

import dataclasses
import functools
from collections.abc import Callable

import gymnasium
import numpy as np
from gymnasium import spaces

import fastrl
from fastrl.rewards import RewardSource

VECTOR = spaces.Box(-1, 1, (3,))
IMAGE = spaces.Box(0, 255, (6, 6, 1), np.uint8)
IMAGE_AND_VECTOR = spaces.Dict(image=IMAGE, place=VECTOR)
# The first release read 4 channels here, divided them by 255, and took the heights for a plain vector.
BOARD = spaces.Dict(board=spaces.Box(0, 1, (4, 4, 6), np.uint8), heights=spaces.Box(-1, 1, (4, 4)))
CHOICE = spaces.Discrete(3)
FORCE = spaces.Box(-1, 2, (2,))


def made_up(space, phase):
    """An observation that depends only on the number `phase`."""
    if isinstance(space, spaces.Dict):
        return {key: made_up(part, phase) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(made_up(part, phase + i) for i, part in enumerate(space))
    if isinstance(space, spaces.Discrete):
        return space.start + int(phase) % space.n
    wave = np.sin(phase + np.arange(np.prod(space.shape))).reshape(space.shape)
    return ((127 + 127 * wave) % (space.high + 1.0) if space.dtype == np.uint8 else wave).astype(space.dtype)


class Toy(gymnasium.Env):
    """Any spaces, a reward that depends on the action, and short episodes that end in both ways."""

    def __init__(self, observation_space, action_space, masked):
        self.observation_space = observation_space
        self.action_space = action_space
        self.masked = masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe()

    def step(self, action):
        reward = float(np.cos(self.phase + np.sum(action)))
        self.age += 1
        observation, info = self.observe()
        return observation, reward, self.phase % 8 == 0, self.age == 7, info

    def observe(self):
        self.phase = int(self.np_random.integers(100))
        info = {"age": self.age}
        if self.masked:
            info["action_mask"] = np.int8(np.arange(self.action_space.n) != self.phase % self.action_space.n)
        return made_up(self.observation_space, self.phase), info


def toy(observation_space, action_space, masked=False):
    return functools.partial(Toy, observation_space, action_space, masked)


class Distance(RewardSource):
    """A user's own source, with a state: the distance from the mean observation of the last iteration."""

    scale = "linear:0.5,0.1"
    clip_high = 1.5
    normalize = True
    trains_first = True

    def start(self, context):
        self.centre = np.zeros(context.observation_size)

    def score(self, steps):
        return np.linalg.norm(steps.next_observations - self.centre, axis=1)

    def train(self, steps):
        self.centre = (self.centre + steps.observations.mean(axis=0)) / 2
        return {"centre": float(self.centre.sum())}

    def state_dict(self):
        return {"centre": self.centre.copy()}

    def load_state_dict(self, state):
        self.centre = state["centre"].copy()


def lean_feedback(observation, action):
    if observation[0] < -0.02:
        return None
    return 1.0 if action == (observation[2] > 0) else -1.0


def damping_expert(observation):
    return -np.tanh(observation[2:]), observation[0]


def demonstrations(observation_size, continuous):
    rows = np.random.default_rng(0).normal(0, 0.3, (30, observation_size))
    actions = np.tanh(rows[:, 2:3]) if continuous else rows[:, 2] > 0
    return fastrl.Demonstrations(rows, actions, lengths=[12, 8, 10])


def earlier_policy(hidden):
    policy = fastrl.Policy(VECTOR, FORCE, hidden=hidden)
    policy = policy.with_weights(np.random.default_rng(0).normal(0, 0.3, len(policy.weights)))
    return policy.with_observation_stats(np.full(3, 0.1), np.full(3, 0.7), clip=4.0)


def clone_behavior(agent):
    rows = np.random.default_rng(0).normal(0, 1, (20, 3))
    agent.clone_behavior(rows, np.tanh(rows[:, :1]), epochs=2, batch_size=8, learning_rate=0.01)


@dataclasses.dataclass(frozen=True)
class Case:
    algorithm: str
    env: str | Callable
    settings: dict
    objects: Callable = dict  # Makes the arguments that a file holds in another form.
    code: Callable = dict  # Makes those that `fastrl.load` needs again.
    prepare: Callable | None = None
    stored: bool = True

    def build(self):
        """An untrained agent. Only TensorFlow gives the first release's bits, so it runs wherever there is a choice."""
        agent = self._new()
        if "runner" in vars(agent.settings):
            agent.close()
            agent = self._new(runner="tensorflow")
        if self.prepare:
            self.prepare(agent)
        return agent

    def load(self, path):
        return fastrl.load(path, env=None if isinstance(self.env, str) else self.env, **self.code())

    def _new(self, **extra):
        arguments = COMMON | self.settings | self.objects() | self.code() | extra
        if isinstance(self.env, str):
            arguments["env_kwargs"] = {"max_episode_steps": 14}
        return getattr(fastrl, self.algorithm)(self.env, **arguments)


POLE = "CartPole-v1"
SWING = "Pendulum-v1"
GOALS = "MultiGoal-v0"

# The first release had only the plain defaults, and no name for them.
PLAIN = "plain" if hasattr(fastrl, "TD7") else False
# total_steps is so low that schedules move visibly within three iterations.
COMMON = {"preset": PLAIN, "seed": 3, "threads": 1, "hidden": (6,), "num_envs": 2, "total_steps": 2000}
FALLING = {"learning_rate": "linear:0.01,0.001"}
STEPS = {"rollout_steps": 16, "batch_size": 16, "epochs": 2, **FALLING}
PADDED = STEPS | {"rollout_steps": 17, "batch_size": 12}
TRUST = STEPS | {"cg_iterations": 3}
GRU = {"recurrent": "gru", "recurrent_size": 3, "sequence_length": 4}
LSTM = GRU | {"recurrent": "lstm"}
SIGHT = {"convolutions": "2:3:2"}
ENTROPY = {"entropy_coef": "linear:0.05,0.01"}
MAX_ENTROPY = {"entropy_coef": 0.1, "entropy_method": "max", "normalize_advantages": False}
RAW = {"normalize_observations": False, "normalize_rewards": False}
CLIPPED = {"clip_range": 0.02}
EVALUATED = {"eval_every": 30, "eval_episodes": 2}
ADVERSARY = {"adversarial_iterations": 3, "adversarial_step_size": 0.05, "adversarial_penalty": 2.0}
# An iteration has 32 steps. The second one ends in a hand-over, unless the phase starts later.
HAND_OVER = {"relearn_phases": 2, "relearn_start": 0, "relearn_steps": 64}
NOVELTY = [{"kind": "rnd", "scale": 0.5, "hidden": (4,)}, {"kind": "autoencoder", "scale": 0.3, "hidden": (4,)}]
TASKS = {"tasks": [{"goal": [2, 0]}, {"goal": [0, 2]}], "rollout_episodes": 2, "max_episode_steps": 8}
EMBEDDING = {**TASKS, "inference_hidden": (4,), "inference_window": 3, "batch_size": 16, "epochs": 2, **FALLING}
EPISODES = {"rollout_episodes": 3, "inner_episodes": 2, "inner_updates": 2, "max_episode_steps": 10}
SEARCH = {"population": 8, "noise_table_size": 2000, "sigma": "linear:0.5,0.1", "total_steps": 20_000}
REPLAY = {"buffer_size": 40, "learning_starts": 8, "train_every": 16, "gradient_steps": 3, "batch_size": 8, **FALLING}
Q_REPLAY = REPLAY | {"target_update_every": 12, "epsilon": "linear:0.5,0.1,0.1"}
NOISY_WEIGHTS = {"param_noise": True, "param_noise_adapt_every": 2}
PRIORITIES = {"prioritized_replay": True, "priority_alpha": 0.8}
CRITIC = STEPS | {"critic_hidden": (4,), "critic_batch_size": 16, "critic_learning_rate": 0.01}
CODED = CRITIC | {"recognition_hidden": (4,), "recognition_batch_size": 16, "recognition_learning_rate": 0.01}


def pole_expert():
    return {"demonstrations": demonstrations(4, continuous=False)}


def swing_expert():
    return {"demonstrations": demonstrations(3, continuous=True)}


ON_POLICY = {
    "ppo": Case("PPO", POLE, STEPS | ENTROPY | CLIPPED | EVALUATED),
    "ppo-gaussian-padded": Case(
        "PPO",
        SWING,
        PADDED | ENTROPY | {"clip_range": "linear:0.02,0.01", "value_hidden": (5, 3), "log_kl": True},
    ),
    "ppo-shared-masks": Case(
        "PPO",
        toy(VECTOR, CHOICE, masked=True),
        PADDED | ENTROPY | {"baseline": "shared", "orthogonal_init": True, "value_coef": 0.8, "log_info": ["age"]},
    ),
    "ppo-linear-multidiscrete": Case(
        "PPO",
        toy(spaces.Discrete(5), spaces.MultiDiscrete([3, 2])),
        STEPS | ENTROPY | RAW | {"baseline": "linear", "sampled_entropy": True, "max_grad_norm": None},
    ),
    "ppo-bins-rewards": Case(
        "PPO",
        SWING,
        STEPS | MAX_ENTROPY | {"action_head": "uniform:5", "activation": "elu"},
        code=lambda: {"reward_sources": [*NOVELTY, Distance()]},
    ),
    "ppo-images": Case(
        "PPO",
        toy(IMAGE_AND_VECTOR, CHOICE),
        STEPS | SIGHT | {"hidden": (4, 4), "join_after": 1, "image_size": (5, 5), "frame_stack": 2},
    ),
    "ppo-lstm": Case("PPO", SWING, PADDED | LSTM | ENTROPY | {"baseline": "shared"}),
    "ppo-adversary": Case("PPO", SWING, STEPS | CLIPPED | ADVERSARY | {"adversarial_share": 0.7}),
    "ppo-adversary-relearning": Case(
        "PPO",
        POLE,
        PADDED
        | ADVERSARY
        | {"adversarial_beta": 2.0, "adversarial_values": False, "baseline": "shared"}
        | {"relearn_phases": 1, "relearn_start": 30, "relearn_steps": 300},
    ),
    "ppo-hand-over": Case("PPO", SWING, STEPS | ENTROPY | HAND_OVER | {"relearn_start": 32, "log_kl": True}),
    "ppo-hand-over-gru": Case("PPO", POLE, STEPS | CLIPPED | GRU | HAND_OVER),
    "ppo-grown": Case(
        "PPO",
        toy(VECTOR, FORCE),
        STEPS | {"grow_policy": True, "clip_actions": False},
        objects=lambda: {"initial_policy": earlier_policy((3,))},
    ),
    "npo-vanilla": Case(
        "NPO",
        SWING,
        STEPS
        | ENTROPY
        | {"loss": "vanilla", "softplus_entropy": True, "positive_advantages": True, "action_head": "continuous"}
        | {"initial_log_std": -0.5, "gamma": 0.9, "gae_lambda": 0.8, "observation_clip": 1.5},
    ),
    "npo-penalized": Case(
        "NPO", POLE, STEPS | ENTROPY | {"loss": "surrogate", "optimizer": "penalized", "lbfgs_iterations": 2}
    ),
    "vpg-initial-policy": Case(
        "VPG",
        toy(VECTOR, FORCE),
        STEPS | {"entropy_method": "no_entropy", "baseline": "network", "value_learning_rate": 0.02},
        objects=lambda: {"initial_policy": earlier_policy((6,))},
    ),
    "trpo": Case("TRPO", SWING, TRUST | PADDED | ENTROPY | {"max_kl": "linear:0.5,0.1", "backtrack_ratio": 0.5}),
    "trpo-gru-masks": Case("TRPO", toy(VECTOR, CHOICE, masked=True), TRUST | GRU),
    "tnpg": Case(
        "TNPG",
        SWING,
        TRUST | MAX_ENTROPY | {"baseline": "linear", "sampled_entropy": True, "softplus_entropy": True},
    ),
    "reps": Case(
        "REPS",
        SWING,
        {"min_steps": 40, "fourier_features": 4, "dual_iterations": 3, "lbfgs_iterations": 2}
        | {"dual_l2": 0.01, "policy_l2": 0.01},
    ),
    "reps-gru": Case(
        "REPS",
        POLE,
        GRU | {"min_steps": 30, "fourier_features": 0, "dual_iterations": 3, "lbfgs_iterations": 2, "gamma": 1.0},
    ),
    "hapg": Case("HAPG", SWING, EPISODES | {"learning_rate": "linear:0.1,0.01"}),
    "hapg-trust-region": Case(
        "HAPG",
        POLE,
        EPISODES | {"optimizer": "trust_region", "cg_iterations": 3, "baseline": "network", "epochs": 2},
    ),
    "tenpo": Case("TENPO", GOALS, EMBEDDING | CLIPPED | EVALUATED | {"encoder_hidden": (3,), "inference_coef": 0.1}),
    "tenpo-trust-region": Case(
        "TENPO",
        GOALS,
        EMBEDDING | {"optimizer": "trust_region", "loss": "surrogate", "cg_iterations": 3, "baseline": "linear"},
    ),
    "tenpo-recurrent": Case("TENPO", GOALS, EMBEDDING | GRU | {"inference_recurrent": "lstm"}),
    "diverse": Case(
        "Diverse",
        POLE,
        STEPS
        | CLIPPED
        | EVALUATED
        | {"policies": 2, "diversity_hidden": (4,), "diversity_prior": (0.75, 0.25), "diversity_epochs": 2},
    ),
    "diverse-images": Case(
        "Diverse",
        toy(IMAGE, FORCE),
        STEPS
        | SIGHT
        | {"policies": 2, "diversity_hidden": (4,), "diversity_convolutions": "2:3:2"}
        | {"diversity_last_rewarded": True, "use_env_rewards": False},
    ),
    "diverse-board": Case(
        "Diverse",
        toy(BOARD, CHOICE),
        STEPS
        | SIGHT
        | {"policies": 2, "diversity_hidden": (4,), "diversity_convolutions": "2:3:2"}
        | {"diversity_last_rewarded": True, "frame_stack": 2, "activation": "relu"},
    ),
}

EVOLUTION = {
    "es": Case("ES", SWING, SEARCH | EVALUATED),
    "es-sgd": Case(
        "ES",
        SWING,
        SEARCH
        | {"optimizer": "sgd", "return_transform": "standardized", "top_directions": 2, "action_noise_std": 0.1}
        | {"noiseless_episodes": 2, "observation_stats_rate": 0.5},
    ),
    "es-cutoff": Case(
        "ES",
        POLE,
        SEARCH
        | {"episode_cutoff": "adaptive:6,0.5,1.5", "min_steps": 100, "survival_bonus": 0.5}
        | {"return_transform": "centered_sign_rank"},
    ),
    "es-survival": Case("ES", toy(VECTOR, FORCE), SEARCH | {"survival_bonus": 0.5, "momentum": 0.5}),
    "es-sign-rank": Case(
        "ES", toy(VECTOR, FORCE), SEARCH | {"survival_bonus": 0.5, "return_transform": "centered_sign_rank"}
    ),
    "es-bins": Case(
        "ES", toy(VECTOR, FORCE), SEARCH | {"action_head": "custom:-1,0,0.3,1", "return_transform": "sign"}
    ),
}

OFF_POLICY = {
    "dqn": Case("DQN", POLE, Q_REPLAY | EVALUATED),
    "dqn-dueling-priorities": Case(
        "DQN", POLE, Q_REPLAY | PRIORITIES | {"dueling": True, "huber_delta": 0.5, "max_grad_norm": 0.1, "tau": 0.5}
    ),
    "dqn-plain-masks-noise": Case(
        "DQN",
        toy(VECTOR, CHOICE, masked=True),
        Q_REPLAY | NOISY_WEIGHTS | {"double_q": False, "n_step": 1, "layer_norm": False, "huber_delta": None},
    ),
    "dqn-feedback": Case(
        "DQN", POLE, Q_REPLAY | {"rl_importance": "linear:0,1,0.04"}, code=lambda: {"feedback": lean_feedback}
    ),
    "dqn-images": Case("DQN", toy(IMAGE, CHOICE), Q_REPLAY | SIGHT | {"frame_stack": 2}),
    "ddpg-noise": Case(
        "DDPG",
        SWING,
        REPLAY
        | NOISY_WEIGHTS
        | {"action_noise": "ou", "param_noise_layers": ["out"], "layer_norm": True, "value_l2": 0.1}
        | {"max_grad_norm": 0.1, "value_learning_rate": 0.02, "value_hidden": (5, 3)},
    ),
    "ddpg-expert-function": Case("DDPG", SWING, REPLAY, code=lambda: {"expert": damping_expert}),
    "ddpg-players": Case(
        "DDPG", toy(spaces.Tuple([VECTOR] * 2), spaces.Box(-1, 1, (2, 1))), REPLAY | NOISY_WEIGHTS | {"players": 2}
    ),
    "td3-cloned": Case("TD3", SWING, REPLAY | PRIORITIES | {"n_step": 2}, prepare=clone_behavior),
    "td3-lstm": Case("TD3", toy(VECTOR, FORCE), REPLAY | LSTM),
    "td3-single-updates": Case("TD3", SWING, REPLAY | {"learning_starts": 0, "train_every": 2, "gradient_steps": 1}),
    "sac": Case("SAC", SWING, REPLAY),
    "sac-expert-agent": Case(
        "SAC",
        SWING,
        REPLAY | PRIORITIES | {"tune_entropy": False, "value_l2": 0.1, "max_grad_norm": 0.1, "layer_norm": True},
        objects=lambda: {"expert": fastrl.TD3(SWING, **COMMON | REPLAY)},
    ),
    "sac-images": Case("SAC", toy(IMAGE_AND_VECTOR, FORCE), REPLAY | SIGHT | {"target_entropy": 3.0}),
    # Wide enough to run without XLA, and so too large to keep.
    "sac-wide": Case("SAC", SWING, REPLAY | {"hidden": (256, 256), "batch_size": 256}, stored=False),
}

IMITATION = {
    "gail-trpo": Case("GAIL", POLE, CRITIC | {"cg_iterations": 3, "cloning_epochs": 2}, objects=pole_expert),
    "gail-wasserstein": Case(
        "GAIL",
        SWING,
        CRITIC
        | {"learner": "ppo", "critic": "wasserstein", "critic_dropout": 0.3, "critic_buffer_size": 40}
        | {"critic_observation_hidden": (3,), "critic_action_hidden": (2,), "action_normalization": "standardized"}
        | {"normalize_learned_rewards": True, "cloning_epochs": 2, "use_env_rewards": True},
        objects=swing_expert,
    ),
    "gail-clipped": Case(
        "GAIL",
        POLE,
        CRITIC | {"cg_iterations": 3, "critic_clip_low": -0.02, "critic_clip_high": 0.01},
        objects=pole_expert,
    ),
    "infogail": Case(
        "InfoGAIL",
        POLE,
        CODED
        | {"learner": "ppo", "codes": 3, "critic_reward": "positive", "absorbing_states": False}
        | {"gradient_penalty_coef": 0.0, "critic_clip_high": 0.7, "normalize_critic_observations": False},
        objects=pole_expert,
    ),
    "infogail-gaussian": Case(
        "InfoGAIL",
        SWING,
        CODED | {"cg_iterations": 3, "code_distribution": "gaussian", "code_interval": 5, "cloning_epochs": 1},
        objects=swing_expert,
    ),
    "hgail": Case("HGAIL", POLE, CODED | {"cg_iterations": 3, "code_interval": 3}, objects=pole_expert),
    "hgail-three-levels": Case(
        "HGAIL",
        SWING,
        CODED
        | CLIPPED
        | {"learner": "ppo", "baseline": "shared", "codes": (2, 3), "code_interval": (2, 4)}
        | {"level_starts": (1, 0, 0), "level_ends": (9, 9, 2), "critic_scale": (1.0, 0.5, 0.3)},
        objects=swing_expert,
    ),
}

CASES = ON_POLICY | EVOLUTION | OFF_POLICY | IMITATION


def iterate(agent, count):
    last = len(agent.history) + count
    return agent.learn(callback=lambda _, metrics: metrics["iteration"] < last)


def leaves(tree, path=""):
    """The entries of nested dicts and lists, by paths such as "learner/adam". Empty ones count as entries."""
    if not isinstance(tree, dict | list | tuple):
        return {path: tree}
    if not tree:
        return {path: "empty"}
    found = {}
    for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
        found |= leaves(branch, f"{path}/{key}" if path else str(key))
    return found


def snapshot(agent):
    """The state as arrays by path, with a column "metrics/NAME" for each metric in place of the history."""
    state = agent.state_dict()
    history = state.pop("history")
    state["metrics"] = dict(zip(history["names"], history["table"].T, strict=True))
    arrays = {path: np.array(value) for path, value in leaves(state).items()}
    return {path: array.astype(str) if array.dtype == object else array for path, array in arrays.items()}


TIMINGS = ("metrics/seconds", "metrics/steps_per_second")
