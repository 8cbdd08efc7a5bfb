"""Follows docs/tutorial.md in full, in a new folder: python tests/product/tutorial.py FOLDER [SOURCE]

SOURCE is what the tutorial installs, such as file:///path/to/WHEEL.whl or git+file://localhost/path/to/clone.
Without it, the installation is left out and the commands on the PATH serve. This script needs only the standard
library.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"


def prepare(folder):
    """Saves the tutorial's files in `folder`. Returns its shell blocks, of which the first installs fastrl."""
    scripts = []
    for kind, text in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        if kind == "sh":
            scripts.append(text)
        elif kind != "text":
            _, name = text.splitlines()[0].split()
            (folder / name).write_text(text, encoding="utf-8")
    return scripts


def follow(folder, source=None):
    Path(folder).mkdir(parents=True)
    installation, *scripts = prepare(Path(folder))
    environment = dict(os.environ)
    if source:
        scripts.insert(0, installation)
        environment["SOURCE"] = source
        environment.pop("PYTHONPATH", None)
    # A failure before && would not stop the shell.
    script = "".join(scripts).replace(" && ", "\n")
    return subprocess.run(["bash", "-evc", script], cwd=folder, env=environment).returncode


if __name__ == "__main__":
    sys.exit(follow(*sys.argv[1:]) if len(sys.argv) in (2, 3) else __doc__)
