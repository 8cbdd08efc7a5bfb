"""fastrl export."""

import reprlib
from pathlib import Path

import click

from fastrl._base import checks
from fastrl.cli.paths import ANY_PATH, EXISTING_PATH, shown
from fastrl.cli.saved_policies import code_option, only_one, stored_policies, task_option
from fastrl.export.files import format_of
from fastrl.policies.policy import Policy, actor_of
from fastrl.policies.team import TeamPolicy, is_uniform


def _of_agent(policy: Policy, agent: str | None, path: Path) -> Policy:
    if not isinstance(policy, TeamPolicy):
        if agent is not None:
            raise ValueError(f"--agent is for a run with several agents, and {shown(path)} has one")
        return policy
    by_text = {str(name): name for name in policy.agents}
    if agent is not None:
        return policy.policy_for(by_text[checks.choice("--agent", agent, by_text)])
    if not is_uniform(policy):
        raise ValueError(f"the agents {reprlib.repr(policy.agents)} have different policies; choose one with --agent")
    return policy


@click.command()
@click.argument("path", type=EXISTING_PATH)
@click.option("--out", type=ANY_PATH, required=True, help="The file to write or replace. It ends in .onnx or .c.")
@task_option
@code_option
@click.option("--agent", metavar="NAME", help="One agent of a team.")
@click.option("--mask-input", is_flag=True, help="Give the ONNX model an input for an action mask.")
def export(path: Path, out: Path, task: int | None, code: str | None, agent: str | None, mask_input: bool) -> None:
    """Write a policy as an ONNX model or a C file.

    PATH is a run folder, which stands for its latest checkpoint, or a file such as RUN/best.h5.
    """
    format_of(out, "--out")
    stored, _ = only_one(path, stored_policies(path, task, code))
    policy = _of_agent(stored, agent, path)
    policy.export(out, mask_input=mask_input)
    note = "; the policy has memory, so carry its state from step to step" if actor_of(policy).state_size else ""
    click.echo(f"saved {shown(out)}{note}")
