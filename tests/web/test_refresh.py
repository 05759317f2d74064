"""The page updates by itself, keeps its place while it does, and says when it cannot."""

import re
import signal

from playwright.sync_api import expect

from harness import until, write
from page import Web

STEPS = """
import itertools, os, time
from spooler import current
for batch in itertools.count():
    print("\\n".join(f"line {batch * 100 + number}" for number in range(100)), flush=True)
    for step in range(batch * 10, batch * 10 + 10):
        current.log_metrics(step=step, loss=1 / (step + 1))
    while not os.path.exists(f"go-{batch + 1}"):
        time.sleep(0.02)
"""
SELECT = "element => getSelection().selectAllChildren(element)"


def test_list_keeps_scroll_focus_selection_typing_and_an_open_dialog(browse, alice):
    for number in range(30):
        alice.drop(f"held-{number:02}.sh", "#SPOOL --hold\ntrue")
    until(lambda: sum(job["state"] == "held" for job in alice.jobs()) == 30)
    page = browse(alice, "/jobs")
    page.locator("#since").evaluate("input => input.value = 'yester'")
    page.locator("#open-20").focus()
    page.keyboard.press("j")
    page.locator("#job-22 .name").evaluate(SELECT)
    page.locator("#open-21").focus()
    page.evaluate("scrollTo(0, 700)")
    selected, place = page.evaluate("getSelection().toString()"), page.locator("#job-21").bounding_box()

    alice.ctl("release", 2)
    expect(page.locator("#history #job-2")).to_be_attached()
    expect(page.locator("#open-21")).to_be_focused()
    expect(page.locator("#since")).to_have_value("yester")
    assert page.evaluate("getSelection().toString()") == selected != ""
    assert abs(page.locator("#job-21").bounding_box()["y"] - place["y"]) <= 1

    alice.ctl("release", 21)
    expect(page.locator("#history #open-21")).to_be_focused()
    page.locator("#retry-2").click()
    page.get_by_label("Time limit").fill("2")
    alice.ctl("release", 3)
    expect(page.locator("#history #job-3")).to_be_attached()
    expect(page.get_by_label("Time limit")).to_be_focused()
    expect(page.get_by_label("Time limit")).to_have_value("2")


def test_log_follows_until_it_is_scrolled_and_a_chart_keeps_its_zoom(browse, alice):
    with alice.acting():
        write(alice.home / "job.py", STEPS)
    alice.submit("--", alice.python, "job.py")
    page = browse(alice, "/jobs/1")
    log, plot = page.get_by_role("log"), page.locator(".js-plotly-plot")
    expect(log.get_by_text("line 99", exact=True)).to_be_in_viewport()
    (alice.home / "go-1").touch()
    expect(log.get_by_text("line 199", exact=True)).to_be_in_viewport()

    log.evaluate("log => log.scrollTop = 100")
    expect(page.locator("figcaption")).to_contain_text("at step 19")
    until(lambda: plot.evaluate("plot => plot.data[0].x.length") == 20)
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    page.mouse.move(box["x"] + 200, box["y"] + 40)
    page.mouse.down()
    page.mouse.move(box["x"] + 500, box["y"] + 200, steps=4)
    page.mouse.up()
    until(lambda: not plot.evaluate("plot => plot.layout.xaxis.autorange"))
    zoom = plot.evaluate("plot => plot.layout.xaxis.range")

    for batch in range(2, 8):
        (alice.home / f"go-{batch}").touch()
    expect(log).to_contain_text("line 799")
    until(lambda: plot.evaluate("plot => plot.data[0].x.length") == 80)
    assert plot.evaluate("plot => plot.layout.xaxis.range") == zoom
    assert log.evaluate("log => [log.scrollTop, log.firstChild.textContent]") == [100, "line 0"]

    page.get_by_role("link", name="Follow").click()
    expect(log.locator("div")).to_have_count(500)  # so it does not grow without end
    expect(log.get_by_text("line 799", exact=True)).to_be_in_viewport()


