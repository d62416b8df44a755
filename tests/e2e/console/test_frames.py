"""What `loractl top` shows and sends, given a daemon whose every answer is known."""

import re
import signal
import termios
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import screen as keys
from tests.support.daemon import ROOT
from tests.support.loractl import run_loractl
from tests.support.mocks.scripted_daemon import (
    MEMORY_GIB,
    MIB,
    NOW_MS,
    ScriptedDaemon,
    adapter,
    device,
)
from tests.support.screen import DOWN, END, ENTER, ESCAPE, HOME, TAB, UP, Screen, pasted

SIZES = [(250, 70), (100, 30), (80, 24), (60, 16)]
MODES = {"colour": {}, "no-colour": {"NO_COLOR": "1"}, "ascii": {"LC_ALL": "C"}}
VIEWS = ["Overview", "Adapters", "Requests", "Swaps", "Events"]
USE_COLOURS = ["blue", "white", "green", "magenta", "cyan", "default"]

# For each view, what it shows from which width on. A space stands for any number of them.
CONTENT = {
    "Overview": {
        60: ["41 running, 7 waiting", "adapter, disk→host 5 380 ms", "disk loading 62% 0 5"],
        80: [
            "disk→host 1 0.8 19.0 412",
            "host→device 0 0.0 - -",
            "device hits 91% evictions 6.1/s",
            "room in the step 2 21.0 ms",
            "Adapters 5: device 2, host 1, disk 2",
        ],
        100: [
            "NAME VER RANK MiB TIER STATE RUN WAIT▼ REQ/s SWAP ms",
            "legal/contracts 7 64 320 disk loading 62% 0 5 0.4 -",
            "support/triage 12 16 80.0 device pinned 14 2 28.5",
            "P99 TREND",
            "host 78/96 GiB",
            "first token p99 184 ms",
        ],
        250: ["Tokens/s last 60 s", "max 3,410", "up 3 h 12 min"],
    },
    "Adapters": {
        60: ["> legal/contracts 7", "disk ! failed 0", "1-5 of 5"],
        80: ["52 min ago"],
        100: ["acme/sql", "Why legal/contracts", "About legal/contracts.", "p preload it"],
    },
    "Requests": {
        60: ["7 waiting, 41 running", "wait: disk→host 62%", "(base)", "prefill 2,048/6,100"],
        80: ["8702abcd globex (base) 2.0 s", " 163 ", "acme legal/contracts@7 380 ms"],
        100: ["8841abcd acme legal/contracts@7 380 ms 6,100 0 "],
    },
    "Swaps": {
        60: ["48 in 60 s", "p50 19.0 ms p99 412 ms", "p50 - p99 -", "disk→host loading 62%"],
        80: ["to 32.0 ms 32", "to 256 ms 1"],
        100: ["poetry/haiku@1 disk→host done - - 412 ms 20 s ago"],
    },
    "Events": {60: ["Events, following", "sql@2 Pinned sql@2"], 80: ["14:02:29 change sql@2"]},
}
EVERYWHERE = ["lorad Meta-Llama-3-8B", "3,410 tok/s", "live 14:02:31", "! 1 adapter failed"]
LEGEND = ["weights 15.0", "workspace 2.0", "adapters 24.1", "KV 22.4", "cached 5.0", "free 3.5"]


@pytest.fixture
def daemon():
    with ScriptedDaemon() as scripted:
        yield scripted


@pytest.fixture
def top(daemon):
    with ExitStack() as running:

        def start(*flags, size=(100, 30), **environment):
            screen = running.enter_context(Screen(daemon.socket, *size, *flags, **environment))
            screen.wait_for("tok/s", "q quit")
            screen.wait_for_no("Asking the daemon")
            return screen

        yield start


def wait_for_words(screen, *texts):
    def all_there():
        words = re.sub(" +", " ", screen.text)
        return all(text in words for text in texts)

    screen.wait_until(all_there, texts)


def selected(screen):
    return next((line.split()[2] for line in screen.lines if line[2] == ">"), None)


def wait_for_selection(screen, name):
    screen.wait_until(lambda: selected(screen) == name, f"{name} to be selected")


