"""The five views in Chromium, as two users of a shared spool see them."""

import csv
import re

from playwright.sync_api import expect

from gpu_lab import until_sampled
from harness import until, write
from nvml import G
from page import Web

TRAIN = """
import sys
from spooler import current
lr = float(sys.argv[1])
for step in range(30):
    current.log_metrics(step=step, loss=float("nan") if lr > 5 and step > 9 else abs(lr - 0.3) + 1 / (step + 1))
if lr > 5:
    sys.exit("it diverged")
"""


def python_job(user, source, *options, arguments=()):
    with user.acting():
        write(user.home / "job.py", source)
    return user.submit(*options, "--", user.python, "job.py", *arguments)


def curves(page):
    """What Plotly has drawn in the first chart."""
    expect(page.locator(".chart .trace").first).to_be_attached()
    return page.evaluate("document.querySelector('.js-plotly-plot').data")


def column(page, heading):
    index = page.locator(".runs th").all_inner_texts().index(heading)
    return page.locator(f".runs td:nth-child({index + 1})")


def test_each_view_of_an_empty_spool_says_what_to_do(browse, alice):
    page = browse(alice)
    expect(page.locator("#nothing-ran")).to_contain_text("spoolctl submit --gpus 1")
    expect(page.locator("#gpu-2")).to_contain_text("free now")
    page.keyboard.press("2")
    expect(page.locator("#no-jobs")).to_contain_text("spoolctl submit")
    expect(page).to_have_url(f"{page.web.origin}/jobs")
    page.keyboard.press("3")
    expect(page.locator("#no-usage")).to_contain_text("No job ran")
    page.go_back()
    expect(page).to_have_title("Jobs · Spooler")


def test_timeline_shows_who_ran_who_runs_and_who_is_next_on_each_card(browse, server, alice, bob):
    server.configure(cpus=8, rest='[gpus]\nidle_after = "1s"').reload()
    server.ctl("pause", "--gpu", 2, "--reason", "its fan has failed")
    alice.final(alice.submit("--name", "warm-up", "--gpus", 1, "--", "true"))
    alice.submit("--name", "train", "--gpus", 1, "--time", "10m", "--", "sleep", 600)
    bob.submit("--name", "bobs-secret", "--gpus", 1, "--time", "5m", "--", "sleep", 600)
    alice.submit("--name", "next-up", "--gpus", 1, "--time", "9m", "--", "true")
    server.ctl("pause", "--at", "+20m", "--for", "5m", "--reason", "new disks")

    page = browse(alice, "/?span=1h")
    expect(page.locator("#gpu-0 .bar.ended")).to_have_attribute("aria-label", re.compile(r"Job 1 \(warm-up\) of alice"))
    expect(page.locator("#gpu-0 .bar.running")).to_have_attribute(
        "aria-label", re.compile(r"Job 2 \(train\).* ends by")
    )
    expect(page.locator("#gpu-1 .bar.running.idle")).to_have_attribute("aria-label", re.compile("Job 3 of bob"))
    expect(page.locator("#gpu-1 .outlook")).to_contain_text("booked but idle")
    expect(page.locator("#gpu-1 .bar.planned")).to_have_text("next-up")  # bob's limit comes first
    expect(page.locator("#gpu-2")).to_contain_text("paused: its fan has failed")
    expect(page.locator("#tiles")).to_contain_text("GPU 0 is free by")
    expect(page.locator("#notices")).to_contain_text("new disks")
    expect(page.locator("#notices")).to_contain_text(re.compile(r"from (\w+ \d+, )?\d\d:\d\d until"))
    expect(page.locator("#cpus polygon")).to_have_count(2)
    assert "bobs-secret" not in page.content()

    track = page.locator("#gpu-1 .track").bounding_box()
    for selector, minutes in ((".now", 0), ("#gpu-1 .bar.planned", 5), (".maintenance", 20)):
        at = (page.locator(selector).bounding_box()["x"] - track["x"]) / track["width"] * 90 - 60
        assert abs(at - minutes) < 1.5, selector
    page.locator("#gpu-1 .bar.planned").hover()
    expect(page.locator("#tip")).to_contain_text("likely to start")
    page.locator("#gpu-1 .bar.planned").click()
    expect(page.locator("h1")).to_have_text("next-up")
    expect(page.locator("#forecast")).to_contain_text("Likely to start")


