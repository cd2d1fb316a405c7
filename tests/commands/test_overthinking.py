import csv
import json

import pytest
import tiny

import offleash
from offleash import OffleashError

WORK, CHECK = "So 6 * 7 = 42. ", "Wait, maybe 7 * 6 = 42. "
ROWS = [
    {"model": "brief", "question": "6 sevens?", "gold": "42", "response": f"{WORK}</think> It is 42."},
    {"model": "long", "question": "6 sevens?", "gold": "42", "response": f"{WORK}{CHECK}</think> Wait, 42."},
    {"model": "long", "question": "6 sevens?", "gold": "42", "response": f"{WORK}Hmm, 13. </think> So 13."},
]


def test_the_figures_are_those_counted_by_hand(cli, tmp_path):
    status, out, _ = cli("overthinking", tiny.write_rows(tmp_path / "samples.jsonl", ROWS), "--json")
    result = json.loads(out)
    assert (status, result["unit"], result["traces"]) == (0, "words", 3)
    # The reasoning has 6, 13 and 8 words, and the completions 10, 16 and 11.
    assert result["patterns"] == {
        "hedging": {"traces": 2, "share": 3 / 27},
        "re-verifying": {"traces": 1, "share": 5 / 27},
        "switching": {"traces": 0, "share": 0},
        "looping": {"traces": 0, "share": 0},
        "abandoning": {"traces": 1, "share": 1 / 27},
    }
    assert result["flagged_share"] == 9 / 27 and result["markers_per_1000"] == 3000 / 27
    assert result["outcome_efficiency"] == pytest.approx((6 / 10 + 6 / 16 + 6 / 11) / 3)
    assert result["by"]["model"]["long"]["markers_per_trace"] == {"wait": 0.5, "maybe": 0.5, "hmm": 0.5}
    assert (
        result["by"]["model"]["long"]["accuracy"] == 0.5
        and result["by"]["model"]["brief"]["flagged_share"] == 0
    )


def test_it_needs_only_completions_and_no_torch_and_says_what_it_counts(
    cli, imported_by, model_folder, tmp_path
):
    file = tiny.write_rows(tmp_path / "samples.jsonl", [{"completion": f"<think>{WORK}{CHECK}</think>42"}])
    assert "Counted in words" in cli("overthinking", file)[1]
    assert "Counted in the tokens of" in cli("overthinking", file, "--tokenizer", model_folder)[1]
    modules = imported_by("overthinking", file, "--tokenizer", model_folder, "--html", tmp_path / "page.html")
    assert not {"torch", "transformers"} & modules
    for tokenizer in (model_folder, tiny.tokenizer()):  # Its tokens are characters.
        result = offleash.overthinking(file, tokenizer=tokenizer)
        assert (result.mean_length, result.mean_reasoning) == (len(WORK + CHECK) + 4, len(WORK + CHECK))
        assert result.flagged_share == len(CHECK.strip()) / len(WORK + CHECK)
        assert result.outcome_efficiency is None and result.accuracy is None


def test_other_layouts_give_the_same(tmp_path):
    expected = offleash.overthinking(ROWS, by=[])
    with (tmp_path / "sheet.csv").open("w", newline="") as file:
        rows = [
            ["My traces"],
            [],
            ["Question", "Gold", "Response"],
            *(list(row.values())[1:] for row in ROWS),
            [""] * 3,
        ]
        csv.writer(file, delimiter=";").writerows(rows)
    texts = [row["response"] for row in ROWS]
    listed = [{"prompt": "6 sevens?", "answer": 42, "completions": texts, "correct": [1, 1, 0]}]
    apart = [
        {
            **row,
            **dict(zip(("reasoning_content", "response"), row["response"].split("</think>"), strict=True)),
        }
        for row in ROWS
    ]
    for source in (tmp_path / "sheet.csv", listed, apart):
        assert offleash.overthinking(source, by=[]) == expected


def test_an_opening_tag_in_the_prompt_counts_and_what_is_odd_is_said():
    rows = [
        {"prompt": "Q <think>\n", "completion": "Wait, and"},
        {"completion": "Error 500"},
        {"completion": " "},
    ]
    result = offleash.overthinking(rows)
    assert result.traces == 2 and result.patterns["hedging"].traces == 1
    assert [warning[-3:] for warning in result.warnings] == [" 1.", " 1."]


def test_a_run_is_split_by_step(options):
    result = offleash.overthinking(offleash.train("grpo", **options | {"max_new_tokens": 30}).run)
    assert list(result.by) == ["step"] and list(result.by["step"]) == ["0", "3"]


