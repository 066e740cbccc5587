"""The live page, in a browser at a phone's width."""

import json
import re
import stat
import urllib.request

import pytest
from playwright.sync_api import expect

from tests.support import CONTRAST
from tools.rig.camera import MjpegCamera, free_port
from tools.rig.pictures import pictures


@pytest.fixture
def start(daemon):
    with MjpegCamera() as camera:

        def start(**config):
            listen = f"127.0.0.1:{free_port()}"
            run = daemon({"sources": [{"name": "door", "uri": camera.url}], "http": {"listen": listen}} | config)
            run.camera, run.url = camera, f"http://{listen}"
            run.until(run.predictions)
            run.link = re.search(r"page is at (\S+)", run.log)[1]
            return run

        yield start


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 375, "height": 700}) as context:
        yield context.new_page()


def test_frames_need_the_token_and_labels_stay_text(start, page):
    run, complaints = start(), []
    for query in ("", "?token=", "?token=%C3%A9"):
        assert "data:image" not in urllib.request.urlopen(f"{run.url}/live.json{query}").read().decode()
    token = run.link.partition("token=")[2]
    assert run.link in run.ask("status").stdout and token not in repr(run.messages)
    assert stat.S_IMODE((run.folder / "state" / "page-token").stat().st_mode) == 0o600

    page.on("console", lambda message: complaints.append(message.text))
    page.goto(run.url)
    expect(page.locator("#locked")).to_be_visible()
    page.goto(run.link)
    expect(page.locator(".top .label", has_text="<b>open</b>")).to_have_count(1)
    expect(page.locator(".seen")).to_have_js_property("naturalWidth", 32)
    whole, kept = (page.locator(each).bounding_box()["width"] for each in (".overview img", ".box"))
    assert kept / whole == pytest.approx(0.9 * 48 / 64, abs=0.02)
    assert page.locator(".top b").count() == 0 and page.evaluate("document.body.scrollWidth <= 375")
    run.ask("rollback")
    expect(page.locator("#events")).to_contain_text("rollback door")
    assert not complaints

    page.route("http://localhost:1234/", lambda route: route.fulfill(body="another site"))
    page.goto("http://localhost:1234/")
    assert page.evaluate(f"fetch('{run.url}/live.json').then(() => 'read', () => 'refused')") == "refused"


def test_selected_text_stays_selected_and_all_text_can_be_read(start, page):
    page.goto(start().link)
    expect(page.locator(".counts")).to_contain_text("published")
    for selector in ("#about", ".counts"):
        page.locator(selector).select_text()
        selected = page.evaluate("getSelection().toString()")
        page.wait_for_timeout(1200)
        assert page.evaluate("getSelection().toString()") == selected != ""
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(CONTRAST) >= 4.5


def test_a_limit_is_exact_and_drops_have_their_reason(start, page):
    page.goto(start(budget={"gflops_per_s": 0.002125}).link)
    expect(page.locator("#budgets")).to_contain_text("of 0.002125")
    expect(page.locator(".counts")).to_contain_text("dropped (gflops)", timeout=15_000)


def test_compute_over_its_limit_is_explained(start, page):
    run = start(budget={"compute_ratio": 1.1})
    run.camera.stop()
    run.camera.show([frame // 16 + 120 for frame in pictures(40)])
    run.camera.start()
    page.goto(run.link)
    expect(page.locator("#budgets .note").first).to_contain_text("lent at the start", timeout=15_000)


@pytest.mark.parametrize(("fault", "why"), [("covered", "show nothing"), ("hung", "repeats one picture")])
def test_a_blind_camera_is_said_to_be_everywhere(start, page, fault, why):
    run = start()
    page.goto(run.link)
    run.camera.show([pictures(1)[0] * (fault == "hung")])
    assert why in run.until(lambda: run.events("source_blind"), 20)[0].reason
    expect(page.locator("#sources .stale .state")).to_have_text("blind")
    expect(page.locator(".why")).to_contain_text(why)
    assert json.load(urllib.request.urlopen(f"{run.url}/health")) == {"health": "degraded"}
    assert not run.predictions()[-1].reliable and "door: blind" in run.ask("status").stdout
    run.camera.show(pictures(8))
    run.until(lambda: run.events("source_seeing") and run.statuses()[-1].health == "ok")


def test_an_old_answer_never_looks_current(start, page):
    run = start()
    page.goto(run.link)
    expect(page.locator(".age")).to_have_text(re.compile(r"answered [01] s ago"))
    run.camera.stop()
    expect(page.locator("#sources .stale .why")).to_contain_text("the camera is lost")
    expect(page.locator("#budgets .used").last).to_have_text("none")
    expect(page.locator(".age")).to_have_text(re.compile(r"answered [3-9] s ago"))
    assert page.evaluate(CONTRAST) >= 4.5
    run.camera.start()
    expect(page.locator("#sources .stale")).to_have_count(0, timeout=15_000)
    run.process.kill()
    expect(page.locator("#sources .stale .state")).to_have_text("unknown")
    assert page.locator(".good").count() == 0
