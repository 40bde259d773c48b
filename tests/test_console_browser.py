"""The console in headless Chromium, with hostile text in every field."""

import itertools
import re
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from lab.console import chromium, watching
from lab.console_data import ask, file_proposal, furnished
from lab.hub import PERSONAL_TOKEN, Hub
from sandboxd.console.pages import ROUTES
from tests.caller import Caller, eventually
from tests.test_workflow_local import BY_HAND, Author

pytestmark = pytest.mark.heavy

MARKUP = "\"'></title></textarea><img data-x src=x onerror=alert(1)>"
HOSTILE = f"{MARKUP}<script data-x>alert(2)</script>{{{{7*7}}}}\u202e{'W' * 50}"
# What would show that a text became markup, turned others round, or broke the layout.
DAMAGE = """() => ({
    elements: document.querySelectorAll("[data-x], [onerror], main img, main script").length,
    reordering: document.documentElement.outerHTML.includes("\u202e"),
    overflow: document.documentElement.scrollWidth > innerWidth,
    unnamed: [...document.querySelectorAll("input:not([type=hidden]), select, textarea, button, a")]
        .filter((each) => !(each.ariaLabel || each.labels?.length || each.textContent.trim())).length,
})"""
# The least ratio, as WCAG defines it, of a text's colour to a card's or the page's.
CONTRAST = """() => {
    const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((part) => ((part / 255 + .055) / 1.055) ** 2.4)
        .reduce((sum, part, index) => sum + part * [.2126, .7152, .0722][index], .05);
    const grounds = [document.body, document.querySelector(".card")].map((each) => light(getComputedStyle(each).backgroundColor));
    const inks = [...document.querySelectorAll("h1, p, a, th, td, b, .badge")].map((each) => light(getComputedStyle(each).color));
    return Math.min(...inks.flatMap((ink) => grounds.map((ground) => Math.max(ink / ground, ground / ink))));
}"""


@pytest.fixture(scope="module")
def served(_internet):
    # The machine's name keeps only its first 64 characters.
    with furnished(Path(tempfile.mkdtemp()), lambda text: HOSTILE + text, 0.2, **_internet.trust_variables()) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def author(served):
    author = Author(Caller(0, Path(tempfile.mkdtemp()), {"SANDBOXD_SOCKET": str(served.socket)}))
    keys = f"description: |\n  {MARKUP}\n{BY_HAND}tools: {{github: false}}\n"
    keys += "safe-outputs: {approval: true, threat-detection: false, create-issue: }"
    script = (
        'task=$(tail -1); [ "$task" != wait ] || sleep 600; safeoutputs create_issue --title Hi --body "Told: $task"'
    )
    author.workflow(keys, script)
    (author.root / ".github/workflows/<img data-x src=x>.md").write_text(f"---\n{BY_HAND}---\nGo.\n")
    return author


@pytest.fixture(scope="module")
def console(author, _internet):
    variables = {"GH_TOKEN": PERSONAL_TOKEN, "GITHUB_REPOSITORY": "acme/app", "SANDBOXD_WRITE_PAUSE": "0"}
    with watching(author.caller.popen("console", env=variables | _internet.trust_variables())) as console:
        yield console


@pytest.fixture
def hub(internet, tmp_path):
    internet.site("api.github.com", hub := Hub(tmp_path))
    return hub


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, console):
    """With a clock that the test can move on. It fails on a script's error, an alert, or a request elsewhere."""
    page, troubles = browser.new_context(base_url=f"{console.base}/").new_page(), []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda message: "Content Security" in message.text and troubles.append(message.text))
    page.on("dialog", lambda dialog: (dialog.type == "confirm" or troubles.append(dialog.message), dialog.accept()))
    page.on("request", lambda sent: sent.url.startswith(f"http://{console.address}/") or troubles.append(sent.url))
    page.clock.install()
    page.goto(console.url)
    yield page
    page.context.close()
    assert troubles == []


def tab_to(page, selector):
    """By the keyboard alone, and the focus must show."""
    for _ in range(100):
        page.keyboard.press("Tab")
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            assert page.evaluate("() => getComputedStyle(document.activeElement).outlineStyle") == "solid"
            return
    pytest.fail(f"the keyboard does not reach {selector}")


def enter(page, selector):
    tab_to(page, selector)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def comes_to_show(page, pattern):
    """With no reload."""

    def shows():
        page.clock.fast_forward(3000)
        page.wait_for_timeout(100)
        return re.search(pattern, page.inner_text("main"))

    return eventually(shows, 90)[0]


