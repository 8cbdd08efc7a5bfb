import zipfile

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import fastrl

sb3 = pytest.importorskip("stable_baselines3")

import torch  # noqa: E402
from stable_baselines3.common import policies, torch_layers  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize  # noqa: E402
from torch import nn  # noqa: E402

from fastrl.integrations.sb3 import import_network, import_policy  # noqa: E402

torch.set_num_threads(1)

VECTOR = spaces.Box(-3, 5, (3,))
WIDE = spaces.Box(-40, 60, (2,))
IMAGE = spaces.Box(0, 255, (44, 52, 3), np.uint8)
SKEWED = spaces.Box(np.float32([0, -2]), np.float32([1, 6]))
CHOICE = spaces.Discrete(4)


class Noise(gymnasium.Env):
    def __init__(self, observation_space=VECTOR, action_space=SKEWED):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def envs_of(*both_spaces):
    return DummyVecEnv([lambda: Noise(*both_spaces)])


def normalized(envs, **arguments):
    envs = VecNormalize(envs, **arguments)
    envs.reset()
    for _ in range(8):
        envs.step(np.array([envs.action_space.sample()]))
    envs.training = False
    return envs


def model_of(name, envs, policy="MlpPolicy", use_sde=False, **policy_kwargs):
    """With weights under which every layer matters."""
    settings = {"n_steps": 64} if name in ("PPO", "A2C") else {"buffer_size": 8}
    settings |= {"use_sde": True} if use_sde else {}
    policy_kwargs = {"net_arch": [8, 6], **({"ortho_init": False} if "n_steps" in settings else {}), **policy_kwargs}
    model = getattr(sb3, name)(policy, envs, seed=0, device="cpu", policy_kwargs=policy_kwargs, **settings)
    for weights in model.policy.parameters():
        nn.init.normal_(weights, std=1.5 * weights[0].numel() ** -0.5 if weights.ndim > 1 else 0.2)
    return model


def batch_of(space, count=24):
    space = gymnasium.vector.utils.batch_space(space, count)
    space.seed(1)
    return space.sample()


def assert_acts_alike(policy, model, raw, seen=None):
    normalizer = model.get_vec_normalize_env()
    if seen is None:
        seen = normalizer.normalize_obs(raw) if normalizer else raw
    expected = model.predict(seen, deterministic=True)[0]
    assert len(np.unique(expected, axis=0)) > 1
    np.testing.assert_allclose(policy.act(raw), expected, rtol=1e-5, atol=2e-5)


class OwnLayers(torch_layers.BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 5)
        self.convolution = nn.Conv2d(3, 4, 5, 4, padding=2, bias=False)
        self.rest = nn.Sequential(nn.Dropout(), nn.Linear(4 * 11 * 13, 5), nn.ReLU())

    def forward(self, x):
        x = torch.relu(self.convolution(x))
        return self.rest(x.reshape(x.size(0), -1))


MIXED = spaces.Dict([("b", spaces.MultiDiscrete([2, 3])), ("z", VECTOR), ("a", spaces.MultiBinary(2)), ("c", CHOICE)])
SCENE = spaces.Dict(arm=VECTOR, camera=IMAGE, gear=CHOICE)
CASES = {
    "ppo": lambda: model_of("PPO", envs_of(), net_arch={"pi": [5], "vf": [7, 7]}, share_features_extractor=False),
    "linear": lambda: model_of("A2C", envs_of(spaces.Discrete(9), spaces.Box(-1, 2, (2, 2))), net_arch=[]),
    "multi-discrete": lambda: model_of("PPO", envs_of(spaces.Box(-1, 1, (2, 3)), spaces.MultiDiscrete([3, 2]))),
    "multi-binary": lambda: model_of("PPO", envs_of(MIXED, spaces.MultiBinary(3)), "MultiInputPolicy"),
    "dqn": lambda: model_of("DQN", envs_of(spaces.MultiDiscrete([4, 5]), CHOICE), activation_fn=nn.ELU),
    "ddpg": lambda: model_of("DDPG", envs_of(), net_arch={"pi": [], "qf": [4]}),
    "td3": lambda: model_of("TD3", normalized(envs_of(), clip_obs=0.8, epsilon=0.5)),
    "sac": lambda: model_of("SAC", normalized(envs_of(), norm_obs=False, clip_obs=0.1)),
    "some-keys": lambda: model_of("SAC", normalized(envs_of(MIXED), norm_obs_keys=["z"]), "MultiInputPolicy"),
    "flat-image": lambda: model_of("TD3", envs_of(IMAGE)),
    "nature": lambda: model_of("PPO", envs_of(IMAGE), "CnnPolicy", net_arch=None),
    "scaled-image": lambda: model_of(
        "TD3", envs_of(spaces.Box(-2, 2, (2, 36, 44))), "CnnPolicy", normalize_images=False
    ),
    "scene": lambda: model_of("TD3", normalized(envs_of(SCENE), norm_obs_keys=["arm"]), "MultiInputPolicy"),
    "own-layers": lambda: model_of("TD3", envs_of(IMAGE), "CnnPolicy", features_extractor_class=OwnLayers),
}
FUNCTION_CASES = {
    "two-activations": lambda: model_of("PPO", envs_of(SCENE), "MultiInputPolicy"),
    "unclipped-key": lambda: model_of(
        "TD3", normalized(envs_of(spaces.Dict(a=WIDE, b=VECTOR)), norm_obs_keys=["b"], clip_obs=0.8), "MultiInputPolicy"
    ),
}


