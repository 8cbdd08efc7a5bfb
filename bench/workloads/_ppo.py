"""PPO in fastrl and in rejax: separate 64x64 tanh policy and value networks, no running normalisation."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class PPOWorkload:
    env: str
    num_envs: int
    rollout_steps: int
    batch_size: int
    epochs: int
    iterations: int  # per round

    def ours(self):
        import fastrl

        agent = fastrl.PPO(
            self.env,
            preset=False,
            hidden=(64, 64),
            activation="tanh",
            num_envs=self.num_envs,
            rollout_steps=self.rollout_steps,
            batch_size=self.batch_size,
            epochs=self.epochs,
            learning_rate=3e-4,
            normalize_observations=False,
            normalize_rewards=False,
        )
        while True:
            agent.learn(self.iterations * self.num_envs * self.rollout_steps)
            yield agent.steps, agent.updates

    def theirs(self):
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