def wait_for_rounds(screen, daemon, count=2):
    """By then the console has seen the daemon's present state, and drawn it."""
    start = len(daemon.gets)
    screen.wait_until(
        lambda: [route for route, _ in daemon.gets[start:]].count("status") >= count, "a refresh"
    )


def borders_hold(screen):
    bottom = screen.emulator.lines - (4 if screen.emulator.lines >= 30 else 3)
    sides = [screen.cells(y)[0].data + screen.cells(y)[-1].data for y in range(2, bottom + 1)]
    return (
        sides[0] in ("┌┐", "++")
        and sides[-1] in ("└┘", "++")
        and all(pair in ("││", "├┤", "||", "++") for pair in sides[1:-1])
    )


def check_bar(screen, mode):
    glyphs = "WwAKc." if mode == "ascii" else "█▚▓▒░·"
    bar = [cell for cell in screen.cells(3) if cell.data in glyphs]
    assert len(bar) == screen.emulator.columns - 4 - (screen.emulator.lines < 30)
    assert [cell.data for cell in bar] == sorted((cell.data for cell in bar), key=glyphs.index)
    for glyph, size, colour in zip(glyphs, MEMORY_GIB.values(), USE_COLOURS, strict=True):
        cells = [cell for cell in bar if cell.data == glyph]
        assert abs(len(cells) - len(bar) * size / 72) <= 1
        assert {cell.fg for cell in cells} == {"default" if mode == "no-colour" else colour}


def check_attributes(screen, mode, view):
    cells = [cell for y in range(screen.emulator.lines) for cell in screen.cells(y)]
    assert {cell.bg for cell in cells} == {"default"}
    assert screen.cell_of(f"{view}]").reverse
    if mode == "no-colour":
        assert not any(cell.fg != "default" or cell.italics or cell.underscore for cell in cells)
    else:
        assert screen.cell_of("1 adapter failed").fg == "red"
        if view in ("Requests", "Swaps"):
            assert screen.cell_of("62%").fg == "brown"
    assert screen.written.isascii() == (mode == "ascii")


# ---- Frames


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", SIZES, ids=lambda size: f"{size[0]}x{size[1]}")
def test_every_view_shows_the_daemons_figures(top, size, mode):
    screen = top(size=size, **MODES[mode])
    for number, view in enumerate(VIEWS, 1):
        screen.press(str(number))
        texts = [text for width, some in CONTENT[view].items() if width <= size[0] for text in some]
        texts += [f"[{number} {view}]", "adapter ceiling 27.5", "? help", *EVERYWHERE, *LEGEND]
        if mode == "ascii":
            texts = [text.translate(str.maketrans("→▼", ">v")) for text in texts]
        wait_for_words(screen, *texts)
        screen.wait_until(lambda: borders_hold(screen), "whole borders")
        check_bar(screen, mode)
        check_attributes(screen, mode, view)
        if size[0] < 100:
            assert not any(word in screen.text for word in ("TREND", "RANK", "REQ/s", "Why"))


def test_a_trend_has_gaps_where_there_were_no_samples(top):
    screen = top()
    screen.wait_until(lambda: re.search("412  ▁+ +▁+[▂-▅]+▆+ │", screen.text), "the trend")


def test_a_young_daemons_swap_rate_is_over_its_uptime(daemon, top):
    daemon.status["started_ms"] = NOW_MS - 12_000
    wait_for_words(top(), "up 12 s", "disk→host 1 4.0 19.0")


def test_each_device_has_a_bar_and_the_selected_one_the_legend(daemon, top):
    daemon.status["devices"].append(device("cuda:1"))
    daemon.status["devices"][1]["memory"]["weights"] //= 2
    screen = top()
    screen.wait_for(">cuda:0  █", " cuda:1  █", "weights 15.0")
    screen.press("d")
    screen.wait_for(" cuda:0  █", ">cuda:1  █", "weights 7.5")
    screen.wait_for_no("weights 15.0")


def test_an_empty_catalog_says_how_to_add_one(daemon, top):
    daemon.adapters.clear()
    top().wait_for("Press a to add one")