@pytest.mark.parametrize("case", CASES | FUNCTION_CASES)
def test_an_imported_policy_acts_as_the_model_does_also_from_a_file(case, tmp_path):
    model = (CASES | FUNCTION_CASES)[case]()
    import_policy(model).save(tmp_path / "policy.h5")
    raw = batch_of(model.get_env().unwrapped.observation_space)
    assert_acts_alike(fastrl.load_policy(tmp_path / "policy.h5"), model, raw)
    assert (import_network(model) is None) == (case in CASES)


def test_every_activation_carries_over():
    kinds = [nn.LeakyReLU, nn.ReLU6, nn.Hardtanh, nn.SiLU, nn.GELU, nn.Softplus, nn.Mish, nn.Sigmoid]
    model = model_of("TD3", envs_of(), net_arch=[8] * len(kinds))
    for index, kind in enumerate(kinds):
        model.actor.mu[2 * index + 1] = kind()
    assert_acts_alike(import_policy(model), model, batch_of(VECTOR))


@pytest.mark.parametrize("case", ["ppo", "multi-discrete", "multi-binary", "sac"])
def test_it_samples_from_the_same_distribution(case):
    model = CASES[case]()
    raw = batch_of(model.observation_space)
    tensors = model.policy.obs_to_tensor(raw)[0]
    with torch.no_grad():
        if case == "sac":
            unit, log_probs = model.actor.action_log_prob(tensors)
            actions = model.policy.unscale_action(unit.numpy())
            log_probs -= np.log((SKEWED.high - SKEWED.low) / 2).sum()
            usable = (unit.abs() < 0.95).all(dim=1).numpy()
        else:
            actions, _, log_probs = (each.numpy() for each in model.policy(tensors))
            usable = slice(None)
    found = import_policy(model).query(raw, "log_prob", action=actions)["log_prob"]
    assert len(found[usable]) > 2
    np.testing.assert_allclose(found[usable], log_probs[usable], atol=1e-3)


@pytest.mark.parametrize(("name", "arguments"), [("PPO", {}), ("PPO", {"squash_output": True}), ("SAC", {})])
def test_gsde_keeps_the_likeliest_actions_and_says_that_its_noise_is_replaced(name, arguments):
    model = model_of(name, envs_of(), use_sde=True, **arguments)
    with pytest.warns(UserWarning, match="no gSDE"):
        policy = import_policy(model)
    assert_acts_alike(policy, model, 3 * batch_of(VECTOR))


def test_a_stack_of_frames_may_come_as_gymnasium_gives_it():
    model = model_of("TD3", VecFrameStack(envs_of(IMAGE), 2), "CnnPolicy")
    stacks = spaces.Box(0, 255, (2, *IMAGE.shape), np.uint8)
    raw = batch_of(stacks, 4)
    side_by_side = np.concatenate([raw[:, 0], raw[:, 1]], axis=-1)
    assert_acts_alike(import_policy(model), model, side_by_side)
    assert_acts_alike(import_policy(model, observation_space=stacks), model, raw, side_by_side)


def test_frames_that_were_scaled_before_stacking_share_their_statistics():
    normalizer = normalized(envs_of())
    model = model_of("TD3", VecFrameStack(normalizer, 2))
    with pytest.warns(UserWarning, match="pad the stack with the mean"):
        policy = import_policy(model, observation_space=spaces.Box(-3, 5, (2, 3)))
    raw = batch_of(policy.observation_space)
    assert_acts_alike(policy, model, raw, normalizer.normalize_obs(raw).reshape(-1, 6))


def test_what_a_zip_does_not_hold_is_asked_for(tmp_path):
    normalizer = normalized(envs_of())
    model = model_of("A2C", normalizer).learn(1)
    model.save(tmp_path / "model")
    loaded = sb3.A2C.load(tmp_path / "model")
    with pytest.warns(UserWarning, match="trained under a VecNormalize"):
        import_policy(loaded)
    assert_acts_alike(import_policy(loaded, normalizer), model, batch_of(VECTOR))

    model = CASES["flat-image"]()
    model.env = None
    with pytest.warns(UserWarning, match="channels first"):
        assert import_policy(model).observation_space.shape == (3, 44, 52)
    assert_acts_alike(import_policy(model, observation_space=IMAGE), model, batch_of(IMAGE))


