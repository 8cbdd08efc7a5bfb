"""TD7 at the paper's sizes, without policy checkpoints: one update, and new priorities, after every step."""

import queue
import threading

TARGET = 1
IN_RELEASE = False
ENV = "Pendulum-v1"
STEPS = 50  # per round
SHARED = {"learning_starts": 0, "buffer_size": 100_000}


def ours():
    import fastrl

    agent = fastrl.TD7(ENV, preset=False, policy_checkpoints=False, train_every=1, gradient_steps=1, **SHARED)
    while True:
        agent.learn(STEPS)
        yield agent.steps, agent.updates


def rl_blox():
    """Its training is one call, and another would compile again. So the environment holds it up between rounds."""
    import gymnasium
    from rl_blox.algorithm.td7 import create_td7_state, train_td7

    reports = queue.SimpleQueue()
    go_on = threading.Semaphore(0)

    class Paused(gymnasium.Wrapper):
        steps = 0

        def step(self, action):
            if self.steps and self.steps % STEPS == 0:
                reports.put((self.steps, int(state.critic_optimizer.step.value)))
                go_on.acquire()
            self.steps += 1
            return super().step(action)

    def train():
        try:
            train_td7(env, *state, use_checkpoints=False, progress_bar=False, **SHARED)
        finally:
            reports.put(None)

    env = Paused(gymnasium.make(ENV))
    state = create_td7_state(
        env, state_embedding_hidden_nodes=(256, 256), state_action_embedding_hidden_nodes=(256, 256)
    )
    threading.Thread(target=train, daemon=True).start()
    for counts in iter(reports.get, None):
        yield counts
        go_on.release()


PEERS = {"rl_blox": rl_blox}