def test_an_import_shows_its_progress_and_can_be_cancelled(daemon, top):
    job = {"id": "import-7", "name": "finance/qa", "source": "acme/qa", "state": "running"}
    job |= {"stage": "download", "done_bytes": 120 * MIB, "total_bytes": 160 * MIB}
    daemon.imports.append(job | {"started_ms": NOW_MS - 6000})
    screen = top()
    wait_for_words(screen, "Adding finance/qa from acme/qa download", "75% 120/160 MiB 2 s left")
    screen.press("xy")
    screen.wait_for("Cancelled the import of finance/qa")
    assert daemon.posts == [("cancel", {"id": "import-7"})]


def test_the_help_names_every_key_of_the_manual(top):
    screen = top()
    screen.press("?")
    screen.wait_for("quit from anywhere")
    manual = (ROOT / "docs/console.md").read_text()
    table = manual.split("## Keys")[1].split("##")[0]
    documented = set(re.findall("`([^`]+)`", "".join(re.findall(r"(?m)^\|[^|]*", table))))
    shown = {key for line in screen.lines[3:25] for key in line[2:11].split()}
    assert shown == documented


# ---- Text stays text

HOSTILE = "a\x1b]2;owned\x07\n%n%s\u202e\x9b"
ESCAPED = r"a\x1b]2;owned\x07\x0a%n%s\u{202e}\u{9b}"


def test_control_characters_are_shown_and_actions_send_the_original(daemon, top):
    daemon.adapters[:] = [adapter(HOSTILE)]
    daemon.status["model"] = daemon.status["devices"][0]["description"] = HOSTILE
    daemon.requests[0] |= {"client": HOSTILE, "adapter": HOSTILE}
    daemon.swaps["loading"][0]["subject"] = HOSTILE
    daemon.add_event("failure", HOSTILE, HOSTILE)
    daemon.refusal = f"no {HOSTILE}"
    screen = top(size=(250, 70))
    for number, view in enumerate(VIEWS, 1):
        screen.press(str(number))
        screen.wait_for(f"{view}]")
        screen.wait_until(lambda: any(ESCAPED in line for line in screen.lines[7:-4]), "escapes")
        screen.wait_until(lambda: borders_hold(screen), "whole borders")
    screen.press("2")
    screen.wait_for(f"> {ESCAPED}")
    screen.press("p")
    screen.wait_for(f"Preloading {ESCAPED}: refused", f"no {ESCAPED}")
    assert daemon.posts == [("preload", {"names": [HOSTILE]})]
    assert screen.emulator.title == ""
    assert b"\x1b]2;" not in screen.written


@pytest.mark.parametrize("width", [80, 81])
def test_a_long_name_loses_its_middle_and_keeps_its_characters_whole(daemon, top, width):
    name = "法律" * 30 + "e\u0301nd"
    daemon.adapters[:] = [adapter(name)]
    screen = top(size=(width, 24))
    screen.wait_until(lambda: re.search("法律+.*….*[法律]énd", screen.text), "the shortened name")
    x, y = screen.find("TIER")
    assert "".join(cell.data for cell in screen.cells(y + 1)[x : x + 4]) == "disk"
    screen.press(DOWN, ENTER)
    screen.wait_until(
        lambda: name.replace("e\u0301", "é") in re.sub("[│ \n]", "", screen.text), name
    )
    screen.wait_until(lambda: borders_hold(screen), "whole borders")


def test_details_list_a_versions_evaluations(daemon, top):
    summary = {"file": "test.csv", "data": "5e" * 32, "rows": 1200, "loss": 0.25, "valid_json": 0.5}
    daemon.adapters[:] = [adapter("sql", 2, evaluations=[summary])]
    screen = top()
    screen.wait_for("sql")
    screen.press(DOWN, ENTER)
    wait_for_words(screen, "Evaluated @2 on test.csv (5e5e5e5e, 1,200 rows): loss 0.2500", "50.0%")


def test_ascii_spells_out_other_characters(daemon, top):
    daemon.adapters[:] = [adapter("café")]
    screen = top("--ascii")
    screen.wait_for(r"caf\u{e9}")
    screen.press("/\udcff")
    screen.wait_for(r"/\xff")
    assert screen.written.isascii()


