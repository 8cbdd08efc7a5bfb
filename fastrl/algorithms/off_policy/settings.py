"""The settings that the off-policy algorithms share."""

import dataclasses
import functools

from fastrl._base import checks
from fastrl.algorithms.architecture import NetworkSettings
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.schedules import Schedule, check_schedule
from fastrl.algorithms.core.settings import Settings, inherited, setting

share_schedule = functools.partial(check_schedule, maximum=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffPolicySettings(NetworkSettings):
    total_steps: int = inherited(Settings, "total_steps", 100_000)
    num_envs: int = inherited(Settings, "num_envs", 1)
    activation: str = inherited(Settings, "activation", "relu")
    learning_rate: Schedule = inherited(Settings, "learning_rate", 1e-3)
    observation_clip: float = inherited(Settings, "observation_clip", 5.0)
    min_observation_std: float = inherited(Settings, "min_observation_std", 0.01)
    layer_norm: bool = setting(False, s.flag, "Normalise each hidden layer.")
    buffer_size: int = setting(1_000_000, s.count, "Steps that the replay buffer keeps.")
    learning_starts: int = setting(1000, checks.integer, "Steps of random actions before the first update.")
    train_every: int = setting(64, s.count, "Steps, summed over environments, between runs of updates.")
    gradient_steps: int = setting(64, s.count, "Updates in each run.")
    batch_size: int = setting(128, s.count, "Transitions in each update.")
    gamma: float = setting(0.99, s.fraction, "Discount.")
    n_step: int = setting(1, s.count, "Rewards summed before the target network takes over.")
    tau: float = setting(0.01, functools.partial(s.positive, maximum=1), "How far a target network moves at a time.")
    max_grad_norm: float | None = setting(None, s.optional(s.positive), "Limit on each network's gradient norm.")
    prioritized_replay: bool = setting(False, s.flag, "Replay transitions with large errors more often.")
    priority_alpha: float = setting(0.6, s.fraction, "Exponent of the errors in the replay probabilities.")
    priority_beta: Schedule = setting("linear:0.4,1", share_schedule, "How fully weights undo the replay's bias.")
    param_noise: bool = setting(False, s.flag, "Explore with weights that are perturbed anew in each episode.")
    param_noise_std: float = setting(0.2, s.positive, "The perturbation's first deviation, which then adapts.")
    param_noise_target: float | None = setting(0.2, s.positive, "The RMS change of actions (from -1 to 1) to aim at.")
    param_noise_layers: tuple[str, ...] | None = setting(
        None,
        s.optional(s.check_names),
        "Layers to perturb, such as l1,out; none means all but convolutions. Never layer norms.",
    )
    param_noise_adapt_every: int = setting(10, s.count, "Updates between adaptations of the deviation.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.recurrent:
            return
        if self.n_step > 1 or self.prioritized_replay or self.param_noise:
            raise ValueError("recurrent cannot be combined with n_step, prioritized_replay or param_noise")
        if self.learning_starts < (needed := self.sequence_length * self.num_envs):
            raise ValueError(
                f"learning_starts must be at least sequence_length * num_envs = {needed}, for one whole sequence"
            )