def test_jobs_are_filtered_paged_and_private(browse, alice, bob):
    bob.final(bob.submit("--name", "fit-secret", "--", "sh", "-c", "echo secret-output; exit 3"))
    alice.final(alice.submit("--name", "fit-a", "--", "false"))
    for number in range(52):
        alice.drop(f"held-{number}.sh", "#SPOOL --hold\ntrue")
    until(lambda: sum(job["state"] == "held" for job in alice.jobs()) == 52)

    page = browse(alice, "/jobs")
    expect(page.locator("#waiting tbody tr")).to_have_count(50)
    expect(page.locator("#history .row-link")).to_have_text(["2 fit-a", "1 private"])
    expect(page.locator("#job-1 button")).to_have_count(0)
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#waiting .id")).to_have_text(["53", "54"])
    page.keyboard.press("/")
    page.keyboard.type("fit")
    expect(page.locator(".row-link")).to_have_text(["2 fit-a"])
    expect(page).to_have_url(f"{page.web.origin}/jobs?name=fit")
    expect(page.locator("#search")).to_be_focused()
    page.get_by_label("User").select_option("bob")
    expect(page.locator("#no-jobs")).to_contain_text("No job matches")
    page.locator("#clear").click()
    expect(page.locator("#search")).to_have_value("")
    page.get_by_label("State").select_option(label="Any failure")
    expect(page.locator(".row-link")).to_have_count(2)
    page.keyboard.press("Tab")
    page.locator("#open-1").click()
    expect(page.locator("#private")).to_contain_text("This job is bob's")
    assert all("secret" not in page.web.ask(f"/jobs/1{part}").text for part in ("", "/log", "/curves"))

    expect(browse(bob, "/jobs/1").get_by_role("log")).to_have_text("secret-output")


def test_admin_reads_and_kills_another_users_job(browse, server, alice):
    alice.submit("--name", "train", "--", "sh", "-c", "echo hello; sleep 600")
    page = browse(server.user("carol"), "/jobs/1")
    expect(page.get_by_role("log")).to_have_text("hello")
    page.locator("#kill-1").click()
    expect(page.locator("#question")).to_have_text("Kill job 1 (train) of alice?")
    page.locator("dialog .danger").click()
    assert alice.final(1)["locked_by"] == "carol"


def test_each_action_asks_first_and_then_changes_the_job(browse, alice):
    alice.when(alice.submit("--name", "big", "--cpus", 8, "--time", "1h", "--", "sleep", 600), state="running")
    alice.submit("--name", "small", "--", "sleep", 600)
    page = browse(alice, "/jobs")
    dialog = page.locator("dialog")

    def confirm(button, question, **fields):
        page.locator(button).click()
        expect(dialog.locator("h2")).to_have_text(question)
        for name, value in fields.items():
            dialog.locator(f"[name={name}]").fill(value)
        dialog.locator("button").last.click()

    expect(page.locator("#job-2")).to_contain_text(alice.status(2)["reason"])
    page.locator("#kill-1").focus()
    page.keyboard.press("Enter")
    expect(dialog).to_be_visible()
    page.keyboard.press("Enter")  # the safe answer has the focus
    expect(dialog).to_be_hidden()
    expect(page.locator("#kill-1")).to_be_focused()

    confirm("#hold-2", "Hold job 2 (small)?")
    expect(page.locator("#job-2 .state")).to_have_text("held")
    confirm("#release-2", "Release job 2 (small)?")
    expect(page.locator("#job-2 .state")).to_have_text("queued")
    confirm("#extend-1", "Extend job 1 (big)?", by="30")
    expect(dialog.locator(".answer")).to_contain_text("has no unit")
    dialog.locator("[name=by]").fill("30m")
    page.keyboard.press("Enter")
    expect(page.locator("#job-1")).to_contain_text("of 1h30m")
    assert alice.status(1)["reason_code"] == "running"
    confirm("#kill-1", "Kill job 1 (big)?")
    expect(page.locator("#history #job-1 .state")).to_have_text("cancelled")
    confirm("#retry-1", "Retry job 1 (big)?", time="3h")
    expect(page.locator("#toast")).to_contain_text("Job 1 (big) is queued again")
    assert (alice.status(1)["attempt"], alice.status(1)["request"]["time"]) == (2, 3 * 3600)


