"""PyCIL's and PILOT's logs as runs. The real programs wrote the files, on 15 classes of CIFAR."""

import shutil
from pathlib import Path

import pytest
from fakes import fake, report, section
from helpers import DATA, cli, tiny

import flad
from flad.runner.store.runs import find_runs

LOGS = DATA / "logs"
ICARL = (LOGS / "pycil/icarl.log").read_text("utf-8")


def runs_of(text, encoding="utf-8"):
    Path("own.log").write_bytes(text.encode(encoding))
    return find_runs("own.log")


def test_a_folder_of_logs_gives_a_row_for_each_setting_that_says_where_it_is_from():
    text, rows = report(LOGS, formats="png", output="out", save="records.jsonl")
    found = {(row["learner"], row["optimizer"], row["n"]): row for row in rows}
    assert found.keys() == {
        ("icarl", "PyCIL log", "1"),
        ("foster", "PyCIL log", "2"),
        ("foster", "PyCIL log", "0"),
        ("finetune", "PILOT log", "1"),
        ("finetune", "PILOT log", "0"),  # A start that failed, in the same file.
    }
    icarl, foster = found["icarl", "PyCIL log", "1"], found["foster", "PyCIL log", "2"]
    assert [float(icarl[key]) for key in ("aaa", "acc", "nme_acc")] == [12.0, 6.0, 12.67]
    assert float(foster["aaa"]) == pytest.approx((14 + 10 + 6.67 + 18 + 10 + 6.67) / 6, abs=1e-3)
    # PyCIL's own figure takes its groups of ten classes for these tasks of five.
    assert icarl["forgetting"] == icarl["seconds"] == icarl["passes"] == ""
    assert "1 of 20 tasks" in " ".join(section(text, "unfinished"))
    assert "CIFAR-100 B0 Inc5, max_classes=15" in text and Path("records.jsonl").read_text() == ""


def test_pilots_groups_are_the_tasks_and_give_the_forgetting_that_it_logs():
    run, _ = find_runs(LOGS / "pilot")
    logged = (LOGS / "pilot/finetune.log").read_text().split("Forgetting (CNN): ")[1].split()[0]
    assert run.results["forgetting"] == pytest.approx(float(logged))
    assert run.config["convnet_type"].startswith("timm:vit_base_patch16_224")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (ICARL.replace("\n", "\r\n").replace("./exps", "D:/实验"), "gbk"),
        (ICARL, "utf-16"),
        (ICARL.replace("np.float64(", "").replace(")]", "]").replace("),", ","), "utf-8"),
        (ICARL.replace("\n2027", "\n 50%|█████ | 1/2 [00:01]2027"), "utf-8"),
        (ICARL.partition("[data_manager.py]")[0] + "\n" + ICARL, "utf-8"),
        (ICARL.replace("Learning on 5-10", "alpha: 0.5"), "utf-8"),
    ],
    ids=["windows", "powershell", "numpy 1", "console", "failed start", "learner's own line"],
)
def test_a_log_reads_the_same_however_it_was_saved(text, encoding):
    (results,) = (run.results for run in runs_of(text, encoding) if run.results)
    assert (results["top1"], results["nme_top1"]) == ([20, 10, 6], [38, 18, 12.67])
    assert results["classes_seen"] == [5, 10, 15]


def test_a_log_that_is_cut_anywhere_never_passes_for_a_finished_run():
    start, end = ICARL.index("All params"), ICARL.index("Forgetting (")
    for cut in range(start, end, 97):
        (run,) = runs_of(ICARL[:cut])
        assert run.state == "unfinished" and run.tasks == 20
        assert (run.figures() or {"top1": []})["top1"] == [20, 10, 6][: run.tasks_done]


def test_a_log_without_an_ending_is_finished_by_its_data_sets_classes():
    text = ICARL.partition("Forgetting")[0].replace("cifar100", "cifar10")
    (run,) = runs_of(text.replace("init_cls: 5", "init_cls: 4").replace("ment: 5", "ment: 4"))
    assert run.results["classes_seen"] == [4, 8, 10]


