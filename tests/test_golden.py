import json
import sys

import golden
import pytest
import revisions
from helpers import MAIN_RULES, ROOT

import flad
from flad.runner.config.resolution import load_config
from flad.runner.store.code import edits
from flad.runner.store.code.revisions import REVISIONS
from flad.runner.store.code.running import running_code

STORED = json.loads(golden.FILE.read_text())


@pytest.mark.parametrize("name", golden.CASES)
def test_a_change_of_arithmetic_needs_a_new_revision(name):
    assert golden.agree(golden.numbers(name), STORED[name]["numbers"]), "Run: make revisions"


def test_the_list_holds_todays_syntax():
    today, shipped = (
        {f: h[1] for f, h in t.items()} for t in (revisions.todays_hashes(), edits.shipped())
    )
    assert today == shipped, "Run: make revisions"


def test_every_rule_has_a_case():
    assert set(MAIN_RULES) == set(golden.RULES)


def test_other_numbers_are_accepted_only_with_a_higher_revision(monkeypatch):
    monkeypatch.setattr(
        golden, "CASES", {n: golden.CASES[n] for n in ("learner wa", "learner der")}
    )
    monkeypatch.setattr(golden, "numbers", lambda name: [0.5])
    assert revisions.updated_numbers()[1] == ["learner wa", "learner der"]
    monkeypatch.setitem(REVISIONS, "wa", 2)
    assert revisions.updated_numbers()[1] == ["learner der"]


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
    files = {file for file in flad._sources if str(ROOT / file) in called}
    names = running_code(load_config(golden.CASES[name])).revisions
    unwatched = {file for file in files if edits.counts_under(file) not in names}
    # These report on a run or store it, and shape none of its numbers.
    harmless = (
        "runner/store/",
        "runner/training/observers/",
        "runner/published/",
        "runner/config/",
        "utils/logs.py",
        "utils/spreadsheet.py",
        "utils/errors.py",
        "utils/plotting.py",
        "analysis/health.py",
        "analysis/figures.py",
        "analysis/options.py",
    )
    assert len(files) > 30 and not [file for file in unwatched if not file.startswith(harmless)]
