"""The usual names of columns, and the known layouts that give columns other meanings."""

import re
from dataclasses import dataclass

from offleash.records.columns import Columns

# Names in one tier are equally likely, so two of them that differ need a flag. An earlier tier wins.
PROMPT_NAMES = (("prompt",), ("question", "problem"), ("messages",), ("query", "instruction"), ("input",))
RARER_PROMPT_NAMES = (
    ("conversations", "conversation"),
    ("question_content", "question_text", "question_stem", "problem_statement", "problem_description"),
)
VERL_GOLD = "reward_model.ground_truth"
ANSWER_NAMES = (
    (VERL_GOLD,),
    (
        "answer",
        "ground_truth",
        "gold",
        "gts",
        "final_answer",
        "gold_answer",
        "expected_answer",
        "correct_answer",
    ),
    ("target", "label", "reference"),
    ("solution",),
)
# These name the gold only in a file that has options.
CHOICE_NAMES = (
    ("answer_key", "correct_option", "correct_choice", "answer_letter"),
    ("answer_index", "answer_idx", "correct_index", "gold_index"),
    ("correct",),
)
DEMONSTRATION_NAMES = tuple(
    (name,) for name in ("demonstration", "completion", "response", "solution", "output", "answer")
)
COMPLETION_NAMES = (
    ("completion", "completions"),
    ("response", "responses"),
    ("output", "outputs", "generation", "generations", "model_output"),
    ("prediction", "predictions"),
)

# These hold whole conversations. In any other column, a last assistant message is the start of a reply.
CONVERSATION_NAMES = ("messages", "conversations", "conversation")
SYSTEM_NAMES = ("system", "system_prompt", "system_message", "system_instruction")
HISTORY_NAMES = ("history", "chat_history", "conversation_history")
BEFORE_NAMES = (
    "instruction",
    "background",
    "context",
    "contexts",
    "passage",
    "passages",
    "paragraph",
    "article",
    "document",
    "documents",
    "premise",
    "body",
    "table_title",
    "table",
)
AFTER_NAMES = ("input", "hypothesis")
# These are prompts in some files, so next to another prompt column they may only reword it.
RIVAL_NAMES = ("instruction", "input")
TOOL_NAMES = ("tools", "functions")
# These name the gold only where they hold tool calls. Beside a completion, the last two may be the model's own.
CALL_NAMES = ("answers", "expected_tool_calls", "tool_calls", "function_call")
STARTER_CODE_NAMES = ("starter_code",)
OPTION_NAMES = (
    "choices",
    "options",
    "answer_choices",
    "answer_options",
    "multiple_choice_targets",
    "mc_options",
    "mc_choices",
)

# These match plain names, which have no spaces or underscores.
OPTION_COLUMN = re.compile(r"(?P<stem>|option|choice|op|answer|ending|sol)(?P<label>[a-j]|\d{1,2})")
DISTRACTOR_COLUMN = re.compile(r"(?:(?:incorrect|wrong)(?:answer|option|choice)|distractor)s?\d*")
MEDIA_COLUMN = re.compile(
    r"(?:decoded|question|input)?(?:image|img|picture|photo|audio|video)s?(?:\d+|(?:url|path|file|filename)s?|bytes|base64)?"
)


@dataclass(frozen=True)
class KnownLayout:
    """Says only what the usual column names do not. If several match, the earliest wins."""

    name: str
    marks: tuple[str, ...]
    """A file that has all these columns is in this layout."""
    prompt: str | None = None
    joined: tuple[str, ...] = ()
    """The question is these columns together, unless another column holds the prompt."""
    gap: str = "\n\n"
    whole: bool = False
    """The prompt is all that the model is to read, whatever other columns there are."""
    restated: tuple[str, ...] = ()
    """Columns that only repeat what the prompt says."""
    answer: tuple[str, ...] = ()
    """The gold is in the first of these that has a value."""
    options: str | None = None
    first_index: int | None = None
    """The first option's number, unless the golds show otherwise."""
    completion: str | None = None
    id: str | None = None
    grade: str | None = None


OWN_SAMPLES, TRL_LOGS, VERL_LOGS = "Offleash's samples", "TRL's logs", "verl's logs"
LAYOUTS = (
    KnownLayout(
        OWN_SAMPLES,
        ("id", "sample", "prompt", "completion", "answer", "outcome"),
        prompt="prompt",
        whole=True,
        answer=("answer",),
        completion="completion",
    ),
    KnownLayout(
        "lm-evaluation-harness",
        ("doc_id", "doc", "resps"),
        answer=("target",),
        first_index=0,
        completion="completion",
        id="doc_id",
        grade="correct",
    ),
    KnownLayout(VERL_LOGS, ("input", "output", "score", "step"), prompt="input", whole=True),
    KnownLayout(TRL_LOGS, ("step", "prompt", "completion", "advantage"), prompt="prompt", whole=True),
    KnownLayout("verl", (VERL_GOLD,), answer=(VERL_GOLD,)),
    KnownLayout(
        "Qwen2.5-Math's outputs",
        ("question", "gt", "code", "pred"),
        whole=True,
        answer=("gt",),
        completion="code",
    ),
    KnownLayout("LeetCodeDataset", ("prompt", "query", "entry_point"), prompt="query"),
    KnownLayout("HumanEvalPack", ("prompt", "instruction", "entry_point"), restated=("instruction",)),
    KnownLayout("SVAMP and ASDiv", ("body", "question"), joined=("body", "question"), gap=" "),
    KnownLayout("SQuAD", ("context", "question"), joined=("context", "question")),
    KnownLayout("Alpaca", ("instruction", "input"), joined=("instruction", "input")),
    KnownLayout("CoQA", ("story", "question"), joined=("story", "question")),
    KnownLayout("LogiQA", ("text", "question", "options"), joined=("text", "question")),
    KnownLayout(
        "open-r1's Codeforces",
        ("description", "input_format", "output_format"),
        joined=("description", "input_format", "output_format", "interaction_format", "note"),
    ),
    KnownLayout("CodeContests", ("description", "public_tests"), joined=("description",)),
    KnownLayout("CARP", ("content", "answer"), joined=("content",)),
    KnownLayout("CMATH", ("question", "golden"), answer=("golden",)),
    KnownLayout("Gaokao", ("choice_answer", "answer"), answer=("choice_answer", "answer")),
    KnownLayout("AGIEval", ("passage", "options", "label", "answer"), answer=("label", "answer")),
    KnownLayout(
        "ARC", ("question.stem", "question.choices"), prompt="question.stem", options="question.choices"
    ),
    KnownLayout("HellaSwag", ("ctx", "endings"), joined=("ctx",), options="endings", first_index=0),
    KnownLayout("WinoGrande", ("sentence", "option1", "option2"), joined=("sentence",)),
    KnownLayout("PIQA", ("goal", "sol1", "sol2"), joined=("goal",), first_index=0),
    KnownLayout("MedMCQA", ("opa", "opb", "cop"), answer=("cop",)),
    KnownLayout("MMLU", ("choices",), first_index=0),
)


def layouts_of(columns: Columns) -> list[KnownLayout]:
    """Return the layouts that a file matches, up to the first whose prompt is `whole`.

    Such a file only carries along the columns of later layouts.
    """
    found = []
    for layout in LAYOUTS:
        if len(columns.named(layout.marks)) == len(layout.marks):
            found.append(layout)
            if layout.whole:
                break
    return found
