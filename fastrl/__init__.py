"""Fast, trustworthy reinforcement learning on a CPU."""

from fastrl._base.lazy import lazy_names

__version__ = "0.1.0"

# Names load on first use, so that importing fastrl loads neither Numba nor TensorFlow.
_HOMES = {
    "ES": "algorithms.es",
    "ESOptimizer": "algorithms.es_optimizer",
    "NPO": "algorithms.npo",
    "VPG": "algorithms.vpg",
    "TRPO": "algorithms.trpo",
    "TNPG": "algorithms.tnpg",
    "REPS": "algorithms.reps",
    "HAPG": "algorithms.hapg",
    "TENPO": "algorithms.tenpo",
    "PPO": "algorithms.ppo",
    "Diverse": "algorithms.diverse",
    "DQN": "algorithms.dqn",
    "DDPG": "algorithms.ddpg",
    "TD3": "algorithms.td3",
    "SAC": "algorithms.sac",
    "GAIL": "algorithms.gail",
    "InfoGAIL": "algorithms.infogail",
    "HGAIL": "algorithms.hgail",
    "load": "algorithms.catalog",
    "Policy": "policies.policy",
    "load_policy": "storage.checkpoints",
    "CodedPolicy": "policies.coded",
    "Demonstrations": "storage.demonstrations.steps",
    "load_demonstrations": "storage.demonstrations.loading",
    "record_demonstrations": "rollouts.recording",
    "load_hgail_parameters": "storage.hgail_parameters",
    "evaluate": "rollouts.evaluation",
    "Evaluation": "rollouts.evaluation",
    "Episode": "rollouts.single",
    "score_weights": "rollouts.evaluation",
    "rollout": "rollouts.single",
    "CompiledEnv": "envs.compiled",
    "make_vec": "envs.source",
    "register": "envs.registry",
    "EnvError": "_base.errors",
    "FileFormatError": "_base.errors",
    "NonFiniteError": "_base.errors",
    "ActionBins": "arrays",
    "NoiseTable": "arrays",
    "PrioritizedReplayBuffer": "arrays",
    "ReplayBuffer": "arrays",
    "RunningStats": "arrays",
    "TransitionBuffer": "arrays",
    "gae": "arrays",
    "split_paths": "arrays",
}

__all__ = sorted(_HOMES)
__getattr__, __dir__ = lazy_names(__name__, _HOMES)
