"""Teach DQN to cross a frozen lake by rating its moves in a terminal."""

import fastrl

LAKE = ["SFFF", "FHFH", "FFFH", "HFFG"]
OPTIONS = {"desc": LAKE, "is_slippery": False}
ARROWS = "<v>^"
teaching = True


def keyboard(square, move):
    global teaching
    if not teaching:
        return None
    cells = list("".join(LAKE).replace("F", ".").replace("S", "."))
    cells[square] = ARROWS[move]
    print("", *(" ".join(cells[start : start + 4]) for start in range(0, 16, 4)), sep="\n")
    try:
        key = input("good move (+), bad move (-), no opinion (Enter), or stop teaching (q)? ").strip()
    except EOFError:
        key = "q"
    teaching = key != "q"
    return {"+": 1.0, "-": -1.0}.get(key)


print("Lead the arrow to G, and keep it out of the holes (H).")
agent = fastrl.DQN(
    "FrozenLake-v1",
    env_kwargs=OPTIONS,
    feedback=keyboard,
    total_steps=20_000,
    learning_starts=0,
    train_every=1,  # Each rating counts from the next move on.
    gradient_steps=8,
    gamma=0.9,
)
agent.rl_importance = 0
agent.learn(callback=lambda agent, metrics: teaching)
print(f"\nAfter {agent.history[-1]['feedback_count']:.0f} ratings:")
result = fastrl.evaluate(agent.policy, "FrozenLake-v1", env_kwargs=OPTIONS, episodes=1)
print("it reaches the goal." if result.mean else "it does not reach the goal yet.")
