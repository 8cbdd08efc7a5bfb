def test_public_modules_are_attributes_but_stay_out_of_a_star_import(run_python):
    script = """
        import sys
        import fastrl
        print("numpy" in sys.modules, "sb3" in dir(fastrl.integrations))
        print(fastrl.arrays.gae is fastrl.gae, fastrl.rewards.__name__, fastrl.envs.wrappers.find_wrapper.__name__)
        print({"arrays", "envs", "integrations", "rewards", "statistics"} & set(fastrl.__all__))
        print(fastrl.statistics.iqm([1, 2]))
    """
    assert run_python(script).splitlines() == ["False True", "True fastrl.rewards find_wrapper", "set()", "1.5"]
