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