def test_a_narrow_ascii_legend_sets_its_letters_off_from_their_words(top):
    screen = top("--ascii", size=(80, 24), NO_COLOR="1")
    screen.wait_for("Wweights")
    assert screen.cell_of("Wweights").reverse
    assert not screen.cell_of("weights").reverse


def test_pasted_text_goes_only_into_fields(daemon, top):
    screen = top()
    screen.press(DOWN, pasted("peyq\n"), "e", pasted("y"))
    screen.wait_for("Evict legal/contracts")
    screen.press("na", pasted("my/name\n"), TAB, pasted("org/repo\n"))
    wait_for_words(screen, "Name my/name", "Source org/repo")
    assert daemon.posts == []


# ---- Selection, filter and sort


def test_the_order_holds_after_a_move_and_the_selection_follows_its_row(daemon, top):
    screen = top()
    screen.press(DOWN, DOWN)
    wait_for_selection(screen, "support/triage")
    line = screen.find("> support")[1]
    daemon.adapters[4]["waiting"] = 99
    for _ in range(2):
        screen.press(UP, DOWN)
        wait_for_rounds(screen, daemon, 1)
    screen.wait_for(" 99 ")
    assert screen.find(" 99 ")[1] == line + 3
    screen.wait_until(lambda: " 99 " in screen.lines[line - 1], "the new order")
    screen.wait_until(lambda: "> support" in screen.lines[line + 1], "the selection to follow")
    screen.press("Py")
    screen.wait_for("Unpinned support/triage")
    assert daemon.posts == [("unpin", {"names": ["support/triage"]})]


def test_a_selection_that_disappears_is_not_replaced(daemon, top):
    screen = top()
    screen.press(DOWN)
    wait_for_selection(screen, "legal/contracts")
    del daemon.adapters[0]
    screen.wait_for("legal/contracts is no longer listed")
    screen.press("p")
    screen.wait_for("Select a row first")
    assert selected(screen) is None
    assert daemon.posts == []


def test_a_dialog_keeps_its_target_while_the_rows_change(daemon, top):
    screen = top()
    screen.press("3", "/8841")
    wait_for_selection(screen, "8841abcd")
    screen.press(ENTER, "x")
    screen.wait_for("From acme for legal/contracts@7", "The load continues for 1 other request.")
    first = daemon.requests.pop(0)
    screen.wait_for("no longer listed")
    screen.press("y")
    screen.wait_for("Cancelled request 8841abcd")
    assert daemon.posts == [("cancel", {"id": first["id"]})]


def test_ten_thousand_adapters_are_paged_and_filtered_by_the_daemon(daemon, top):
    daemon.adapters[:] = [adapter(f"team-{i % 100:02}/{i:04}") for i in range(10_000)]
    screen = top()
    screen.press("2")
    screen.wait_for("1-15 of 10,000", "> team-00/0000")
    screen.press(END)
    screen.wait_for("9,986-10,000 of 10,000", "> team-99/9999")
    screen.press(keys.PAGE_UP * 4)
    screen.wait_for("> team-99/3999")
    screen.press("/TEAM-42 /7")
    screen.wait_for("/TEAM-42 /7: 10 matches", "> team-42/7042")
    screen.press(ENTER, "1")
    screen.wait_for("[1 Overview]", "1-10 of 10,000")
    screen.press("2")
    screen.wait_for("10 matches")
    screen.press(ESCAPE)
    screen.wait_for("1-15 of 10,000")
    assert max(int(query["limit"]) for route, query in daemon.gets if route == "adapters") <= 45


def test_requests_are_filtered_and_sorted(top):
    screen = top()
    screen.press("3/client:ACME")
    screen.wait_for("2 matches")
    screen.press("\x15", ENTER, "s", HOME, DOWN * 3, ENTER)
    screen.wait_for("AGE▼", "> 8702abcd")
    screen.press("S")
    screen.wait_for("AGE▲", "> 8859abcd")