def test_two_runs_that_wrote_to_one_file_at_once_are_not_mixed_up():
    lines = ICARL.splitlines()
    both = zip(lines[13:], ICARL.replace("20.0", "21.0").splitlines()[13:], strict=True)
    runs = runs_of("\n".join([*lines[:13], *lines[:13], *(line for two in both for line in two)]))
    assert not any(run.results for run in runs) and "two runs write to one file" in runs[0].detail


def test_parts_that_only_the_users_checkout_has_keep_their_names():
    text = ICARL.replace("model_name: icarl", "model_name: mine\n[trainer.py] => beta: 3")
    text = text.replace("resnet32", "my_net").replace("cifar100", "birds")
    Path("evil.py").write_text("raise SystemExit")
    (run,) = runs_of(text.replace("shuffle: True", "plugins: ['evil.py']"))
    names = [run.config[key] for key in ("model_name", "convnet_type", "dataset", "beta")]
    assert names == ["mine", "my_net", "birds", 3] and run.results["acc"] == 6
    assert "birds" in report("own.log", output="out")[0]


def test_a_port_stands_beside_its_log_task_by_task(capsys):
    text = ICARL.replace("cifar100", "digits").replace("resnet32", "resnet8")
    runs_of(text.replace("_cls: 5", "_cls: 2").replace("ment: 5", "ment: 2"))
    fake(tiny("icarl"), 7, 50, first_seed=1993), fake(tiny("wa"), 60, first_seed=1993)
    shutil.copy(LOGS / "pilot/finetune.log", "runs")
    found = flad.compare(["runs", "own.log"], output="out")
    (pair,) = found.pairs
    assert pair.curves["Head"] == ([27, 17, 7], [20, 10, 6])
    assert "memory_size is 24 here and 60 there" in pair.note and "another order" in pair.note
    assert "does not say whether it has our" in pair.note and "epoch_scale=0.012" in pair.note
    assert found.tables[0].rows[2][:5] == ["2", "6", "7.00", "6.00", "+1.00"]
    assert "unfinished" in cli(capsys, "status", LOGS)[1]


def with_settings(text, **settings):
    lines = "".join(f"[trainer.py] => {key}: {value}\n" for key, value in settings.items())
    return lines + text


def test_keys_that_only_the_users_code_reads_keep_logs_apart_and_odd_logs_stop_nothing(caplog):
    Path("logs").mkdir()
    variants = [{"rho": 0.1}, {"rho": 0.2}, {"optimizer": "lion"}, {"optimizer": "sam", "lamb": 1}]
    for number, settings in enumerate(variants):
        Path(f"logs/{number}.log").write_text(with_settings(ICARL, **settings))
    Path("logs/search.log").write_text("[rmm_train.py] => model_name: rmm-icarl")
    rows = report("logs")[1]
    assert sorted(row["optimizer"] for row in rows) == [
        *["PyCIL log"] * 2,
        *("PyCIL log (lion)", "PyCIL log (sam)"),
    ]
    assert "search.log" in caplog.text and "twice" not in caplog.text


def test_a_start_that_failed_is_not_credited_with_another_runs_later_tasks():
    lines = ICARL.splitlines(keepends=True)
    runs = runs_of("".join([*lines[:32], *lines[:13], *lines[32:]]))
    assert [run.state for run in runs] == ["damaged", "unfinished"]


def test_pilots_test_by_sorted_batches_is_set_beside_ours_of_that_kind():
    text = (LOGS / "pilot/finetune.log").read_text().replace("name: finetune", "name: l2p")
    runs_of(with_settings(text[text.rindex("[trainer.py] => config") :], batchwise_prompt=True))
    (row,) = report("own.log", output="out")[1]
    found = flad.compare("own.log", output="out").comparisons
    assert row["optimizer"] == "PILOT log, by sorted batch"
    assert {each.classifier for each in found} == {"batchwise"}
