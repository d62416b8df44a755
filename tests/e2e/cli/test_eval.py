"""`loractl eval` and `promote --if-better`, against PEFT's losses and statsmodels' intervals."""

import csv
import gzip
import io
import itertools
import json
import math
import os
import pty
import re
import shutil
import subprocess

import pytest

from tests.oracle.cases import BASE, F32_TOLERANCE, read_expected
from tests.oracle.evaluation import DATA, OWN_ANSWERS, versions
from tests.oracle.heads import FAMILY, HEAD_ADAPTERS, LABELS, TEXTS, head_inputs
from tests.support.daemon import Daemon, wait_until
from tests.support.loractl import (
    PROGRAM,
    Loractl,
    admin,
    import_path,
    memory_bytes,
    show,
    unsanitized,
)

COMPLETIONS = DATA["completions"]
NAMES = {BASE: BASE, "first": "sql@1", "second": "sql@2", "forgetful": "sql@3"}


@pytest.fixture(scope="module")
def expected(tiny):
    return read_expected("evaluation", [tiny.model(), *versions(tiny).values()])


@pytest.fixture(scope="module")
def daemon(tiny):
    """Its default adapter must not stand in for the base."""
    folders = versions(tiny)
    with Daemon(
        tiny.model(), "--default-adapter", "sql", adapters={"sql": folders["first"]}
    ) as running:
        import_path(running, "sql", folders["second"], promote=False)
        import_path(running, "sql", folders["forgetful"], promote=False)
        yield running


@pytest.fixture
def ctl(daemon):
    return Loractl(daemon)