def test_the_mouse_picks_tabs_rows_headings_hints_and_buttons(daemon, top):
    screen = top()
    screen.click("2 Adapters")
    screen.wait_for("NAME▲", "acme/tutor/algebra", "e evict")  # Columns move until rows have come.
    screen.click("MiB")
    screen.wait_for("MiB▼", "> legal/contracts")
    screen.press(keys.WHEEL_DOWN)
    wait_for_selection(screen, "sql")
    screen.press(keys.WHEEL_UP, keys.WHEEL_UP, keys.WHEEL_UP)
    wait_for_selection(screen, "legal/contracts")
    screen.click("tutor/algebra")
    wait_for_selection(screen, "tutor/algebra")
    screen.click("e evict")
    screen.click("y Evict")
    screen.wait_for("Evicted tutor/algebra")
    assert daemon.posts == [("evict", {"names": ["tutor/algebra"], "to": "disk"})]
    assert b"\x1b[?1000h" in screen.written
    assert b"\x1b[?1000h" not in top("--no-mouse").written


def test_events_follow_the_newest_until_scrolled(daemon, top):
    for number in range(40):
        daemon.add_event("load", "sql@2", f"Event {number}.")
    screen = top()
    screen.press("5")
    screen.wait_for("Event 39.")
    screen.press(UP)
    screen.wait_for("End follows")
    daemon.add_event("load", "sql@2", "The latest.")
    screen.wait_for("of 42")
    assert "The latest." not in screen.text
    screen.press(END)
    screen.wait_for("The latest.", "following")


def test_a_frozen_display_stays_as_it_is(daemon, top):
    screen = top()
    screen.press("z")
    screen.wait_for("FROZEN 14:02:31")
    daemon.status["requests"]["running"] = 77
    daemon.adapters[0]["name"] = "renamed"
    wait_for_rounds(screen, daemon, 3)
    assert "77 running" not in screen.text
    assert "renamed" not in screen.text
    screen.press("z")
    screen.wait_for("77 running", "renamed", "live")


# ---- Dialogs


def test_the_fraction_dialog_moves_the_tick_and_previews_the_effect(daemon, top):
    screen = top()
    before = screen.lines[4].index("┴")
    screen.press("f7y")
    screen.wait_for("Type a number from 0 to 1.")
    screen.press(keys.BACKSPACE, ".4", keys.LEFT * 2)
    screen.wait_for("0.50 to 0.30 evicts about 97 idle adapters, 7.6 GiB.", "ceiling 16.5 (0.30)")
    assert abs(before - screen.lines[4].index("┴") - 96 * 0.2 * 55 / 72) <= 1
    assert daemon.posts == []


def test_a_refusal_stays_until_the_next_key(daemon, top):
    daemon.refusal = "there is no room " * 10 + "so unpin one"
    screen = top(size=(60, 16))
    screen.press(DOWN, "p")
    screen.wait_for("refused", "one")
    wait_for_rounds(screen, daemon)
    assert screen.cell_of("refused").fg == "red"
    screen.press(ESCAPE)
    screen.wait_for_no("no room")


def test_marks_outlast_a_refusal_but_not_a_success(daemon, top):
    daemon.refusal = "there is no room"
    screen = top()
    screen.wait_for("legal/contracts")
    screen.press(DOWN, "  py")
    screen.wait_for("refused")
    screen.press(ESCAPE)
    screen.wait_for_no("refused")
    screen.wait_for("2 marked")
    daemon.refusal = None
    screen.press("py")
    screen.wait_for("Preloaded 2 adapters")
    screen.wait_for_no("2 marked")


@pytest.mark.parametrize(("key", "title"), [("3", "[3 Requests]"), ("a", "Add an adapter")])
def test_a_notice_does_not_follow_into_another_view_or_a_dialog(top, key, title):
    screen = top()
    screen.press("v")
    screen.wait_for("Select a row first")
    screen.press(key)
    screen.wait_for(title, "┘")
    while screen.read(0.1):
        pass
    assert "Select a row first" not in screen.text


def test_a_tier_that_matches_nothing_gets_the_tiers_named(top):
    screen = top()
    screen.press("/tier:bogus")
    screen.wait_for("0 matches", "The tiers are device, host and disk.")