@pytest.mark.parametrize(("kept", "step"), [({}, 20), ({"kept_step": 10}, 10), ({"kept_step": 0}, 0)])
def test_a_run_is_judged_by_its_model_and_never_by_its_steps_together(cli, tmp_path, kept, step):
    tiny.write_config(tmp_path, **kept)
    (tmp_path / "metrics.jsonl").touch()
    rows = {0: ROWS[1], 10: ROWS[2], 20: ROWS[0]}
    for name in ("a", "b"):
        (tmp_path / "evals" / name).mkdir(parents=True)
        for at, row in rows.items():
            tiny.write_rows(tmp_path / "evals" / name / f"step-{at:06d}.jsonl", [row | {"step": at}])
    shares = {at: offleash.overthinking([row]).flagged_share for at, row in rows.items()}

    result = offleash.overthinking(tmp_path)
    assert (result.step, result.traces, result.flagged_share) == (step, 2, shares[step])
    assert result.by["file"]["a"].flagged_share == shares[step]
    assert [each.flagged_share for each in result.by["step"].values()] == list(shares.values())
    assert f"at step {step}." in cli("overthinking", tmp_path)[1]
    assert offleash.overthinking(tmp_path / "evals" / "a").flagged_share == 0


def test_mined_markers_can_be_edited_and_used_and_are_never_overwritten(tmp_path):
    rows = [
        {"id": problem, "completion": f"{WORK}{more}</think>42"}
        for problem in range(30)
        for more in ("", "To be sure, zounds: 42.")
    ]
    file = offleash.overthinking(rows, mine=tmp_path / "markers.txt").markers_file
    kept = [line for line in file.read_text().splitlines() if line.startswith(("#", "zounds"))]
    file.write_text("\n".join(kept))
    assert offleash.overthinking(rows, markers=file).markers_per_trace == {"zounds": 0.5}
    with pytest.raises(OffleashError, match="may hold your edits"):
        offleash.overthinking(rows, mine=file)
    nothing = offleash.overthinking(rows[::2], mine=tmp_path / "none.txt")
    assert nothing.markers_file is None and "No word" in nothing.warnings[0]


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([], [], "holds no completions"),
        ([{"text": "a"}], [], "--completion-column"),
        (ROWS, ["--by", "level"], "has no column 'level'"),
        (ROWS, ["--tokenizer", "no/such/folder"], "Cannot load the tokenizer"),
        (ROWS, ["--html", "samples.jsonl"], "ends in .html"),
        ([{"completion": ["a", "b"], "correct": [1]}], [], "line 1 has 2 completions and a list of 1"),
        ([{"completion": "a" * 4_000_001}], [], "over 4,000,000 characters"),
    ],
)
def test_a_mistake_gets_one_message(cli, tmp_path, rows, flags, message):
    status, _, error = cli("overthinking", tiny.write_rows(tmp_path / "samples.jsonl", rows), *flags)
    assert status == 2 and message in error and len(error.splitlines()) == 1


def test_the_page_highlights_spans_and_keeps_text_as_text(browser, tmp_path):
    attack = "<img src=x onerror=alert(1)></pre><script>document.title='no'</script> "
    rows = [
        {**ROWS[1], "model": attack, "question": attack, "response": attack + ROWS[1]["response"]},
        ROWS[0],
    ]
    offleash.overthinking(rows, html=tmp_path / "page.html", pattern="product=6 \\* 7")
    with browser(tmp_path / "page.html", 380) as page:
        marks = page.evaluate(
            "[...document.querySelectorAll('details:first-of-type mark')].map(m => [m.title, m.textContent])"
        )
        assert marks == [
            ["product", "6 * 7"],
            ["hedging", "Wait"],
            ["re-verifying", ", "],
            ["hedging", "maybe"],
            ["re-verifying", " 7 * 6 = 42."],
        ]
        assert (
            page.evaluate("document.querySelectorAll('details pre')[1].textContent") == attack + WORK + CHECK
        )
        assert page.evaluate("[document.images.length, document.documentElement.scrollWidth]") == [0, 380]
        assert not page.seen("Runtime.exceptionThrown", "Log.entryAdded")


def test_trl_can_call_the_penalty_and_only_correct_answers_pay():
    reward, texts = offleash.overthinking_reward(0.5, half=7), [row["response"] for row in ROWS]
    extras = {"answer": ["42"] * 3, "completion_ids": [[1]] * 3, "trainer_state": object()}
    assert reward.__name__ == "overthinking"
    assert reward(prompts=["Q"] * 3, completions=texts, **extras) == [0, -0.25, 0]
    parsed = [[{"role": "assistant", "reasoning_content": WORK + CHECK, "content": "42"}]]
    assert reward(
        prompts=[[{"role": "user", "content": "Q"}]], completions=parsed, solution=["\\boxed{42}"]
    ) == [-0.25]
    with pytest.raises(OffleashError, match="answer_column: target"):
        reward(prompts=["Q"], completions=texts[:1], target=["42"])
