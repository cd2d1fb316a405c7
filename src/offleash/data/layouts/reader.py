"""Working out a table's layout once, and then reading each row as a complete prompt and its gold."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from offleash.data.formats.tables import Row
from offleash.data.layouts import known
from offleash.data.layouts.choices import Naming, OptionColumns, by_label, by_text, choose_naming, positions
from offleash.data.layouts.options import LETTERS, Options
from offleash.data.layouts.parts import PromptParts, around_question
from offleash.data.layouts.source_row import SourceRows
from offleash.data.layouts.table import Table
from offleash.data.layouts.templates import Template
from offleash.data.layouts.tools import (
    expected_calls,
    has_calls,
    last_reply,
    names_its_tools,
    read_tools,
    tools_column,
)
from offleash.errors import OffleashError
from offleash.records.columns import cell, is_blank, is_empty, is_missing, plain_name
from offleash.records.messages import as_prompt
from offleash.records.problem import Message, Problem, Prompt, Schema, prompt_text
from offleash.records.tool_use import tools_in, with_standard_calls

_IMPORT = re.compile(r"^(?:from [\w.]+ )?import [\w.*(), ]+\r?$", re.MULTILINE)
_DECIMAL_COMMA = re.compile(r"\s*-?[\d.]*\d,\d+\s*")
_SHORTEST_REPEAT = 40


@dataclass(frozen=True)
class Layout:
    """What the user and the environment specify about a file's columns."""

    prompt_column: str | None = None
    answer_column: str | None = None
    demonstration_column: str | None = None
    prompt_template: str | None = None
    in_turns: bool = False
    """True for an environment, where a demonstration may be several replies, and `text` a prompt, as in MBPP."""
    other_prompts: Sequence[str] = ()
    withheld: Sequence[str] = ()
    """Columns for an environment or a teacher, which are not added to the prompt."""


@dataclass(slots=True)
class Question:
    """A row's assembled prompt, with its options if it is multiple-choice."""

    prompt: Prompt
    replies: Sequence[Message] = ()
    """The messages that end the row's conversation, and are not part of the prompt."""
    options: Options | None = None
    labels: Sequence[str] = ()
    """The options' labels in the prompt."""
    options_added: bool = False
    was_text: bool = False
    """The file has the question as text, though adding a system message or a history may make it messages."""
    tools: Sequence[Schema] = ()


