"""Lists of images and tables of figures, however they were saved."""

from pathlib import Path

import pytest
from fakes import report
from helpers import ROOT, write_images

import flad
from flad import InputError
from flad.runner.report.quotes import read_quotes
from flad.utils.data import DATASETS

NAMES = ["ant", "bee", "cat"]


def listing(**keys):
    found = DATASETS["folder"].model_validate({"data_path": "photos", **keys})._listing
    return {
        part: {name: [Path(file).stem for file in files] for name, files in classes.items()}
        for part, classes in found.items()
    }


def write_lists(head, line, ending="csv", names=NAMES):
    for part, numbers in (("train", "01"), ("test", "2")):
        rows = [
            line.format(path=f"{name}/{n}.png", name=name, number=number, row=n)
            for number, name in enumerate(names)
            for n in numbers
        ]
        Path(f"photos/{part}.{ending}").write_text("\r\n".join([*head, *rows]), "utf-8-sig")


@pytest.mark.parametrize(
    ("head", "line"),
    [
        (["path,label,source"], "{path},{name},web{row}"),
        (["path,label,source"], "{path},,web"),
        (["source;Class;file"], "web{row};{name};{path}"),
        (["My photos, spring 2024", "", "path,label"], "{path},{name}"),
        (["sep=;", "path;label"], "{path};{name}"),
        (["My photos", "were sorted by hand"], "{path} {name}"),
        ([], "{path},{name},"),
        ([], "{path},{number}.0"),
        ([], "{number},{path}"),
        ([], "{number} {path}"),
        ([], "{name} {path}"),
        ([], '"{name}", "{path}"'),
        ([",file,breed"], "{row},{path},{name}"),
        (["path label source"], "{path} {name} web{row}"),
    ],
)
def test_all_of_a_folders_lists_saved_in_one_odd_form(head, line):
    write_images("photos", NAMES, 4)
    write_lists(head, line)
    assert listing() == {
        "train": {name: ["0", "1"] for name in NAMES},
        "test": {name: ["2"] for name in NAMES},
    }


@pytest.mark.parametrize("line", ["{path} {name}", '"{path}","{name}"', "{path}"])
def test_names_may_hold_commas_and_spaces(line):
    names = ["tabby, tabby cat", "two  spaces"]
    write_images("photos", names, 3)
    write_lists([], line, "txt", names)
    assert list(listing()["test"]) == names


def test_a_list_may_spell_accents_as_a_mac_does():
    write_images("photos", ["b\u00e9e", "cat"], 3)
    write_lists([], "{path},{name}", names=["be\u0301e", "cat"])
    assert list(listing()["test"]) == ["b\u00e9e", "cat"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{path},{name},web", "any of 'ant', 'web' could be the label"),
        ("{path} {number} 7", "any of '0', '7'"),
        ("{row},{name}", "no image"),
    ],
)
def test_a_list_that_cannot_be_followed_is_not_passed_over(line, message):
    write_images("photos", NAMES, 4)
    write_lists([], line)
    with pytest.raises(InputError, match=message):
        listing()
    assert list(listing(layout="folders")) == ["train"]


def test_lists_decide_over_the_folders_beside_them():
    for part in ("train", "val"):
        write_images(f"photos/{part}", NAMES, 2)
        Path(f"photos/{part}.txt").write_text("ant/0.png 0\ncat/1.png 1")
    assert listing()["test"] == {"ant": ["0"], "cat": ["1"]}


def test_classes_below_objects_are_refused_beside_a_validation_folder_too():
    for folder in ("train/car", "train/cat", "val/car", "val/cat"):
        write_images(f"photos/{folder}", ["0_real", "1_fake"], 1)
    with pytest.raises(InputError, match="'0_real', '1_fake', which may be the real classes"):
        listing()


@pytest.mark.parametrize("memory", ["2000.0", '"2,000"', "2 000"])
def test_published_figures_with_a_spreadsheets_numbers_and_a_further_column(memory, caplog):
    Path("own.csv").write_text(f"method,memory,acc,source,Checked by\nwa,{memory},50,Ours,me")
    assert read_quotes(Path("own.csv"))[0].memory == "2000" and "'Checked by'" in caplog.text


def test_the_bundled_table_can_be_quoted():
    records, table = "exps/flad/measured/full_size.jsonl", ROOT / "runner/published/published.csv"
    text = report(records, quote=table, only="dataset=cifar100", output="out")[0]
    assert "49.89 ± 1.04" in text and flad.report(records, quote=table, formats="none").table
