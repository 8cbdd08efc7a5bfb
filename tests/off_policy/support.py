import numpy as np

NO_UPDATES = {"learning_starts": 10**9, "buffer_size": 50_000}


def stored(agent):
    """Every transition in the agent's replay buffer, oldest first."""
    return agent._replay.get(np.arange(len(agent._replay)))


def nets(agent):
    return agent.state_dict()["learner"]["nets"]


def set_outputs(agent, name, outputs):
    """Make a network give these outputs whatever it sees."""
    state = agent.state_dict()
    state["learner"]["nets"][name][:] = 0
    state["learner"]["nets"][name][-len(outputs) :] = outputs
    agent.load_state_dict(state)