def test_retry_that_was_asked_of_an_earlier_attempt_is_refused(browse, alice):
    alice.final(alice.submit("--", "false"))
    page = browse(alice, "/jobs/1")
    page.locator("#retry-1").click()
    expect(page.locator("dialog")).to_contain_text("as attempt 2")
    alice.ctl("retry", 1)
    alice.when(1, attempt=2, state="failed")
    page.locator("dialog .primary").click()
    expect(page.locator("dialog .answer")).to_contain_text("has changed since you were asked")
    assert alice.status(1)["attempt"] == 2


def test_job_shows_its_use_curves_attempts_events_and_commit(browse, server, alice):
    commit = alice.shell(
        "git init -q -b main . && git -c user.name=a -c user.email=a@example.test commit -q --allow-empty -m first"
        " && git rev-parse HEAD"
    ).stdout.strip()
    source = """
import os, sys, time
from spooler import current
print(os.getpid(), flush=True)
if not os.path.exists("tried"):
    open("tried", "w").close()
    sys.exit("the first try fails")
for step, loss in enumerate([3, 2, float("nan"), float("inf"), 1]):
    current.log_metrics(step=step, loss=loss)
time.sleep(600)
"""
    alice.final(python_job(alice, source, "--name", "train", "--gpus", 1, "--mem", "1G", "--time", "2h"))
    alice.ctl("retry", 1)
    alice.when(1, attempt=2, state="running")
    (pid,) = until(lambda: (alice.folder(1) / "metrics.csv").exists() and alice.pids(1))
    server.driver.set(cards=[(16 * G, 0, 0)] * 3, processes=[(0, pid, 4 * G)], busy=[(0, 80)])
    until_sampled(server, 1, gpu_busy=0.8)

    page = browse(alice, "/jobs/1")
    tiles = ["of 2h", "CPUs busy", "of 1G", re.compile(r"80%\s+on GPU 0"), re.compile(r"4G\s+of 16G")]
    expect(page.locator(".tile")).to_contain_text(tiles)
    expect(page.locator("#fact-commit")).to_contain_text(f"{commit} on main with uncommitted changes")
    expect(page.locator("#events strong")).to_have_text(["Submitted", "Started", "Failed", "Retried", "Started"])
    expect(page.locator("#attempts .state")).to_have_text(["failed", "running"])
    expect(page.locator("figure")).to_contain_text("1 at step 4")
    expect(page.locator("figure")).to_contain_text("NaN at step 2")
    assert curves(page)[0]["y"] == [3, 2, None, None, 1]
    page.get_by_label("Log of attempt 1").click()
    expect(page.locator("#earlier-attempt")).to_have_text("Attempt 1 of 2")
    page.locator("#stream-stderr").click()
    expect(page.get_by_role("log")).to_have_text("the first try fails")


def test_sweep_has_progress_a_sortable_table_overlaid_curves_and_its_failures(browse, alice, bob):
    alice.final(python_job(alice, TRAIN, "--name", "grid", "--param", "lr=1,0.3,10,0.1", arguments=["{lr}"]))
    page = browse(alice, "/jobs/1")
    expect(page.locator("#progress")).to_contain_text("3 of 4 tasks completed")
    expect(page.locator("#failure-1\\.2")).to_contain_text("it diverged")
    assert [curve["name"] for curve in curves(page)] == ["1.0 lr=1", "1.1 lr=0.3", "1.2 lr=10", "1.3 lr=0.1"]
    page.get_by_role("link", name="loss", exact=True).click()
    expect(column(page, "lr")).to_have_text(["0.3", "0.1", "1", "10"])
    expect(column(page, "loss")).to_have_text(["0.03333", "0.2333", "0.7333", "nan"])
    page.keyboard.press("Enter")
    expect(column(page, "lr")).to_have_text(["1", "0.1", "0.3", "10"])
    page.reload()
    expect(page.locator("[aria-sort=descending]")).to_have_text("loss")

    page.locator("#retry-1").click()
    page.locator("dialog .primary").click()
    expect(page.locator(".runs th", has_text="attempt")).to_be_visible()
    expect(column(page, "attempt")).to_have_text(["1", "1", "1", "2"])

    bobs = browse(bob, "/jobs/1")
    expect(bobs.locator("#progress")).to_contain_text("3 of 4 tasks completed")
    assert "grid" not in bobs.locator("main").inner_text() and "lr" not in bobs.web.ask("/jobs/1/runs").text


