import re

import pytest
import tiny
import worlds

import offleash
from offleash import OffleashError
from offleash.reports.charts import Series, line_chart

MARKUP = (
    '</script><script>window.ran = 1</script><img src="missing.png" onerror="window.ran = 1"><b>&amp;<!--'
)


@pytest.fixture
def run(options):
    """Return a real run in which every completion and prompt is markup and one problem was gained."""
    folder = offleash.train("grpo", **options | {"eval_limit": 6}).run
    for file in (folder / "rollouts.jsonl", *folder.glob("evals/*/*")):
        rows = [row | {"completion": MARKUP, "prompt": MARKUP + row["prompt"]} for row in tiny.rows(file)]
        for row in rows[:2]:
            row["correct"] = row["step"] > 0
        tiny.write_rows(file, rows)
    return folder


@pytest.mark.parametrize(
    ("width", "scheme", "paper"), [(1200, "light", "rgb(255, 255, 255)"), (360, "dark", "rgb(20, 23, 28)")]
)
def test_in_a_browser(browser, run, width, scheme, paper):
    path = offleash.report(run).report
    with browser(path, width, scheme) as page:
        sections = page.evaluate("[...document.querySelectorAll('section')].map(each => each.id)")
        assert sections == [
            "verdict",
            "replies",
            "learning",
            "pass_at_k",
            "support",
            "entropy",
            "rollouts",
            "settings",
        ]
        drawn = page.evaluate(
            "[...document.querySelectorAll('svg')]"
            ".map(svg => [svg.clientWidth, svg.querySelector('.dot, .bubble').getBBox().width])"
        )
        assert len(drawn) == 11 and all(chart > 250 and mark > 0 for chart, mark in drawn)
        for place in ("#groups .rollout pre", "#support details pre:last-of-type"):
            assert page.evaluate(f"document.querySelector('{place}').textContent") == MARKUP
        assert page.evaluate("[window.ran, document.images.length]") == [None, 0]
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == paper
        assert page.evaluate("document.documentElement.scrollWidth") <= width

        page.evaluate(
            "for (const [id, value] of [['source', 'training'], ['step', '2']])"
            "{ byId(id).value = value; byId(id).dispatchEvent(new Event('change')) }"
        )
        page.evaluate("byId('problems').lastChild.click()")
        last = [row for row in tiny.rows(run / "rollouts.jsonl") if row["step"] == 2][-4:]
        assert page.evaluate("byId('problems').children.length") == 3
        assert page.evaluate("document.querySelector('#groups .prompt').textContent") == last[0]["prompt"]
        assert page.evaluate("[...document.querySelectorAll('.rollout b')].map(b => b.textContent)") == [
            row["outcome"] for row in last
        ]

        assert page.seen("Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded") == []
        assert {event["request"]["url"] for event in page.seen("Network.requestWillBeSent")} - {"data:,"} == {
            path.as_uri()
        }


def test_a_line_is_drawn_where_its_axes_say():
    svg = line_chart("", [Series("", "", [(0, 0.0), (5, 0.2), (10, 1.0)])]).svg
    ticks = {
        label: (float(x), float(y))
        for x, y, label in re.findall(r'<text x="([\d.]+)" y="([\d.]+)"[^>]*>([\d.]+)<', svg)
    }
    dots = [(float(x), float(y)) for x, y in re.findall(r'cx="([\d.]+)" cy="([\d.]+)"', svg)]
    assert dots[1] == pytest.approx(((ticks["4"][0] + ticks["6"][0]) / 2, ticks["0.2"][1] - 4), abs=0.1)


def test_a_run_in_progress_and_one_cut_off_mid_line(options):
    pages = []
    result = offleash.train(
        "grpo",
        **options,
        eval_every=2,
        callbacks=[lambda _: pages.append(offleash.report(options["out"]).report.read_text())],
    )
    assert "No verdict" in pages[0] and "1 of 3 steps so far" in pages[0]
    assert "judged at step 2" in pages[2] and "judged at step 3" in result.report.read_text()
    for log in ("metrics.jsonl", "rollouts.jsonl"):
        with (result.run / log).open("a") as file:
            file.write('{"step": 4, "rew')
    assert result.audit and offleash.report(result.run).audit == result.audit


def test_it_stays_under_10_mb_however_long_the_run(run):
    metrics, rollout = tiny.rows(run / "metrics.jsonl")[0], tiny.rows(run / "rollouts.jsonl")[0]
    tiny.write_rows(run / "metrics.jsonl", (metrics | {"step": step} for step in range(1, 20_000)))
    tiny.write_rows(
        run / "rollouts.jsonl",
        (rollout | {"step": step, "completion": "<" * 9000} for step in range(1, 3000)),
    )
    for step, file in zip((0, 3), sorted(run.glob("evals/*/*")), strict=True):
        long = {"step": step, "prompt": "'" * 9000, "completion": "'" * 9000}
        tiny.write_rows(
            file, (rollout | long | {"id": str(n), "correct": n % 2 == bool(step)} for n in range(1000))
        )
    page = offleash.report(run).report
    assert page.stat().st_size < 10_000_000
    steps = [int(step) for step in re.findall(r'"source":"training","step":(\d+)', page.read_text())]
    assert min(steps) < 300 and max(steps) > 2700


def test_pages_of_an_audit_and_of_an_evaluation(browser, options, tmp_path):
    offleash.audit(
        worlds.samples([0, 1, 900, 0], 1000),
        worlds.samples([5, 0, 1000, 0], 1000),
        html=tmp_path / "audit.html",
    )
    offleash.evaluate(
        model=options["model"],
        task="arithmetic",
        limit=2,
        max_new_tokens=3,
        out=tmp_path / "a.jsonl",
        html=tmp_path / "eval.html",
    )
    for name, charts in (("audit.html", 2), ("eval.html", 1)):
        with browser(tmp_path / name) as page:
            assert page.evaluate("document.querySelectorAll('svg').length") == charts
            assert page.seen("Runtime.exceptionThrown", "Log.entryAdded") == []


def test_a_folder_that_is_no_run(tmp_path):
    with pytest.raises(OffleashError, match="not a run folder"):
        offleash.report(tmp_path)