def test_typing_and_the_selection_survive_resizes(daemon, top):
    screen = top()
    screen.press(DOWN, DOWN, "ahalf")
    wait_for_words(screen, "Name half")
    screen.resize(59, 16)
    screen.wait_for("needs 60x16")
    screen.press("xyz", ENTER)
    wait_for_rounds(screen, daemon)
    for size in SIZES:
        screen.resize(*size)
        screen.wait_until(lambda: borders_hold(screen), "whole borders")
        wait_for_words(screen, "Name half ", "[ Enter Add ]")
    screen.press(ESCAPE)
    wait_for_selection(screen, "support/triage")
    screen.resize(20, 5)
    screen.wait_for("60x16")
    screen.press("q")
    assert screen.wait_for_exit() == 0


# ---- A lost daemon


def test_a_silent_daemon_dims_the_frame_and_never_holds_the_keyboard(daemon, top):
    screen = top()
    screen.press(DOWN, "b")
    screen.wait_for("Roll back legal/contracts from version 7 to 6?")
    daemon.awake.clear()
    screen.wait_for("STALE 2 s, retrying", "Nothing was sent")
    screen.wait_for_no("Roll back")
    assert screen.cell_of("support/triage").italics
    assert screen.cell_of("█").fg == "default"
    screen.press("y", DOWN, "p")
    screen.wait_for("> support/triage", "Actions are off")
    daemon.awake.set()
    screen.wait_for("live 14:02:31")
    assert daemon.posts == []


def test_an_unanswered_action_is_never_sent_again(daemon, top):
    daemon.hangs_up = True
    screen = top()
    daemon.awake.clear()
    screen.press(DOWN, "p")
    screen.wait_for("Preloading legal/contracts…")
    daemon.awake.set()
    screen.wait_for("Preloading legal/contracts: outcome unknown")
    wait_for_rounds(screen, daemon)
    assert len(daemon.posts) == 1


def test_without_a_daemon_it_names_the_socket(tmp_path):
    with Screen(tmp_path / "none.sock", 200, 30) as screen:
        assert screen.wait_for_exit() == 3
        assert str(tmp_path / "none.sock") in screen.text


# ---- The terminal


def is_restored(screen):
    def is_last(off, on):
        return screen.written.rfind(off) > screen.written.rfind(on)

    return (
        termios.tcgetattr(screen.theirs) == screen.modes_before
        and not screen.emulator.cursor.hidden
        and is_last(b"\x1b[?1000l", b"\x1b[?1000h")
        and is_last(b"\x1b[?2004l", b"\x1b[?2004h")
    )


@pytest.mark.parametrize("ending", ["q", "a" + keys.CTRL_C, signal.SIGTERM, signal.SIGHUP])
def test_the_terminal_is_restored_however_it_ends(top, ending):
    screen = top()
    assert not is_restored(screen)
    if isinstance(ending, str):
        screen.press(ending)
    else:
        screen.process.send_signal(ending)
    assert screen.wait_for_exit() == (0 if isinstance(ending, str) else -ending)
    assert is_restored(screen)


def test_the_terminal_is_restored_while_it_is_suspended(top):
    screen = top()
    screen.press("\x1a")
    state = Path(f"/proc/{screen.process.pid}/stat")
    screen.wait_until(lambda: state.read_text().split()[2] == "T", "it to stop")
    screen.wait_until(lambda: is_restored(screen), "the terminal to be restored")
    screen.emulator.reset()
    screen.process.send_signal(signal.SIGCONT)
    screen.wait_for("legal/contracts", "q quit")
    assert not is_restored(screen)


@pytest.mark.parametrize("name", ["dumb", "no-such-terminal"])
def test_an_unusable_terminal_is_told_what_to_run_instead(daemon, name):
    with Screen(daemon.socket, 200, 30, TERM=name) as screen:
        assert screen.wait_for_exit() == 2
        assert "loractl --json status" in screen.text


def test_a_pipe_is_told_what_to_run_instead(daemon):
    result = run_loractl("--socket", daemon.socket, "top")
    assert result.returncode == 2
    assert "loractl --json status" in result.stderr
