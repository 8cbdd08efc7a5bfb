"""TENPO's recurrent encoder, which reads a description of each task."""

import numpy as np
import pytest

import fastrl
from fastrl.training.latents import encoder_outputs
from tests.training.support import assert_same_run, iterate

DESCRIBED = {"task_descriptions": ["east", "far north", "not east", "not far north"], "recurrent_size": 8}


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_the_graph_reads_descriptions_as_the_kernel_does(cell):
    agent = fastrl.TENPO("MultiGoal-v0", encoder_recurrent=cell, encoder_hidden=(3,), **DESCRIBED)
    encoder = agent.encoder
    outputs = encoder_outputs(encoder.spec, encoder.weights, encoder.descriptions).numpy()
    np.testing.assert_allclose(outputs[:, :2], agent.latents, atol=1e-5)
    np.testing.assert_allclose(agent.encode("not  east"), agent.latents[2], atol=1e-6)
    assert np.abs(agent.encode("east not") - agent.latents[2]).max() > 0.01


def test_it_learns_the_tasks_and_resumes_exactly(tmp_path):
    agent = iterate(fastrl.TENPO("MultiGoal-v0", encoder_recurrent="gru", **DESCRIBED), 1)
    before = agent.encoder.weights
    agent.save(tmp_path / "agent")
    assert_same_run(iterate(fastrl.load(tmp_path / "agent"), 1), iterate(agent, 1))
    assert min(each.mean for each in agent.learn().evaluate_tasks(episodes=5)) > -30  # Standing still costs 100.
    named = agent.encoder.spec.named(agent.encoder.weights - before)
    assert np.abs(named["gru_state/w"]).max() > 0.01


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder_recurrent": None}, "needs encoder_recurrent"),
        ({"task_descriptions": ["a", "b"]}, "each of 4 tasks"),
        ({"task_descriptions": ["a", "b", "c", " "]}, "number of words"),
        ({"task_descriptions": "east"}, "list of texts"),
    ],
)
def test_bad_descriptions(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fastrl.TENPO("MultiGoal-v0", **{"encoder_recurrent": "gru", **DESCRIBED, **settings})


def test_an_unknown_word_is_named():
    with pytest.raises(ValueError, match="unknown word 'eest'; did you mean 'east'"):
        fastrl.TENPO("MultiGoal-v0", encoder_recurrent="gru", **DESCRIBED).encode("not eest")