class RowReader:
    def __init__(self, table: Table, layout: Layout, *, of_samples: bool = False) -> None:
        """Find the columns of the prompt and the gold.

        With `of_samples`, the rows are already sampled, so they need no prompt and none is refused for a
        missing part.
        """
        self._table, self._layout, self._of_samples = table, layout, of_samples
        is_own = any(each.name == known.OWN_SAMPLES for each in table.layouts)
        self._own_rows = SourceRows(table.again) if is_own else None
        self.source_rows = self._own_rows if of_samples else None
        """None unless the rows are samples that Offleash wrote."""
        columns = table.columns
        self._template = None if layout.prompt_template is None else Template(layout.prompt_template, columns)
        if self._template and not self._template.fields:
            raise OffleashError(
                f"--prompt-template names no column of {columns.source}. Put one of {columns} in braces."
            )
        self._question, self._gap, declined = self._question_columns()
        self.prompt_column = self._question[0] if self._question else None
        is_conversation = plain_name(self.prompt_column or "") in known.CONVERSATION_NAMES
        self.conversation = self.prompt_column if is_conversation and not self._template else None

        whole = not layout.prompt_column and any(each.whole for each in table.layouts)
        withheld = columns.named(layout.withheld)
        self._answers = self._answer_columns()
        self._choices = None if whole else self._find_choices(withheld)
        named = columns.named([layout.demonstration_column or ""])
        taken = [*self._question, *self._answers, *named, *withheld, *declined]
        taken += columns.named(name for each in table.layouts for name in each.restated)
        self._parts = PromptParts(columns, columns.names if whole else taken)
        # An environment brings its own tools.
        tools = None if whole or layout.in_turns else tools_column(columns, table.first)
        self._tools = None if tools in taken else tools
        self._shows_tools = not (self._template or self._prompts_name_their_tools())
        self.gold_is_implied = not (self._answers or whole or layout.in_turns)
        if self.gold_is_implied:
            self._answers = self._columns_of_calls()[:1]
        self.answer_column = self._answers[0] if self._answers else None
        self._golds_are_calls = self.answer_column is not None and (
            self.gold_is_implied or (self._shows_tools and has_calls(table.first, self.answer_column))
        )
        parts = [*self._parts.names, *self._parts.media, *filter(None, [self._tools])]
        unused = [*declined, *parts] if self._template else declined
        self.left_out = [
            name for name in unused if any(not is_empty(row.values.get(name)) for row in table.first)
        ]
        """The user's flags keep these columns out of the prompt, though they look like part of it."""
        self._prompt_columns = [
            *self._question,
            *self._parts.names,
            *(self._choices.names if self._choices else ()),
            *([self._tools] if self._tools and self._shows_tools else ()),
        ]

    def question(self, row: Row) -> Question:
        question = self._asked(row)
        if question.prompt and not (self._template or self._of_samples):
            self._parts.check(row)
        if question.prompt and self._choices:
            self._show_options(question, row, self._choices)
        if self._own_rows and not (self._layout.in_turns or self._template or self._layout.prompt_column):
            question.tools = self._own_rows.tools(row)
        elif question.prompt and self._tools and self._shows_tools:
            question.tools = self.tools(row) if self._of_samples else read_tools(row, self._tools)
            if isinstance(question.prompt, list):
                question.prompt = with_standard_calls(question.prompt, question.tools)
        return question

    def tools(self, row: Row) -> list[Schema]:
        """Return the row's tools, even if its prompt describes them itself."""
        return tools_in(cell(row.values, self._tools)) or []

    def _asked(self, row: Row) -> Question:
        prompt = as_prompt(self.question_cell(row), row.origin)
        question = Question(prompt, was_text=isinstance(prompt, str))
        if self.conversation and isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            start = [each["role"] for each in prompt].index("assistant") if self._layout.in_turns else -1
            question.prompt, question.replies = prompt[:start] or "", prompt[start:]
        if question.prompt and not self._template:
            question.prompt = self._parts.added_to(question.prompt, row)
        return question

    def question_cell(self, row: Row) -> Any:
        """Return the question as the row has it, before anything is added."""
        if self._template:
            return self._template.fill(row.values)
        if len(self._question) < 2:
            return cell(row.values, self.prompt_column)
        texts = [str(row.values[name]) for name in self._question if not is_blank(row.values.get(name))]
        # A question may already quote its context. A short one may be in it by chance.
        if len(texts) == 2 and len(texts[0]) >= _SHORTEST_REPEAT and texts[0].strip() in texts[1]:
            return texts[1]
        return self._gap.join(texts)

    def prompt_cells(self, row: Row) -> list[Any]:
        """Return the cells that the prompt is built from.

        Comparing them is faster than building the prompt.
        """
        return [cell(row.values, name) for name in self._prompt_columns]

    def gold(self, row: Row, question: Question) -> Any:
        """Return the gold. Where the prompt lists options, that is the label of the right one."""
        gold = self.written_gold(row)
        if gold is None or question.options is None:
            return gold
        for naming in (self._naming or by_label, by_label, by_text):
            if found := positions(naming, gold, question.options):
                if naming is by_label and isinstance(gold, str) and not question.options_added:
                    return gold  # The gold already uses the prompt's own labels.
                return ", ".join(sorted(question.labels[position] for position in found))
        return gold if self._of_samples or not question.options_added else None

    def written_gold(self, row: Row) -> Any:
        """Return the gold, stripped and unwrapped from a one-item list, or None if the row has none."""
        gold = self._gold_cell(row)
        if self._golds_are_calls:
            is_lost = is_missing(gold) and self.answer_column not in self._table.columns.named(
                known.CALL_NAMES
            )
            return None if is_lost else expected_calls(gold, self.tools(row), row.origin)
        if isinstance(gold, list) and len(gold) == 1:
            gold = gold[0]
        if row.decimal_commas and isinstance(gold, str) and _DECIMAL_COMMA.fullmatch(gold):
            raise OffleashError(
                f"{row.origin}: in a file with semicolons, the comma in {gold!r} may be a decimal mark. "
                "Write a decimal with a point, a whole number without commas, or a list with a space after each comma."
            )
        if is_missing(gold) or (isinstance(gold, float) and not math.isfinite(gold)):
            return None
        return gold.strip() if isinstance(gold, str) else gold

    def ground_truth(self, row: Row) -> Any:
        """Return the gold exactly as the file has it. Offleash's samples keep verl's gold beside `answer`."""
        if self.gold_is_implied:
            return self.written_gold(row)
        verl_gold = None if self._layout.answer_column else cell(row.values, known.VERL_GOLD)
        return self._gold_cell(row) if verl_gold is None else verl_gold

    def problem(self, row: Row) -> Problem:
        """Return the problem that a sample answers, without an id or a demonstration."""
        question = self.question(row)
        problem = Problem(
            "",
            question.prompt,
            self.gold(row, question),
            columns=row.values,
            origin=row.origin,
            ground_truth=self.ground_truth(row),
            was_text=question.was_text,
            tools=question.tools,
        )
        if self.source_rows:
            return self.source_rows.restored(problem, with_gold=not self._layout.answer_column)
        return problem

    def _question_columns(self) -> tuple[list[str], str, list[str]]:
        """Return the question's columns, their separator, and the columns that --prompt-column excludes."""
        table, layout, columns = self._table, self._layout, self._table.columns
        if self._template:
            return list(self._template.fields.values()), "", []
        prompt = self._prompt_column()
        joined, gap = [], ""
        for each in table.layouts:
            if each.joined and (prompt is None or prompt in columns.named(each.joined)):
                joined, gap = columns.named(each.joined), each.gap
                break
        if prompt and layout.prompt_column:
            rivals = dict.fromkeys((*joined, *columns.named(known.RIVAL_NAMES)))
            return [prompt], "", [name for name in rivals if name != prompt]
        if joined:
            withheld = columns.named(layout.withheld)
            return [name for name in joined if name == prompt or name not in withheld], gap, []
        if prompt is None:
            if not self._of_samples:
                raise columns.missing("prompt", "--prompt-column")
            return [], "", []
        # A constant `prompt` beside varying questions is a preamble, unless an environment may ask them itself.
        question = columns.find([["question"], ["problem"], ["query"]])
        may_be_preamble = not (layout.in_turns or table.column_for("prompt")) and self._is_constant(prompt)
        if question and may_be_preamble and not self._is_constant(question):
            return [prompt, question], "\n\n", []
        return [prompt], "", []

    def _prompt_column(self) -> str | None:
        table, layout = self._table, self._layout
        others = [(name,) for name in (*layout.other_prompts, "text")] if layout.in_turns else []
        tiers = [*known.PROMPT_NAMES, *others, *known.RARER_PROMPT_NAMES]
        flag = None if self._of_samples else "--prompt-column"
        chosen = layout.prompt_column or table.column_for("prompt")
        prompt = table.columns.find(tiers, chosen, flag)
        if chosen or prompt is None:
            return prompt
        # LeetCode-style sets keep a solution's preamble in `prompt`: imports, and perhaps the same classes in all.
        cells = [cell(row.values, prompt) for row in table.first]
        if all(isinstance(text, str) and _IMPORT.match(text.lstrip()) for text in cells):
            other = table.columns.find(tiers[1:], None, flag)
            is_shared = other and self._is_constant(prompt) and not self._is_constant(other)
            if is_shared or all(not _IMPORT.sub("", text).strip() for text in cells):
                return other or prompt
        return prompt

    def _is_constant(self, column: str) -> bool:
        first = cell(self._table.first[0].values, column)
        return isinstance(first, str) and all(cell(row.values, column) == first for row in self._table.first)

    def _answer_columns(self) -> list[str]:
        table, columns = self._table, self._table.columns
        if not self._layout.answer_column:
            for each in table.layouts:
                names = columns.named(each.answer)
                if any(not is_empty(cell(row.values, name)) for row in table.first for name in names):
                    return names
        flag = None if self._of_samples and not self._layout.answer_column else "--answer-column"
        answer = columns.find(known.ANSWER_NAMES, self._layout.answer_column, flag)
        return [answer] if answer else []

    def _prompts_name_their_tools(self) -> bool:
        """Go by the whole file, since a question may have a tool's name in it by chance."""
        if self._tools is None:
            return True
        prompts = ((self._asked(row).prompt, row.values.get(self._tools)) for row in self._table.first)
        return all(names_its_tools(prompt_text(prompt), tools) for prompt, tools in prompts if prompt)

    def _columns_of_calls(self) -> list[str]:
        """Return the columns that say what to call. Where there are tools, a reply without a call says so too."""
        rows, columns = self._table.first, self._table.columns
        own = columns.named(known.CALL_NAMES[:2] if self._of_samples else known.CALL_NAMES)
        replies = [self.conversation] if self.conversation else []
        if not self._of_samples:
            replies.append(columns.find(known.DEMONSTRATION_NAMES, None) or "")
        elif not columns.find(known.COMPLETION_NAMES):
            replies = []  # The conversation's last reply is the sample.
        found = [name for name in (*own, *replies) if name and has_calls(rows, name)]
        if self._tools:
            found += [
                name
                for name in replies
                if any(last_reply(cell(row.values, name), row.origin) for row in rows)
            ]
            found += [name for name in own if all(is_empty(row.values.get(name)) for row in rows)]
        return found

    def check_one_gold(self) -> None:
        """Refuse samples whose gold could be in either of two columns. This matters only for grading."""
        if not self._layout.answer_column and not any(each.answer for each in self._table.layouts):
            self._table.columns.find(known.ANSWER_NAMES, None, "--answer-column")

    def _find_choices(self, withheld: Sequence[str]) -> OptionColumns | None:
        """Find the options.

        If there are some, more names may hold the gold, and `solution` is its working.
        """
        table, columns = self._table, self._table.columns
        answers = self._answers
        if not self._layout.answer_column and answers in ([], columns.named(["solution"])):
            # In samples, `correct` is the grade.
            key = columns.find(known.CHOICE_NAMES[:-1] if self._of_samples else known.CHOICE_NAMES)
            answers = [key] if key else answers
        golds = [cell(row.values, answers[0]) for row in table.first] if answers else []
        choices = OptionColumns(columns, table.column_for("options"), golds)
        if not choices.names or any(name in withheld or name in answers for name in choices.names):
            return None
        self._answers = answers
        return choices

    def _gold_cell(self, row: Row) -> Any:
        for name in self._answers[:-1]:
            if not is_empty(gold := cell(row.values, name)):
                return gold
        return cell(row.values, self._answers[-1]) if self._answers else None

    def _options(self, row: Row, choices: OptionColumns) -> Options | None:
        options = choices.read(row.values, self.written_gold(row) if choices.shuffled else None)
        unread = options is None and not (self._of_samples or self._template or choices.shuffled)
        if unread and any(not is_empty(cell(row.values, name)) for name in choices.names):
            raise OffleashError(
                f"{row.origin}: `{choices.names[0]}` does not hold 2 to 26 options. Write them as a list, "
                'such as ["red", "blue"], or rename the column if it holds something else.'
            )
        return options

    def _show_options(self, question: Question, row: Row, choices: OptionColumns) -> None:
        options = self._options(row, choices)
        if options is None:
            return
        if labels := options.labels_in(prompt_text(question.prompt)):
            question.options, question.labels = options, labels
            return
        # The order in which another tool showed distractors is unknown, and a template may ask for free text.
        if (self._of_samples and choices.shuffled) or (self._template and self._naming in (by_text, None)):
            return
        question.options, question.labels, question.options_added = options, LETTERS, True
        if self._template and choices.names[0] in self._question and len(choices.names) == 1:
            question.prompt = self._template.fill({**row.values, choices.names[0]: str(options)})
        else:
            question.prompt = around_question(question.prompt, [], [str(options)])

    @cached_property
    def _naming(self) -> Naming | None:
        """Return how the golds name an option, judging by the whole file."""
        choices = self._choices
        if choices is None or choices.shuffled:
            return by_text

        def with_golds() -> Iterator[tuple[Row, Any, Options]]:
            for row in self._table.again():
                gold, options = self.written_gold(row), self._options(row, choices)
                if gold is not None and options:
                    yield row, gold, options

        usual = [each.first_index for each in self._table.layouts if each.first_index is not None]
        if choices.first_index is not None:
            usual.append(choices.first_index)
        if plain_name(self.answer_column or "").endswith(("index", "idx", "label")):
            usual.append(0)
        return choose_naming(with_golds(), usual[0] if usual else None)