def test_hostile_text_stays_text_on_every_page(page, console, served, author):
    author.caller.output(
        'echo "$0" > "$(echo "$0" | tr -d /)"'.replace("$0", "$TEXT"), "--stage", f"--env=TEXT={HOSTILE}"
    )
    staged = author.caller.last_run()["id"]
    alerted = ask(served, "GET", "history/runs?show=alerts")["runs"][0]["id"]
    waiting, rejected = (file_proposal(served, title=HOSTILE, preview=HOSTILE, diff=HOSTILE) for _ in "12")
    console.post(f"/approvals/{rejected}/reject", {"reason": HOSTILE})
    launch = console.post("/start", {"workflow": "<img data-x src=x>", "task": HOSTILE}).headers["Location"]
    eventually(lambda: "rename the file" in console.get(launch).text, 60)
    paths = [path for method, path, _ in ROUTES if method == "GET" and "{" not in path]
    paths += [f"/runs/{alerted}", f"/runs/{staged}/changes", launch, "/approvals?state=settled"]
    paths += [f"/approvals/{each}" for each in (waiting, rejected, ask(served, "GET", "approvals")[-1]["id"])]
    paths += [f"/{name}?workflow={MARKUP}" for name in ("runs", "outcomes", "lessons")]

    widths = itertools.cycle([360, 1280])
    for path in paths:
        assert page.goto(f".{path}").status == 200, path
        typed = "() => [...document.querySelectorAll('input')].map((each) => each.value).join()"
        assert "<img data-x src=x" in page.inner_text("main") + page.evaluate(typed), path
        assert not any((damage := page.evaluate(DAMAGE)).values()), (path, damage)
        page.set_viewport_size({"width": next(widths), "height": 800})  # so each page is seen both wide and narrow
        assert not page.evaluate(DAMAGE)["overflow"], path


def test_the_cookie_does_not_reach_another_port(page):
    class Neighbour(BaseHTTPRequestHandler):
        def do_GET(self):
            cookies.append(self.headers["Cookie"])
            self.send_error(404)

    cookies = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        page.context.add_cookies([{"name": "usual", "value": "1", "domain": "127.0.0.1", "path": "/"}])
        page.context.new_page().goto(f"http://127.0.0.1:{server.server_port}/runs")
        server.shutdown()

    assert {*cookies} == {"usual=1"} and page.reload().status == 200


def test_the_policy_stops_a_script_even_if_markup_got_through(browser, console):
    def spoil(route):
        reply = console.get("/enclaves")
        body = reply.text.replace("</main>", "<script>document.title = 'ran'</script></main>")
        route.fulfill(body=body, headers={name: value for name, value in reply.headers.items() if name in kept})

    page, titles = browser.new_page(), []
    page.route("**/enclaves", spoil)
    for kept in (["Content-Type"], ["Content-Type", "Content-Security-Policy"]):  # noqa: B007
        page.goto(f"http://{console.address}/enclaves")
        titles.append(page.title())
    page.close()

    assert titles == ["ran", "Enclaves · sandboxd"]


def test_it_follows_the_systems_theme_until_told_otherwise_and_both_are_legible(page):
    def is_dark():
        assert page.evaluate(CONTRAST) >= 4.5
        return int(re.search(r"\d+", page.evaluate("() => getComputedStyle(document.body).backgroundColor"))[0]) < 50

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    tab_to(page, "#theme")
    page.keyboard.press("Enter")
    page.goto("./outcomes")
    assert not is_dark()


def test_a_run_appears_by_itself_and_the_keyboard_stops_it(page, author):
    with author.caller.running("echo started; sleep 654") as client:
        comes_to_show(page, "sleep 654")
        tab_to(page, ".skip")
        page.keyboard.press("Enter")
        enter(page, f"form[action$='/runs/{author.caller.last_run()['id']}/stop'] button")

        assert client.wait(30) != 0
    comes_to_show(page, "Stopped")


def test_the_keyboard_rejects_and_deletes(page, served):
    page.goto(f"./approvals/{(proposal := file_proposal(served))}")
    tab_to(page, "textarea")
    page.keyboard.type("Not now.")
    enter(page, "button.bad")

    decided = ask(served, "GET", f"approvals/{proposal}")["approval"]
    assert (decided["state"], decided["reason"]) == ("rejected", "Not now.")

    before = len(ask(served, "GET", "lessons"))
    page.goto("./lessons")
    tab_to(page, "summary")
    page.keyboard.press("Enter")
    enter(page, "button.bad")
    assert "The lesson is deleted" in page.inner_text("main") and len(ask(served, "GET", "lessons")) == before - 1


def test_the_keyboard_starts_a_workflow_and_approves_its_write(page, hub):
    task = "--help $(id) is not for a shell"
    page.goto("./start")
    tab_to(page, "[name=engine]")
    page.keyboard.type("gemini")
    enter(page, "main button")
    comes_to_show(page, "the engine gemini needs a key")
    assert "A preview" in page.inner_text("main")

    page.goto("./start")
    tab_to(page, "[name=task]")
    page.keyboard.insert_text(task)
    tab_to(page, "[name=apply]")
    page.keyboard.press("Space")
    enter(page, "main button")
    launch = page.url
    assert comes_to_show(page, "waiting up to|Succeeded|Failed") == "waiting up to", page.inner_text("pre")
    page.reload()
    assert "It may be waiting for you" in page.inner_text("main")

    enter(page, "nav a[href$='/approvals']")
    enter(page, "main td a")
    assert f"body: Told: {task}" in page.inner_text("pre") and hub.writes == []
    enter(page, "button.good")

    page.goto(launch)
    assert comes_to_show(page, "Succeeded|Failed") == "Succeeded", page.inner_text("pre")
    assert [each["body"].partition("\n")[0] for each in hub.app.issues] == [f"Told: {task}"]


def test_a_workflow_can_be_cancelled(page, console, hub):
    page.goto("." + console.post("/start", {"workflow": "try", "task": "wait"}).headers["Location"])

    enter(page, "main button")

    assert comes_to_show(page, "Succeeded|Failed|Cancelled") == "Cancelled"
