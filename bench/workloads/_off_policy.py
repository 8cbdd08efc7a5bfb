"""Off-policy learning in fastrl and its peers: one environment, ReLU networks, uniform one-step replay."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class OffPolicyWorkload:
    algorithm: str
    env: str
    batch_size: int
    train_every: int
    gradient_steps: int
    steps: int  # per round
    hidden: tuple = (64, 64)
    activation: str = "relu"  # The peers have only this one.

    def _shared(self):
        names = ("batch_size", "gradient_steps")
        return {name: getattr(self, name) for name in names} | {"learning_starts": 0, "buffer_size": 100_000}

    def ours(self):
        import fastrl

        # SBX has neither double Q-learning nor gradient clipping.
        plain = {"double_q": False, "max_grad_norm": None} if self.algorithm == "DQN" else {}
        agent = getattr(fastrl, self.algorithm)(
            self.env,
            preset=False,
            hidden=self.hidden,
            activation=self.activation,
            n_step=1,
            layer_norm=False,
            normalize_observations=False,
            train_every=self.train_every,
            **self._shared(),
            **plain,
        )
        while True:
            agent.learn(self.steps)
            yield agent.steps, agent.updates

    def _rounds_of(self, library):
        model = getattr(library, self.algorithm)(
            "MlpPolicy",
            self.env,
            train_freq=self.train_every,
            policy_kwargs={"net_arch": list(self.hidden)},
            **self._shared(),
        )
        while True:
            model.learn(self.steps, reset_num_timesteps=False)
            yield model.num_timesteps, model._n_updates

    def sbx(self):
        import sbx

        return self._rounds_of(sbx)

    def sb3(self):
        """With PyTorch on every core, its default."""
        import stable_baselines3

        return self._rounds_of(stable_baselines3)