def test_a_mask_in_the_observation_is_warned_of():
    space = spaces.Dict(action_mask=spaces.MultiBinary(4), x=VECTOR)
    with pytest.warns(UserWarning, match="obeys the observation's 'action_mask'"):
        import_policy(model_of("DQN", envs_of(space, CHOICE), "MultiInputPolicy"))


class Squares(torch_layers.FlattenExtractor):
    def forward(self, x):
        return x**2


class Branching(torch_layers.FlattenExtractor):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Contrary(policies.ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return -super()._predict(observation, deterministic)


class Doubling(VecEnvWrapper):
    def reset(self):
        return 2 * self.venv.reset()

    def step_wait(self):
        raise NotImplementedError


def hooked(action_space):
    model = model_of("PPO", envs_of(VECTOR, action_space))
    model.policy.action_net.register_forward_hook(lambda module, inputs, output: -output)
    return model


REFUSALS = {
    "PReLU": lambda: model_of("PPO", envs_of(), activation_fn=nn.PReLU),
    r"ELU\(alpha=2": lambda: model_of("PPO", envs_of(), activation_fn=lambda: nn.ELU(2.0)),
    "Squares, which uses 'pow'": lambda: model_of("PPO", envs_of(), features_extractor_class=Squares),
    "Branching, since torch.fx": lambda: model_of("PPO", envs_of(), features_extractor_class=Branching),
    "Contrary, which replaces the method _predict": lambda: model_of("PPO", envs_of(), Contrary),
    "ignores the start": lambda: model_of("PPO", envs_of(spaces.Discrete(3, start=1))),
    "Doubling above its VecNormalize": lambda: model_of("PPO", Doubling(normalized(envs_of()))),
    "VecNormalize above its VecNormalize": lambda: model_of("PPO", normalized(normalized(envs_of()))),
    "each pixel its own mean": lambda: model_of(
        "PPO", normalized(envs_of(spaces.Box(0, 1, (1, 36, 36)))), "CnnPolicy", normalize_images=False
    ),
    "model.predict chooses other": lambda: hooked(SKEWED),
    "chooses other actions": lambda: hooked(CHOICE),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_be_matched_is_refused_by_name(message):
    with pytest.raises(ValueError, match=message):
        import_policy(REFUSALS[message]())


def test_wrong_arguments_are_named():
    model = CASES["ppo"]()
    with pytest.raises(TypeError, match="load it first"):
        import_policy("model.zip")
    with pytest.raises(TypeError, match="vec_normalize must be"):
        import_policy(model, "vec_normalize.pkl")
    with pytest.raises(ValueError, match="a VecNormalize of"):
        import_policy(model, normalized(envs_of(spaces.Box(0, 1, (1,)))))
    with pytest.raises(ValueError, match="observation_space is"):
        import_policy(model, observation_space=WIDE)


@pytest.mark.parametrize("name", ["PPO", "DQN", "TD3", "SAC"])
def test_an_agent_starts_out_as_the_model_and_keeps_its_statistics(name):
    """One entry varies by less than an off-policy algorithm's usual floor on the deviation."""
    both_spaces = spaces.Box(np.float32([-3, 0, 5]), np.float32([5, 0.01, 9])), CHOICE if name == "DQN" else SKEWED
    normalizer = normalized(envs_of(*both_spaces))
    normalizer.obs_rms.mean[:] = 1, 0.005, 7
    normalizer.obs_rms.var[:] = np.square([8, 0.01, 4]) / 12
    model = model_of(name, normalizer)
    policy = import_policy(model)
    agent = getattr(fastrl, name)(lambda: Noise(*both_spaces), initial_policy=policy, threads=1)
    raw = batch_of(both_spaces[0])
    assert_acts_alike(agent.policy, model, raw)
    if name != "PPO":  # These steps come before the first update.
        agent.learn(64)
        np.testing.assert_allclose(agent.policy.observation_std, policy.observation_std, rtol=1e-3)
        np.testing.assert_allclose(agent.policy.act(raw), policy.act(raw), atol=1e-2)


def test_a_policy_with_a_network_function_starts_an_agent_from_its_file(tmp_path):
    model = model_of("PPO", envs_of(), activation_fn=nn.LeakyReLU)
    import_policy(model).save(tmp_path / "policy.h5")
    agent = fastrl.PPO(Noise, initial_policy=tmp_path / "policy.h5", network=import_network(model), threads=1)
    assert_acts_alike(agent.policy, model, batch_of(VECTOR))


def test_whatever_opens_a_zip_says_how_to_import_it(tmp_path):
    CASES["ppo"]().save(tmp_path / "model")
    openers = [fastrl.load_policy, fastrl.load, lambda path: fastrl.PPO("CartPole-v1", initial_policy=path)]
    for opener in openers:
        for name in ("model.zip", "model"):
            with pytest.raises(fastrl.FileFormatError, match=r"model\.zip: it is a Stable-Baselines3.*import_policy"):
                opener(tmp_path / name)
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
        archive.writestr("data", "")
    with pytest.raises(fastrl.FileFormatError, match="not a fastrl file"):
        fastrl.load_policy(tmp_path / "other.zip")