def test_diverged_run_does_not_flatten_the_others_until_the_whole_range_is_asked_for(browse, alice):
    log = 'printf "step,loss\\n0,1\\n1,{last}\\n" > $SPOOL_JOB_DIR/metrics.csv'
    alice.final(alice.submit("--param", "last=0.2,0.5,9000", "--", "sh", "-c", log))
    page = browse(alice, "/jobs/1")
    top = "document.querySelector('.js-plotly-plot').layout.yaxis.range[1]"
    expect(page.locator(".off-scale")).to_contain_text("One run goes off the scale: 1.2 last=9000")
    assert curves(page)[2]["y"] == [1, 9000] and 1 < page.evaluate(top) < 1.1
    page.get_by_role("link", name="Show the whole range").click()
    until(lambda: page.evaluate(top) > 9000)
    page.get_by_label("Whole range").uncheck()
    until(lambda: page.evaluate(top) < 1.1)


def test_nothing_private_of_another_users_sweep_is_in_any_view_or_can_be_searched_for(alice, bob):
    options = "--name", "secret-name", "--gpus", 1, "--param", "secret_key=secret-a,secret-b", "--env", "A=secret-env"
    script = "echo secret-out {secret_key}; printf 'step,secret\\n0,1\\n' > $SPOOL_JOB_DIR/metrics.csv"
    bob.final(bob.submit(*options, "--", "sh", "-c", f"{script}; echo secret-error >&2; false"))
    bob.when(
        bob.submit(*options, "--array", "%1", "--time", "1h", "--", "sh", "-c", f"{script}; sleep 600"), state="running"
    )
    bob.submit("--name", "secret-later", "--after", 2, "--", "echo", "secret-word")
    bob.run("secret-drop.toml", "secret_option = 1")
    parts = "", "/log", "/curves", "/runs?sort=secret_key&mean=secret_key", "/actions/kill", "/actions/retry"
    paths = [f"/jobs/{job}{part}" for job in ("1", "1.0", "2", "2.0", "2.1", "3", "4") for part in parts]
    paths += ["/", "/jobs", "/jobs?user=bob", "/usage?by=name", "/usage.csv?by=name"]
    with Web(alice) as web, Web(bob) as bobs:
        for path in paths:
            assert "secret" not in web.ask(path).text.replace("=secret_key", ""), path
        for name in ("secret", "s*", "[!x]*-*"):
            assert "No job matches" in web.ask(f"/jobs?name={name}").text
            assert "secret-name" in bobs.ask(f"/jobs?name={name}").text


def test_results_of_functions_are_unpickled_in_another_process(browse, alice):
    source = """
import os, spooler

def loaded(x):
    return {"square": x * x, "parent": os.getppid()}

class Result:
    def __init__(self, x):
        self.x = x
    def __reduce__(self):
        return loaded, (self.x,)

def make(x, seed):
    return Result(x + seed)

spooler.Spool().sweep(make, x=[2, 4], seed=[0, 2])
"""
    alice.final(python_job(alice, source))
    alice.final(2)
    page = browse(alice, "/jobs/2")
    expect(page.locator(".runs tbody tr")).to_have_count(4)
    expect(column(page, "square")).to_have_text(["4", "16", "16", "36"])
    expect(column(page, "parent")).to_have_text([str(page.web.process.pid)] * 4)
    page.get_by_label("Average over an input").select_option("seed")
    expect(page.locator(".runs tbody tr")).to_have_count(2)
    expect(column(page, "square")).to_contain_text(["10 ±8.5", "26 ±14"])


