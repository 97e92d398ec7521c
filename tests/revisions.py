"""Brings the golden numbers and the files' hashes up to date. `make revisions` runs this file."""

import contextlib
import json
import sys
import tempfile

import flad
from flad.runner.config.plugins import source_hash
from flad.runner.config.resolution import load_config
from flad.runner.store.code import edits
from flad.runner.store.code.running import running_code
from flad.runner.store.code.syntax import syntax_hash


def todays_hashes():
    return {
        file: [source_hash(text), syntax_hash(text, file.endswith(".py"))]
        for file, text in sorted(flad._sources.items())
        if edits.counts_under(file)
    }


def write_hashes():
    lines = (f" {json.dumps(file)}: {json.dumps(pair)}" for file, pair in todays_hashes().items())
    edits.HASHES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def updated_numbers():
    """Run every case. Return the numbers to store, and the cases that changed unannounced."""
    import golden

    stored, kept, unannounced = json.loads(golden.FILE.read_text()), {}, []
    for name, config in golden.CASES.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            used = running_code(load_config(config)).revisions
            raised = {part: number for part, number in used.items() if number > 1}
            found = {"revisions": raised, "numbers": golden.numbers(name)}
        old = stored.get(name, found)
        if golden.agree(found["numbers"], old["numbers"]):
            found["numbers"] = old["numbers"]
        elif found["revisions"] == old["revisions"]:
            unannounced.append(name)
        kept[name] = found
    return kept, unannounced


if __name__ == "__main__":
    import golden

    numbers, unannounced = updated_numbers()
    if unannounced:
        sys.exit(
            f"These cases have other numbers: {', '.join(unannounced)}. If that is meant, raise "
            "a revision in runner/store/code/revisions.py."
        )
    golden.write(numbers)
    write_hashes()
