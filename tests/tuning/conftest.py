from tests.cli.support import cli  # noqa: F401