def test_usage_has_everyones_totals_only_ones_own_names_and_the_reports_csv(browse, alice, bob):
    alice.final(alice.submit("--name", "=SUM(A1)", "--gpus", 1, "--", "sleep", 0.2))
    bob.final(bob.submit("--name", "bobs-secret", "--cpus", 2, "--", "false"))
    page = browse(alice, "/usage")
    expect(page.locator(".usage .user")).to_have_text(["alice", "bob"])
    expect(page.locator(".usage .outcomes")).to_have_text(["1 completed", "1 failed"])
    expect(page.locator("#tiles")).to_contain_text("never started are not counted")
    assert [bars["name"] for bars in curves(page)] == ["alice"]  # of GPU-hours
    page.get_by_role("link", name="By name").click()
    expect(page.locator(".usage .text")).to_have_text(["=SUM(A1)", "private"])
    with page.expect_download() as started:
        page.get_by_role("link", name="Download CSV").click()
    ours = list(csv.DictReader(started.value.path().read_text().splitlines()))
    theirs = list(csv.DictReader(alice.ctl("report", "--by", "name", "--csv").stdout.splitlines()))
    assert [row | {"since": 0, "until": 0} for row in ours] == [row | {"since": 0, "until": 0} for row in theirs]
    assert len(ours) == 2 and not ours[0]["name"].startswith("=")
    page.get_by_role("link", name="Last month").click()
    expect(page.locator("#no-usage")).to_be_visible()


def test_names_logs_and_metric_names_stay_text(browse, alice):
    tag = "<img src=x onerror=alert(1)>"
    source = rf"""
import sys
from spooler import current
current.log_metrics(**{{{tag!r}: 1, "{{{{ 7 * 7 }}}}": 2}})
sys.stdout.buffer.write(b"{tag}\n\x1b[31m<b>red</b>\x1b[0m plain\n10%\r50%\r100%\r\nbad \xff\x00 byte\n")
sys.stdout.buffer.write(b"\x1b]8;;javascript:alert(1)\x07link\x1b]8;;\x07\nab\x08c\n")
"""
    options = "--name", tag, "--gpus", 1, "--param", "x=<b>bold&amp;,%{y}"
    alice.final(python_job(alice, source, *options, arguments=["{x}"]))
    page = browse(alice, "/jobs/1")
    expect(page.locator("h1")).to_have_text(tag)
    expect(page.locator("figcaption strong")).to_have_text([tag, "{{ 7 * 7 }}"])
    curves(page)
    for number, label in enumerate(["1.0 x=<b>bold&amp;", "1.1 x=%{y}"]):
        hover = (
            f"Plotly.Fx.hover(document.querySelector('.js-plotly-plot'), [{{curveNumber: {number}, pointNumber: 0}}])"
        )
        until(
            lambda hover=hover, label=label: (
                page.evaluate(hover) or label in page.locator(".chart").first.text_content()
            )
        )
    page.locator(".runs .row-link").first.click()
    lines = [tag, "<b>red</b> plain", "100%", "bad \ufffd\\x00 byte", "link", "ac"]
    expect(page.locator("[role=log] > div")).to_have_text(lines)
    expect(page.locator("[role=log] .ansi-1")).to_have_text("<b>red</b>")
    for path in ("/", "/jobs", "/jobs/1", "/jobs/1.0", "/jobs/1/runs", "/jobs/1/actions/retry", "/usage?by=name"):
        text = page.web.ask(path).text
        assert "&lt;img src=x" in text and "<img src=x" not in text, path


def test_no_view_is_wider_than_a_phone_and_the_theme_can_be_switched(browse, alice):
    name = "a-long-name-" * 6
    alice.final(python_job(alice, TRAIN, "--name", name, "--gpus", 1, "--param", "lr=1,10", arguments=["{lr}"]))
    page = browse(alice)
    page.set_viewport_size({"width": 360, "height": 740})
    for path, last in {
        "/": ".bar",
        "/jobs": "#job-1",
        "/jobs/1": ".runs",
        "/jobs/1.1": "figure",
        "/usage": "td",
    }.items():
        page.goto(page.web.at(path))
        expect(page.locator(last).first).to_be_attached()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path

    ground = page.locator("html")
    expect(ground).to_have_css("background-color", light := "rgb(245, 246, 248)")
    page.emulate_media(color_scheme="dark")
    expect(ground).not_to_have_css("background-color", light)
    page.locator("#theme").click()
    page.reload()
    expect(ground).to_have_css("background-color", light)