def test_pages_of_a_long_log_have_each_line_once_and_say_what_was_rotated_away(server, alice):
    def lines_through(web, link, job, first):
        pages, url = [], f"/jobs/{job}/log{first}"
        while url:
            text = web.ask(url).text
            pages.append([int(number) for number in re.findall(r'<div id="at-\d+">(\d+)<', text)])
            found = re.search(rf'id="{link}" href="/jobs/{job}(.*?)"', text)
            url = found and f"/jobs/{job}/log{found[1].replace('&amp;', '&')}"
            assert len(pages) < 20
        return pages

    alice.final(alice.submit("--", "seq", 2600))
    server.configure(cpus=8, limits='output = "1M"').reload()
    alice.final(alice.submit("--", "sh", "-c", "for n in 1 2 3 4 5 6; do seq 200000; sleep 0.3; done; echo last"))
    with Web(alice) as web:
        forward, backward = lines_through(web, "log-later", 1, "?from=0"), lines_through(web, "log-earlier", 1, "")
        for pages in (forward, backward[::-1]):
            assert [line for page in pages for line in page] == list(range(1, 2601))
        assert ">last<" in web.ask("/jobs/2/log").text
        for query in ("from=0", "to=100"):
            start = web.ask(f"/jobs/2/log?{query}").text
            assert "were rotated away" in start and 'id="at-' in start and 'id="log-earlier"' not in start


def test_page_says_that_the_daemon_or_the_command_is_down_and_recovers(browse, server, alice, bob):
    alice.when(alice.submit("--name", "train", "--gpus", 1, "--", "sh", "-c", "echo hello; sleep 600"), state="running")
    bob.submit("--hold", "--", "true")
    until(lambda: alice.on_disk(alice.status(1))["state"] == "running")
    page = browse(alice)
    expect(page.locator(".bar.running")).to_be_attached()
    server.crash()
    expect(page.locator("#outage")).to_contain_text("The daemon is down")
    expect(page.locator(".stale .bar.running")).to_be_attached()
    page.keyboard.press("3")
    expect(page.locator("h1")).to_have_text("This view needs the daemon")
    page.keyboard.press("2")
    expect(page.locator(".row-link")).to_have_text(["1 train"])
    page.locator("#open-1").click()
    expect(page.get_by_role("log")).to_have_text("hello")
    expect(page.locator("#kill-1")).to_have_count(0)

    server.start()
    expect(page.locator("#outage")).to_have_text("")
    expect(page.locator("#kill-1")).to_be_visible()
    server.daemon.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#outage")).to_contain_text("does not answer")
    finally:
        server.daemon.send_signal(signal.SIGCONT)
    expect(page.locator("#outage")).to_have_text("")

    page.web.stop()
    expect(page.locator("#lost")).to_be_visible()
    with Web(alice, "--port", page.web.port):
        expect(page.locator("h1")).to_have_text("That token is not this page's")
        expect(page.locator("#lost")).to_be_hidden()
        page.close()


def test_plotly_is_fetched_ahead_and_once_and_no_view_waits_for_it(browse, alice):
    script = "printf 'step,loss\\n0,1\\n' > $SPOOL_JOB_DIR/metrics.csv; echo {x}"
    alice.final(alice.submit("--param", "x=1,2", "--", "sh", "-c", script))
    sent = "performance.getEntriesByType('resource').filter(e => /plotly/.test(e.name)).map(e => e.transferSize)"
    page = browse(alice, "/jobs")
    assert until(lambda: page.evaluate(sent))[0] > 0 and page.evaluate("typeof Plotly") == "undefined"
    other = browse(alice, "/jobs/1")
    expect(other.locator(".chart .trace").first).to_be_attached()
    assert set(other.evaluate(sent)) == {0}

    page.route("**/plotly.min.js", lambda route: None)  # it never comes
    page.goto(page.web.at("/usage"))
    page.get_by_role("link", name="By name").click()
    expect(page.locator("body")).not_to_have_class("loading")
    page.keyboard.press("2")
    page.locator("#open-1").click()
    expect(page.locator(".runs .state")).to_have_text(["completed"] * 2)
    alice.ctl("retry", "1.0")
    expect(page.locator(".runs th", has_text="attempt")).to_be_visible()
    expect(page.locator(".chart")).to_be_empty()


def test_hidden_tab_asks_for_nothing(browse, alice):
    hide = "value => { Object.defineProperty(document, 'hidden', { value, configurable: true }) }"
    page = browse(alice, "/jobs")
    page.clock.install()
    page.reload()
    expect(page.locator("#no-jobs")).to_be_visible()
    page.evaluate(hide, True)
    page.evaluate("const real = fetch; window.asked = 0; window.fetch = (...all) => (asked++, real(...all)); null")
    page.clock.run_for("01:00")
    assert page.evaluate("asked") == 0
    alice.submit("--hold", "--", "true")
    page.evaluate(hide, False)
    expect(page.locator("#job-1")).to_be_visible()
