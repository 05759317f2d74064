"""Who gets an answer from ``spoolctl web``, and how the command starts."""

import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
from playwright.sync_api import expect

from harness import REPOSITORY
from page import Web
from receivers import daemon_with

VIEWS = "/", "/jobs", "/jobs/1", "/jobs/1/log", "/jobs/1/curves", "/jobs/1/actions/kill", "/usage", "/usage.csv"


def test_only_a_request_with_the_token_from_the_page_itself_is_answered(alice, bob):
    alice.when(alice.submit("--name", "secret-name", "--", "sleep", 600), state="running")
    with Web(alice) as web, Web(bob) as bobs:
        for path in VIEWS:
            assert web.ask(path).status == 200
            for header in (None, "Bearer ", f"Bearer {bobs.token}", f"Bearer {web.token[:-1]}", "Bearer é"):
                refused = web.ask(path, Authorization=header)
                assert refused.status == 403 and "secret-name" not in refused.text and "alice" not in refused.text
        assert web.ask("/jobs", Authorization=None, Cookie=f"token={web.token}").status == 403
        opened = web.ask(f"/jobs?token={web.token}", Authorization=None)
        assert "secret-name" in opened.text and web.token not in opened.text and "set-cookie" not in opened.headers

        for host in ("example.test", f"example.test:{web.port}", "127.0.0.1.example.test"):
            assert web.ask("/jobs", Host=host).status == 400
        for host in ("localhost:9000", "127.0.0.1:9000", "[::1]:9000"):  # the far end of ssh -L
            assert web.ask("/jobs", Host=host, Origin=f"http://{host}").status == 200

        kill = "/jobs/1/actions/kill"
        for origin in (bobs.origin, "http://example.test", "null"):
            assert web.ask(kill, "POST", Origin=origin).status == 403
        assert web.ask(f"{kill}?token={web.token}", "POST", Authorization=None).status == 403
        assert "belongs to alice" in bobs.ask(kill, "POST").text
        assert alice.status(1)["reason_code"] == "running"
        assert web.ask(kill, "POST", Origin=web.origin).status == 200
    assert alice.final(1)["state"] == "cancelled"


def test_it_listens_on_loopback_prints_the_tunnel_and_shows_its_token_to_nobody(alice):
    with Web(alice) as web:
        assert web.ask("/").status == 200
        process = psutil.Process(web.process.pid)
        assert process.uids().real == alice.uid
        listening = [each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
        assert listening == [("127.0.0.1", web.port)]
        assert len(web.token) >= 32 and web.token not in str([process.cmdline(), process.environ()])
        taken = alice.ctl("web", "--port", web.port, code=1).stderr
        assert f"cannot listen on port {web.port}: address already in use" in taken
        said = web.stop()
        assert f"ssh -N -L {web.port}:127.0.0.1:{web.port} alice@" in said and web.token not in said
    with Web(alice, "--port", web.port) as again:
        assert again.port == web.port and again.token != web.token


def test_browser_keeps_the_token_out_of_the_url_and_away_from_other_ports(browse, alice, bob):
    alice.submit("--name", "mine", "--hold", "--", "true")
    page = browse(alice, "/jobs?state=held")
    expect(page).to_have_url(f"{page.web.origin}/jobs?state=held")
    page.reload()
    expect(page.locator("#job-1")).to_contain_text("mine")
    page.goto(f"{page.web.origin}/jobs/1?token=wrong")  # a link from someone else does not lock the user out
    expect(page.locator("h1")).to_have_text("mine")

    with Web(bob) as bobs:
        other, sent = page.context.new_page(), []
        other.on("request", lambda request: sent.append(request))
        other.goto(f"{bobs.origin}/jobs")
        expect(other.locator("h1")).to_have_text("This page needs its token")
        other.get_by_label("Token").fill(bobs.token)
        other.keyboard.press("Enter")
        expect(other.locator("#job-1")).to_contain_text("private")
        assert page.web.token not in str([request.all_headers() for request in sent]) and not page.context.cookies()
        other.close()


def test_bad_urls_get_an_error_that_names_the_cause(alice):
    alice.final(alice.submit("--", "true"))
    causes = {
        "/jobs/7": (404, "There is no job 7"),
        "/jobs/train": (404, "is not a job&#39;s id"),
        "/nothing": (404, "There is no such page"),
        "/?span=3y": (400, "Span cannot be"),
        "/jobs?since=soon": (400, "is not a time"),
        "/jobs?state=runing": (400, "did you mean running?"),
        "/jobs?history=-1": (400, "is not between"),
        "/jobs/1/log?attempt=2": (400, "has no attempt 2"),
        "/jobs/1/log?stream=result": (400, "Stream cannot be"),
        "/jobs/1/runs": (400, "is not a sweep"),
        "/jobs/1/actions/kill": (400, "completed, so it cannot be killed"),
        "/usage?since=soon": (400, ">Since &#34;soon&#34; is not a time"),
    }
    with Web(alice) as web:
        for path, (status, cause) in causes.items():
            answer = web.ask(path)
            assert (answer.status, cause in answer.text) == (status, True), path


def test_without_the_extra_it_says_how_to_install_it(idle):
    for library in ("uvicorn", "starlette", "jinja2", "plotly"):
        code = f"import sys; sys.modules[{library!r}] = None; from spooler.cli import main; sys.exit(main())"
        said = idle.python("-c", code, "web", code=1).stderr
        assert library in said and "is not installed" in said and "[web]" in said


def test_daemon_that_lacks_the_pages_requests_is_refused_at_the_start(idle):
    idle.start(daemon_with("from spooler.daemon.control.handlers import HANDLERS, api; del HANDLERS[api.Search]"))
    assert "of an earlier release than the page needs; restart it" in idle.ctl("web", code=1, timeout=60).stderr


def test_wheel_has_every_file_of_the_page(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=REPOSITORY, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    files = [path for name in ("static", "templates") for path in Path(REPOSITORY, "spooler/web", name).iterdir()]
    assert {str(path.relative_to(REPOSITORY)) for path in files} <= set(zipfile.ZipFile(wheel).namelist())
