from fastrl.rollouts.recording import record_demonstrations
from tests.training.support import small_es


def shown(folder):
    """A file of demonstrations on Pendulum."""
    record_demonstrations(small_es("Pendulum-v1").policy, "Pendulum-v1", episodes=1).save(folder / "shown.h5")
    return folder / "shown.h5"
