"""What users have told Numba holds in a compiled environment, and what they should know is said."""

import dataclasses
import random
import sys
import types
from random import gauss

import numba
import numpy as np
import pytest
from numba.extending import overload, register_jitable

import fastrl
from tests.toy_envs import aim

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def reward_of(step):
    envs = fastrl.make_vec(dataclasses.replace(aim(), step=step))
    envs.reset(seed=0)
    return envs.step([[2.75]])[1][0]


def paying(helper):
    return lambda state, action, obs, rng: (helper(action[0]), False)


def same(x):
    kept = x
    return kept


def test_a_signature_and_local_types_keep_their_meaning():
    assert reward_of(paying(numba.njit(same))) == 2.75
    assert reward_of(paying(numba.njit("int64(float64)")(same))) == 2
    assert reward_of(paying(numba.njit(locals={"kept": numba.int64})(same))) == 2


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_an_error_model_keeps_its_meaning():
    with pytest.raises(fastrl.EnvError, match="step raised"):
        reward_of(paying(numba.njit(error_model="python")(lambda x: min(1.0, 1 / (x - x)))))


def test_a_signature_that_does_not_fit_is_left_out():
    first = numba.njit("float64(float32[:])")(lambda values: values[0])
    with pytest.warns(UserWarning, match="without its @njit signatures"):
        assert reward_of(lambda state, action, obs, rng: (first(action), False)) == 2.75


def doubled(x):
    raise NotImplementedError


@overload(doubled)
def _doubled(x):
    return lambda x: 2 * x


def test_an_overload_keeps_its_meaning():
    assert reward_of(paying(doubled)) == 5.5


@register_jitable
def far(values):
    return values[same(10**9)]


@pytest.mark.parametrize("helper", [far, numba.njit("float64(float64[:])")(lambda values: values[10**9])])
def test_declared_helpers_still_check_their_indices(helper):
    with pytest.raises(fastrl.EnvError, match="step raised"):
        reward_of(lambda state, action, obs, rng: (helper(state), False))


def test_a_helper_in_another_module_checks_them_too():
    module = types.ModuleType("helpers")
    module.far = numba.njit(lambda values: values[10**9])
    with pytest.raises(fastrl.EnvError, match="step raised IndexError"):
        reward_of(lambda state, action, obs, rng: (module.far(state), False))


@pytest.mark.parametrize(
    "helper",
    [lambda x: np.random.normal(x), lambda x: random.random(), lambda x: gauss(x, 1.0)],  # noqa: NPY002
)
def test_a_global_generator_is_warned_of_each_time(helper):
    for _ in range(2):
        with pytest.warns(UserWarning, match="draws from np.random or random"):
            reward_of(paying(helper))


def sized(state, action, obs, rng):
    return rng.uniform(0, 1, size=3)[0], False


def unknown(state, action, obs, rng):
    return rng.random(), False


@pytest.mark.parametrize(
    ("step", "advice"),
    [(sized, "size=3.*one number each"), (unknown, r"rng\.random.*rng has only"), (paying(open), "Numba says")],
)
def test_an_error_takes_one_line(step, advice):
    with pytest.raises(TypeError, match=rf"test_user_code.py, line \d+.*{advice}") as caught:
        reward_of(step)
    assert "\n" not in str(caught.value)
    assert caught.value.__suppress_context__
    assert caught.value.__cause__ is None


def test_a_patched_constant_of_a_built_in_task_is_used(monkeypatch):
    def moves():
        envs = fastrl.make_vec("Pendulum-v1")
        return not np.array_equal(envs.reset(seed=0)[0], envs.step([[2.0]])[0])

    assert moves()
    monkeypatch.setattr(sys.modules["fastrl.envs.classic.pendulum"], "DT", 0.0)
    assert not moves()


def test_switching_numba_off_leaves_our_kernels_on(run_python):
    script = """
        import dataclasses, fastrl, numba, numpy as np
        from fastrl._ext.jit import kernel
        from tests.toy_envs import aim

        total = numba.njit(lambda values: np.sum(values))
        step = lambda state, action, obs, rng: (total(action) + rng.integers(1, 2), True)
        envs = fastrl.make_vec(dataclasses.replace(aim(), step=step))
        envs.reset()
        print(envs.step([[2.0]])[1][0], kernel(lambda x: np.sum(x))(np.ones(2)), type(numba.njit(lambda: 0)).__name__)
    """
    assert run_python(script, NUMBA_DISABLE_JIT=1) == "3.0 2.0 function"
