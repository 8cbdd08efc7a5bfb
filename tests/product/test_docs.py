"""The manual's code runs, with every `learn` cut to one iteration, and its links lead somewhere."""

import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest

import fastrl
from fastrl.cli import main
from fastrl.training.agent import Agent

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
# Their own tests run these two in full.
RUN_ELSEWHERE = ("kernels.md", "stable-baselines3.md")
# Commands that need what only the reader has.
ILLUSTRATIONS = ("--cluster", "my_module:", "snapshot.h5")
EXTRAS = {r"-v5\b": "mujoco", "ALE/": "ale_py", "fastrl plot": "matplotlib", "fastrl video": "imageio_ffmpeg"}


def blocks_of(name):
    return re.findall(r"```(python|sh)\n(.*?)```", PAGES[name].read_text(encoding="utf-8"), re.DOTALL)


def commands_in(block):
    lines = (line.removeprefix(".venv/bin/") for line in block.replace("\\\n", " ").splitlines())
    return [line for line in lines if line.startswith("fastrl ") and not any(word in line for word in ILLUSTRATIONS)]


@pytest.fixture
def briefly(monkeypatch, tmp_path, plain_graphs):
    def learn_once(agent, steps=None, *, callback=None, _learn=Agent.learn, **arguments):
        def stop(*now):
            if callback:
                callback(*now)
            return bool(agent.settings.eval_every and not agent.best_policy)

        return _learn(agent, steps, callback=stop, **arguments)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Agent, "learn", learn_once)
    monkeypatch.setattr("fastrl.cli.placement.core_count", lambda: 1)  # Other processes would train seeds in full.


@pytest.mark.filterwarnings("ignore:.*oneDNN")
@pytest.mark.parametrize(
    "name",
    [
        name
        for name in PAGES
        if name not in RUN_ELSEWHERE and any(kind == "python" or commands_in(text) for kind, text in blocks_of(name))
    ],
)
def test_the_code_runs(name, briefly):
    names = {"fastrl": fastrl}
    for kind, text in blocks_of(name):
        if kind == "python":
            exec(compile(text, name, "exec"), names)
        for command in commands_in(text) if kind == "sh" else ():
            if all(find_spec(module) for pattern, module in EXTRAS.items() if re.search(pattern, command)):
                main(shlex.split(command, comments=True)[1:])  # A failure exits.


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, _, anchor in re.findall(r"\]\((?!http)([^)#]*)(#([^)]*))?\)", PAGES[name].read_text(encoding="utf-8")):
        path = PAGES[name].parent / target if target else PAGES[name]
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], target


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text(encoding="utf-8")
    assert [name for name in PAGES if name not in readme] == ["README.md"]
