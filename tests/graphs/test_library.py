"""TensorFlow loads only when a graph needs it."""

from pathlib import Path

FILES = Path(__file__).parents[1] / "promises" / "format_1"


def test_importing_every_module_and_loading_every_agent_leave_it_unloaded(run_python):
    script = """
        import importlib, pathlib, pkgutil, sys, warnings

        import fastrl

        warnings.simplefilter("ignore")
        for module in pkgutil.walk_packages(fastrl.__path__, "fastrl."):
            if not any(word in module.name for word in ("__main__", "sb3", "ray")):  # Those import other libraries.
                importlib.import_module(module.name)
        from tests.promises.cases import CASES

        files = pathlib.Path(sys.argv[1]).glob("*.h5")
        loaded = {CASES[file.stem].load(file).name for file in files}
        print(len(loaded), "tensorflow" in sys.modules)
    """
    count, imported = run_python(script, FILES).split()
    assert (int(count) >= 17, imported) == (True, "False")


def test_it_leaves_no_variables_and_a_forked_child_trains_or_is_told_to_spawn(run_python):
    script = """
        import multiprocessing, os

        os.environ.pop("TF_ENABLE_ONEDNN_OPTS")
        before = set(os.environ)
        import fastrl

        def train(runner):
            try:
                return fastrl.PPO("CartPole-v1", runner=runner, hidden=(3,)).learn(1).updates > 0
            except RuntimeError as error:
                return "spawn" in str(error) and "spawn"

        print(train("kernel"), train("tensorflow"))
        print([name for name in os.environ.keys() - before if name.startswith(("TF_", "XLA_"))])
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(*pool.map_async(train, ["kernel", "tensorflow"]).get(60))
    """
    assert run_python(script).splitlines() == ["True True", "[]", "True spawn"]


def test_it_is_shown_no_gpu_unless_the_user_imported_it_first(run_python, tmp_path):
    (tmp_path / "tensorflow.py").write_text("import types\nconfig = types.SimpleNamespace(set_visible_devices=print)\n")
    use = "from fastrl.graphs.library import tf; tf.config"
    assert run_python(use) == "[] GPU"
    assert run_python(f"import tensorflow; {use}") == ""
