"""Policies of every kind as the trees of plain data that files hold."""

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl.policies.coded import MAX_LEVELS, CodedPolicy
from fastrl.policies.policy import Policy, plain_policy_from_tree, tree_of
from fastrl.policies.team import team_from_tree


def policy_to_tree(policy: Policy) -> Tree:
    return tree_of(policy)


def policy_from_tree(tree: Tree) -> Policy:
    if "agents" in tree:
        return team_from_tree(tree)
    if "levels" not in tree:
        return plain_policy_from_tree(tree)
    checks.integer("the number of levels", len(tree["levels"]), 2, MAX_LEVELS)
    levels = [plain_policy_from_tree(level) for level in tree["levels"]]
    return CodedPolicy(levels, tree["intervals"])
