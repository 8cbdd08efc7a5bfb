"""PPO in fastrl and its peers: separate 64x64 tanh policy and value networks, no running normalisation."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class PPOWorkload:
    env: str
    num_envs: int
    rollout_steps: int
    batch_size: int
    epochs: int
    iterations: int  # per round
    engine: str = "auto"
    hidden: tuple = (64, 64)  # The peers have only the defaults of these two.
    activation: str = "tanh"

    def ours(self):
        import fastrl

        agent = fastrl.PPO(
            self.env,
            engine=self.engine,
            preset=False,
            hidden=self.hidden,
            activation=self.activation,
            num_envs=self.num_envs,
            rollout_steps=self.rollout_steps,
            batch_size=self.batch_size,
            epochs=self.epochs,
            learning_rate=3e-4,
            entropy_coef=0,
            normalize_observations=False,
            normalize_rewards=False,
        )
        while True:
            agent.learn(self.iterations * self.num_envs * self.rollout_steps)
            yield agent.steps, agent.updates

    def rejax(self):
        import jax
        import rejax

        ppo = rejax.PPO.create(
            env=self.env,
            agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
            num_envs=self.num_envs,
            num_steps=self.rollout_steps,
            num_minibatches=self.num_envs * self.rollout_steps // self.batch_size,
            num_epochs=self.epochs,
            learning_rate=3e-4,
            max_grad_norm=0.5,
        )
        # The loop of rejax's own `train`, without its evaluations: a whole round is one compiled call.
        train = jax.jit(lambda state: jax.lax.fori_loop(0, self.iterations, lambda _, s: ppo.train_iteration(s), state))
        state = ppo.init_state(jax.random.PRNGKey(0))
        while True:
            state = jax.block_until_ready(train(state))
            yield state.global_step, state.actor_ts.step

    def _rounds_of(self, library, updates_of):
        from stable_baselines3.common.env_util import make_vec_env

        envs, sizes = (
            make_vec_env(self.env, self.num_envs),
            {"n_steps": self.rollout_steps, "batch_size": self.batch_size},
        )
        model = library.PPO("MlpPolicy", envs, n_epochs=self.epochs, **sizes)
        while True:
            model.learn(self.iterations * self.num_envs * self.rollout_steps, reset_num_timesteps=False)
            yield model.num_timesteps, updates_of(model.policy)

    def sbx(self):
        import sbx

        return self._rounds_of(sbx, lambda policy: policy.actor_state.step)

    def sb3(self):
        import stable_baselines3
        import torch

        torch.set_num_threads(1)  # Its faster setting for networks this small.
        return self._rounds_of(stable_baselines3, adam_steps)


def adam_steps(policy):
    return next(iter(policy.optimizer.state.values()))["step"]
