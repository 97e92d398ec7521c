import json

import golden
import pytest

STORED = json.loads(golden.FILE.read_text())


@pytest.mark.parametrize("name", STORED)
def test_numbers(name):
    assert golden.agree(golden.numbers(name), STORED[name]["numbers"])
