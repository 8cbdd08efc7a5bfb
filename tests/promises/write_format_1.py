"""Writes the files of format_1/ that are missing. It must run on a built checkout of the first release, a6b3e87:

cp -r tests/promises RELEASE/tests/ && (cd RELEASE && python -m tests.promises.write_format_1)
cp -n RELEASE/tests/promises/format_1/* tests/promises/format_1/
"""

import warnings

from tests.promises.cases import CASES, iterate
from tests.promises.stored import FOLDER, facts_of, names_in, write_facts


def write_cases():
    for name in names_in(CASES):
        checkpoint = FOLDER / f"{name}.h5"
        if not checkpoint.exists():
            with CASES[name].build() as agent:
                iterate(agent, 2).save(checkpoint)
            with CASES[name].load(checkpoint) as agent:
                write_facts(FOLDER / f"{name}.json.xz", facts_of(agent))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    FOLDER.mkdir(exist_ok=True)
    write_cases()
