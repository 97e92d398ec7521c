import json
import sys

import golden
import pytest
import revisions
from helpers import ROOT

from flad.optimizers import RULES
from flad.runner.config import load_config
from flad.runner.store.code import parts
from flad.runner.store.fingerprints import code_fingerprint

STORED = json.loads(golden.FILE.read_text())


@pytest.mark.parametrize("name", golden.CASES)
def test_a_change_of_arithmetic_needs_a_new_revision(name):
    assert golden.agree(golden.numbers(name), STORED[name]["numbers"]), "Run: make revisions"


def test_the_table_holds_todays_syntax():
    assert revisions.todays_table() == parts.table(), "Run: make revisions"


def test_every_rule_has_a_case():
    assert set(RULES) == set(golden.RULES)


def test_other_numbers_are_accepted_only_with_a_higher_revision(monkeypatch):
    monkeypatch.setattr(
        golden, "CASES", {n: golden.CASES[n] for n in ("learner wa", "learner der")}
    )
    monkeypatch.setattr(golden, "numbers", lambda name: [0.5])
    table = revisions.todays_table()
    assert revisions.updated_numbers(table)[1] == ["learner wa", "learner der"]
    table["models/wa.py"]["revision"] += 1
    assert revisions.updated_numbers(table)[1] == ["learner der"]


@pytest.mark.parametrize(
    "name", ["learner memo", "rule msam", "rule cflat_plus", "average", "data folder", "measures"]
)
def test_every_file_that_takes_part_in_training_is_watched(name):
    called = set()

    def note(frame, event, argument):
        called.add(frame.f_code.co_filename)

    tracer = sys.gettrace()
    sys.settrace(note)
    try:
        golden.numbers(name)
    finally:
        sys.settrace(tracer)
    files = {file for file in parts.project_files() if str(ROOT / file) in called}
    watched = {*code_fingerprint(load_config(golden.CASES[name])), None}
    # These run for every config, but only to choose nothing, to check a name or to save.
    idle = {
        "convs/kernels/",
        "runner/extension.py",
        "runner/store/memory.py",
        "utils/data/decoding.py",
        "utils/data/image_files.py",
    }
    assert len(files) > 30 and set(map(parts.part_of, files)) - idle <= watched
