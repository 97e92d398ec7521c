"""Brings the table of revisions up to date after an edit. `make revisions` runs this file."""

import argparse
import contextlib
import json
import sys
import tempfile

from flad.runner.store.code import parts


def todays_table():
    """The table with today's syntax. A new part starts at revision 1."""
    files = {}
    for file in parts.project_files():
        if part := parts.intended_part(file):
            files.setdefault(part, []).append(file)
    return {
        part: {
            "revision": parts.table().get(part, {"revision": 1})["revision"],
            "files": parts.file_hashes(files[part], loaded=False),
        }
        for part in sorted(files)
    }


def write_table(table):
    parts.TABLE.write_text(json.dumps(table, indent=1) + "\n")


def revisions_of(name, table):
    """The revisions above 1 among the parts that a golden case uses."""
    import golden

    from flad.runner.config import load_config
    from flad.runner.store.fingerprints import code_fingerprint

    used = code_fingerprint(load_config(golden.CASES[name]))
    return {p: table[p]["revision"] for p in used if p in table and table[p]["revision"] > 1}


def updated_numbers(table):
    """Run every case. Return the numbers to store, and the cases that changed unannounced."""
    import golden

    stored, kept, unannounced = json.loads(golden.FILE.read_text()), {}, []
    for name in golden.CASES:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            found = {"revisions": revisions_of(name, table), "numbers": golden.numbers(name)}
        old = stored.get(name, found)
        if golden.agree(found["numbers"], old["numbers"]):
            found["numbers"] = old["numbers"]
        elif found["revisions"] == old["revisions"]:
            unannounced.append(name)
        kept[name] = found
    return kept, unannounced


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--raise", dest="raised", nargs="*", default=[], metavar="PART")
    parser.add_argument("--same", nargs="*", default=[], metavar="PART")
    arguments, table = parser.parse_args(), todays_table()
    if unknown := {*arguments.raised, *arguments.same} - {*table, "all"}:
        sys.exit(f"There is no part called {', '.join(unknown)}.")
    edited = [part for part in table if parts.table().get(part, table[part]) != table[part]]
    undecided = [part for part in edited if part not in (*arguments.raised, *arguments.same)]
    if undecided and "all" not in arguments.same:
        sys.exit(
            f"These parts were edited: {' '.join(undecided)}\n"
            'List under RAISE="..." those in which any number can now differ, even by rounding,\n'
            'and the others under SAME="..." (or say SAME=all).'
        )
    for part in edited if "all" in arguments.raised else arguments.raised:
        table[part]["revision"] += 1
    numbers, unannounced = updated_numbers(table)
    if unannounced:
        sys.exit(f"These cases have other numbers, so raise a revision: {', '.join(unannounced)}.")
    import golden

    golden.write(numbers)
    write_table(table)


if __name__ == "__main__":
    main()