@pytest.fixture
def save(tmp_path):
    def write(content, name="data"):
        content = as_jsonl(content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def as_jsonl(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def as_csv(rows, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n"} | options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def mean_loss(record):
    pairs = zip(record["loss"], record["tokens"], strict=True)
    return sum(loss * tokens for loss, tokens in pairs) / sum(record["tokens"])


def near(value):
    return pytest.approx(value, abs=F32_TOLERANCE)


def figures(comparison):
    return [comparison[key] for key in ("difference", "low", "high")]


# ---- The figures


@pytest.mark.plain_build
@pytest.mark.parametrize("name", DATA)
def test_losses_are_pefts_and_intervals_those_of_statsmodels(ctl, save, expected, name):
    order = ["first", "second", "forgetful", BASE]
    report = ctl.json("eval", *map(NAMES.get, order), "--data", save(DATA[name]))
    assert report["rows"] == len(DATA[name])
    for version, found in zip(order, report["versions"], strict=True):
        record = expected[name]["losses"][version]
        assert (found["name"], found["tokens"]) == (NAMES[version], sum(record["tokens"]))
        assert found["loss"] == near(mean_loss(record))
    assert figures(report["comparisons"][0]) == pytest.approx(expected[name]["interval"], abs=1e-4)


def test_two_lists_of_messages_have_their_answer_in_the_second(ctl, save, expected):
    messages = DATA["conversations"][2]["messages"]
    prompt = [{key: message[key] for key in ("role", "content")} for message in messages[:3]]
    file = save([{"prompt": prompt, "completion": messages[3:4]}])
    (found,) = ctl.json("eval", "sql", "--data", file)["versions"]
    assert found["loss"] == near(expected["conversations"]["losses"]["first"]["loss"][2])


@pytest.mark.parametrize("name", OWN_ANSWERS)
@pytest.mark.plain_build
def test_generated_answers_are_counted(ctl, save, expected, name):
    rows, outputs = expected[name]["rows"], expected[name]["outputs"]
    limit = ("--max-tokens", OWN_ANSWERS[name])
    report = ctl.json("eval", "sql@1", "sql@2", "--data", save(rows), "--generate", *limit)

    def is_json(text):
        try:
            return json.loads(text) is not ...
        except ValueError:
            return False

    for found, texts in zip(report["versions"], outputs.values(), strict=True):
        matches = [a.strip() == b.strip() for a, b in zip(texts, outputs["first"], strict=True)]
        assert found["exact_match"] == pytest.approx(sum(matches) / len(rows))
        assert found["valid_json"] == pytest.approx(sum(map(is_json, texts)) / len(rows))
        assert found["cut_off"] == 1
    assert report["versions"][1]["exact_match"] < report["versions"][0]["exact_match"] == 1


def test_the_rows_that_got_worst_are_shown_side_by_side(ctl, save, expected):
    record = expected["answers"]
    before, after = (record["losses"][version]["loss"] for version in ("first", "second"))
    worst = sorted(range(len(before)), key=lambda i: before[i] - after[i])[:5]
    command = ("eval", "sql@1", "sql@2", "--data", save(record["rows"]), "--max-tokens", 3)
    (comparison,) = ctl.json(*command)["comparisons"]
    for i, row in zip(worst, comparison["worst"], strict=True):
        assert (row["line"], row["prompt"]) == (i + 1, record["rows"][i]["prompt"])
        assert [row["before"]["loss"], row["after"]["loss"]] == near([before[i], after[i]])
        assert row["before"]["output"] == row["expected"] == record["outputs"]["first"][i].strip()
        assert row["after"]["output"] == record["outputs"]["second"][i].strip(" \t\r\n")
    text = ctl(*command)
    assert re.search(
        rf"Line {worst[0] + 1}\n(.*\n){{2}} +Loss +sql@1: [\d.]+ +sql@2: [\d.]+\n", text
    )
    assert "sql@2 is worse than sql@1: loss +" in text
    assert not re.search(r"[\x00-\x09\x0b-\x1f]", text)


# ---- Files

ROWS = COMPLETIONS[1:6] + COMPLETIONS[8:9]
CSV = as_csv(ROWS)
SPELLINGS = {
    "jsonl-windows": "\ufeff\r\n" + as_jsonl(ROWS).replace("\n", "\r\n \r\n").rstrip(),
    "jsonl-utf-16": as_jsonl(ROWS, ensure_ascii=False).encode("utf-16"),
    "jsonl-more-keys": as_jsonl([{"id": 1, "messages": None} | row for row in ROWS]),
    "csv": CSV,
    "csv-excel": "\ufeffsep=;\r\n" + as_csv(ROWS, delimiter=";").replace("\n", "\r\n"),
    "csv-tabs": ("\ufeff" + as_csv(ROWS, delimiter="\t")).encode("utf-16-be"),
    "csv-mac": CSV.replace("\n", "\r"),
    "csv-title": "Held out, in May\n\n" + CSV.replace("prompt,", " Prompt,", 1) + ",\n\n",
    "csv-spaced": as_csv(ROWS, delimiter="\1", quoting=csv.QUOTE_ALL).replace("\1", ", "),
    "csv-joined": as_csv(ROWS[:5]) + "\ufeff" + as_csv(ROWS[5:]),
    "csv-index": as_csv([{"": 7} | row for row in ROWS], quoting=csv.QUOTE_ALL),
}


def test_a_file_gives_the_same_however_it_was_saved(ctl, save):
    clean = ctl.json("eval", BASE, "--data", save(ROWS))
    for name, content in SPELLINGS.items():
        assert ctl.json("eval", BASE, "--data", save(content)) == clean, name
    with ctl.start("--json", "eval", "--base", "--data", "-", stdin=subprocess.PIPE) as piped:
        assert json.loads(piped.communicate(CSV)[0]) == clean | {"file": "-"}


@pytest.mark.plain_build
def test_csv_holds_messages_as_json(ctl, save, expected):
    rows = [{"messages": json.dumps(row["messages"])} for row in DATA["conversations"]]
    (found,) = ctl.json("eval", BASE, "--data", save(as_csv(rows)))["versions"]
    assert found["loss"] == near(mean_loss(expected["conversations"]["losses"][BASE]))


GOOD = '{"text": "so far so good"}\n\n'
HEADER = 'prompt,completion\n"two\nlines",fine\n'
BAD_FILES = [
    (GOOD + '{"text": "cut', r"line 3: .*JSON.*\(column"),
    (GOOD + '{"question": "a"}', "line 3: a row needs messages"),
    (GOOD + '{"prompt": "a", "completion": ""}', "line 3: its completion is missing or empty"),
    (GOOD + '{"prompt": [], "completion": "a"}', "line 3: prompt must be a string"),
    (GOOD + '{"messages": [{"role": "user", "content": "a"}]}', "line 3: .*no answer"),
    (GOOD + '{"messages": [{"from": "human"}]}', r"line 3: messages\[0\].*role"),
    (GOOD + '{"messages": [{"role": "gpt", "content": "a"}]}', "line 3: the role 'gpt'"),
    (GOOD + '{"messages": [{"role": "user", "weight": "0"}]}', "line 3: weight must be"),
    (GOOD + '{"text": "a"}', "line 3: it has no token to predict"),
    (GOOD + '{"text": "a b", "label": 1}', "line 3: .*no classifier"),
    (GOOD + json.dumps({"text": "#" * 70_000}), "line 3: it has 70000 tokens"),
    (GOOD.encode() + '{"text": "café"}'.encode("cp1252"), "line 3: this is not UTF-8"),
    ((GOOD + "{\ud800}").encode("utf-16", "surrogatepass"), "line 3: this is not Unicode"),
    (GOOD + "x" * (9 << 20), "line 3: a row may have at most 8"),
    (json.dumps(COMPLETIONS, indent=1), "line 1: JSONL has one whole object on each line"),
    (HEADER + "a,b,c\n", "line 4: the header has 2 fields and this row 3"),
    (HEADER + "a\n", "line 4: the header has 2 fields and this row 1"),
    (HEADER + 'a,"b\nc,d\n', "line 4: a quoted field is not closed"),
    (HEADER + 'a,"b" c\n', "line 4: a quote is out of place"),
    ("prompt, completion\na, b\nc,d\n", "line 3: the header has spaces"),
    ("text,Text\na,b\n", "line 1: the header has the column text twice"),
    ("question,answer\na,b\n", "neither JSONL nor CSV.*'question,answer'"),
    ("text\n\n", "no rows"),
    ("", "no rows"),
    (gzip.compress(GOOD.encode()), "compressed"),
]


def test_a_bad_row_is_named_by_its_line_before_anything_runs(daemon, ctl, save):
    with daemon.workers_paused():
        for content, message in BAD_FILES:
            assert re.search(message, ctl.refused("eval", BASE, "--data", save(content))), message
        texts = save(DATA["texts"])
        assert "line 1: it has no prompt" in ctl.refused(
            "eval", BASE, "--data", texts, "--generate"
        )
    assert "sql" in ctl.refused("eval", "sqk", "--data", texts)
    assert "No such file" in ctl.refused("eval", BASE, "--data", texts.parent / "absent")
    assert "--data" in ctl.refused("eval", BASE, status=2)


@unsanitized
def test_memory_does_not_grow_with_the_file(daemon, ctl, save):
    def peak_bytes(count):
        """A message's note travels with its row, and costs the model nothing."""
        question = {"role": "user", "content": "a", "note": "x" * 30_000}
        file = save([{"messages": [question, {"role": "assistant", "content": "b"}]}] * count)
        command = [PROGRAM, "--socket", daemon.socket, "eval", "sql@1", "--data", file]
        peak = 0
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                try:
                    peak = memory_bytes(process.pid, "VmHWM")
                    process.wait(0.005)
                except (TypeError, subprocess.TimeoutExpired):  # It has ended, or has not.
                    continue
        assert process.returncode == 0
        return peak

    assert peak_bytes(150) < peak_bytes(60) + (3 << 19)


# ---- Beside traffic


def test_live_traffic_goes_first_and_a_terminal_sees_progress(serve, tiny, save):
    daemon = serve(tiny.model(), "--max-num-seqs", 1)
    reader, terminal = pty.openpty()
    on_terminal = {"stderr": terminal, "env": os.environ | {"TERM": "xterm"}}
    with daemon.workers_paused(until_requests=9):
        process = Loractl(daemon).start("eval", BASE, "--data", save(COMPLETIONS), **on_terminal)
        wait_until(lambda: sum(daemon.status()["requests"].values()) == 8, "eight rows")
        live = {"prompt": "Hi", "request_id": "live", "max_tokens": 2000, "ignore_eos": True}
        call = daemon.stream("/v1/completions", live)

        def waiting():
            rows = daemon.get("/admin/requests").ok()["requests"]
            return [row for row in rows if row["id"] == "live" and row["age_ms"] > 100]

        wait_until(waiting, "the bar to be due")
    with call:
        next(call.frames())
        assert daemon.status()["requests"]["waiting"] >= 7
    assert "12 rows" in process.communicate()[0]
    assert re.search(rb"\[[#.]+\] \d+%.*evaluating data", os.read(reader, 9999))
    os.close(reader)
    os.close(terminal)


@pytest.mark.plain_build
def test_a_full_queue_only_slows_it(serve, tiny, save, expected):
    ctl = Loractl(serve(tiny.model(), "--max-num-seqs", 1, "--max-waiting", 1))
    (found,) = ctl.json("eval", BASE, "--data", save(DATA["texts"]))["versions"]
    assert found["loss"] == near(mean_loss(expected["texts"]["losses"][BASE]))


# ---- What is kept


@pytest.mark.plain_build
def test_a_summary_stays_with_its_version_and_the_data_does_not(serve, tiny, save, expected):
    folders = versions(tiny)
    daemon = serve(tiny.model(), adapters={"sql": folders["first"]})
    import_path(daemon, "sql", folders["second"], promote=False)
    ctl = Loractl(daemon)
    file = save(expected["answers"]["rows"], "held\x1b[2Jout.jsonl")
    digest = ctl.json("eval", "sql", "--data", file, "--generate", "--max-tokens", 3)["data"]
    ctl("eval", "sql@1", "sql@2", "sql@1:0.5", "--data", file)
    daemon.stop()
    stored = b"".join(path.read_bytes() for path in daemon.state.glob("catalog.db*"))
    assert b"Item " not in stored and "Item " not in daemon.log
    daemon.start()

    shown = show(daemon, "sql")
    assert shown["requests"] == 0
    for version, name, matches in zip(shown["versions"], folders, (1, None), strict=False):
        (summary,) = version["evaluations"]
        assert (summary["data"], summary["rows"], summary["exact_match"]) == (digest, 12, matches)
        assert summary["loss"] == near(mean_loss(expected["answers"]["losses"][name]))
    line = rf"1 +held\\x1b\[2Jout.jsonl +{digest[:12]} +12 .* loss [\d.]+, exact match 100.0%"
    assert re.search(line, ctl("show", "sql"))

    for i in range(1, 23):
        admin(daemon, "evaluations", name="sql@2", data=f"{i:064x}", file="f", rows=i, loss=1)
    assert [len(version["evaluations"]) for version in show(daemon, "sql")["versions"]] == [1, 20]
    ctl("rm", "sql@2")
    assert admin(daemon, "fsck")["clean"]


# ---- promote --if-better

SERIAL = itertools.count()


@pytest.fixture
def rivals(daemon, tiny):
    """Makes a name with these versions, of which the first is live."""

    def add(*order):
        name = f"rival-{next(SERIAL)}"
        for version in order:
            import_path(daemon, name, versions(tiny)[version], promote=version == order[0])
        return name

    return add


def test_only_a_better_version_is_promoted(daemon, ctl, save, expected, rivals):
    rows, (_, low, high) = expected["answers"]["rows"], expected["answers"]["interval"]
    assert low > 0
    name = rivals("first", "second")
    result = ctl.run("--json", "promote", f"{name}@2", "--if-better", save(rows))
    assert (result.returncode, json.loads(result.stdout)["promoted"]) == (1, False)
    bounds = re.search(r"not promoted.* between (\S+) and (\S+),", result.stderr).groups()
    assert [float(bound) for bound in bounds] == near([low, high])
    assert show(daemon, name)["version"] == 1

    name = rivals("second", "first")
    command = ("promote", f"{name}@2", "--if-better")
    assert "too little data" in ctl.refused(*command, save(rows[:9]))
    assert "10 different" in ctl.refused(*command, save(rows[:2] * 5))
    assert "at most 1" in ctl.refused(*command, "unread.jsonl", "--share", 10, status=2)
    assert "has moved" in ctl.refused(*command, save(rows), "--expect", 2)
    assert "is better than" in ctl(*command, save(rows), "--share", 0.25)
    assert show(daemon, name)["canary"] == {"version": 2, "share": 0.25}
    reply = ctl.json(*command, save(rows))
    assert (reply["promoted"], reply["version"], len(reply["versions"])) == (True, 2, 2)
    assert "live version already" in ctl.refused(*command, save(rows))


@pytest.mark.plain_build
def test_the_whole_interval_has_to_be_within_the_margin(daemon, ctl, save, expected, rivals):
    difference, low, high = expected["completions"]["interval"]
    assert low < 0 < high and difference < high - 0.01
    name = rivals("first", "second")
    command = ("promote", f"{name}@2", "--if-better", save(COMPLETIONS))
    ctl.refused(*command)
    ctl.refused(*command, "--margin", high - 0.01)
    ctl.refused(*command, "--margin", -1, status=2)
    ctl.refused("promote", f"{name}@2", "--margin", 1, status=2)
    assert show(daemon, name)["version"] == 1
    assert "within the margin" in ctl(*command, "--margin", high + 0.01)
    assert show(daemon, name)["version"] == 2


@pytest.mark.plain_build
def test_nothing_is_promoted_over_a_version_that_was_not_compared(daemon, ctl, save, rivals):
    name = rivals("first", "second", "forgetful")
    with daemon.workers_paused(until_requests=1):
        process = ctl.start("promote", f"{name}@2", "--if-better", save(COMPLETIONS), "--margin", 9)
        wait_until(lambda: sum(daemon.status()["requests"].values()), "the evaluation to start")
        moving = daemon.send("POST", "/admin/promote", {"name": f"{name}@3"})
    moving.reply().ok()
    assert "has moved from version 1 to 3" in process.communicate()[1]
    assert (process.returncode, show(daemon, name)["version"]) == (1, 3)


# ---- Classifiers


@pytest.fixture(scope="module")
def heads(tiny):
    return read_expected("heads", head_inputs(tiny))


@pytest.fixture(scope="module")
def classifiers(tiny, tmp_path_factory):
    """tickets@2 has the same weights as tickets@1, and its first and last labels swapped."""
    adapters = {name: HEAD_ADAPTERS[name] for name in ("tickets", "topics", "reward", "last")}
    with Daemon(tiny.model(FAMILY), adapters=adapters) as running:
        folder = shutil.copytree(adapters["tickets"], tmp_path_factory.mktemp("heads") / "copy")
        import_path(running, "tickets", folder, labels=LABELS[::-1], promote=False)
        import_path(running, "stars", folder, labels=["1", "2", "3"])
        yield Loractl(running)


def labelled(labels, copies=1):
    """The copies differ by pad tokens at their ends, which change no score."""
    pairs = list(zip(TEXTS, labels, strict=True))
    return [
        {"text": text + "<|end|>" * i, "label": label}
        for i in range(copies)
        for text, label in pairs
    ]


@pytest.mark.plain_build
def test_a_classifier_has_the_accuracy_and_loss_of_transformers(classifiers, save, heads):
    record, wanted = heads["tickets"], [2, 1, 0]
    right = [LABELS[i] == label for i, label in zip(wanted, record["labels"], strict=True)]
    losses = [-math.log(row[i]) for i, row in zip(wanted, record["final"], strict=True)]
    for name, content in (
        ("tickets", labelled(["other", "billing", "bug"])),
        ("tickets", labelled(wanted)),
        ("tickets", as_csv(labelled(["2.0", "Billing ", "BUG"]))),
        ("stars", labelled([3, 2, 1])),
    ):
        (found,) = classifiers.json("eval", name, "--data", save(content))["versions"]
        assert [found["accuracy"], found["loss"]] == near([sum(right) / 3, sum(losses) / 3])
    assert "accuracy 66.7%" in classifiers("show", "tickets")


def test_a_text_with_several_labels_needs_them_all(classifiers, save, heads):
    wanted, final = [[1, 0], [1, 1], [0, 0]], heads["topics"]["final"]
    rows = [list(zip(*pair, strict=True)) for pair in zip(wanted, final, strict=True)]
    right = sum(all(flag == (p > 0.5) for flag, p in row) for row in rows)
    loss = -sum(math.log(p if flag else 1 - p) for row in rows for flag, p in row) / 6
    for labels in wanted, ["LABEL_0", ["LABEL_1", "LABEL_0"], []]:
        (found,) = classifiers.json("eval", "topics", "--data", save(labelled(labels)))["versions"]
        assert [found["accuracy"], found["loss"]] == near([right / 3, loss])


def test_a_classifier_is_promoted_on_its_accuracy(classifiers, save, heads):
    own = labelled(heads["tickets"]["labels"], 4)
    assert all(row["label"] != LABELS[1] for row in own)
    result = classifiers.run("--json", "promote", "tickets@2", "--if-better", save(own))
    (comparison,) = json.loads(result.stdout)["comparisons"]
    assert (result.returncode, comparison["difference"], comparison["verdict"]) == (1, -1, "worse")
    row = comparison["worst"][0]
    assert row["expected"] == row["before"]["output"] != row["after"]["output"]

    # Twelve rows that both get wrong don't show that they are within a point of each other.
    neither = save(labelled([LABELS[1]] * 3, 4))
    classifiers.refused("promote", "tickets@2", "--if-better", neither, "--margin", 0.01)
    swapped = [row | {"label": LABELS[2 - LABELS.index(row["label"])]} for row in own]
    command = ("promote", "tickets@2", "--if-better", save(swapped), "--share", 0.5)
    assert "is better than tickets@1: accuracy +1.0000" in classifiers(*command)


def test_what_has_no_accuracy_is_refused(classifiers, save):
    for names, rows, message in (
        (["tickets"], labelled(["bug", "bugs", 0]), "line 2: the label 'bugs' is neither"),
        (["tickets"], labelled([0, 1, 3]), "line 3: the label '3'"),
        (["stars"], labelled([1, 0, 2]), "line 2: the label '0' is not one of"),
        (["topics"], labelled([[0, 1], [1], []]), "line 2: a list of labels"),
        (["tickets"], DATA["texts"], "line 1: it has no label"),
        (["tickets"], COMPLETIONS, "line 1: a row for a classifier needs"),
        (["reward"], labelled([0, 1, 0]), "no labels"),
        (["last"], labelled([0, 1, 0]), "embeddings"),
        ([BASE, "tickets"], labelled([0, 1, 0]), "only one of"),
    ):
        assert message in classifiers.refused("eval", *names, "--data", save(rows))
