r"""Finding the values in prose. Each is a whole formula, so the 4 of \frac{3}{4} is never one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from offleash.answers.notation import SCALES

# This matches braces that are nested up to four deep.
_GROUP = r"\{(?:[^{}]{1,200}+|" * 3 + r"\{[^{}]{0,200}+\}" + r"){0,40}+\}" * 3
FUNCTIONS = "sqrt|pi|sin|cos|tan|cot|sec|csc|arcsin|arccos|arctan|log|ln|exp|infinity"
_NUMBER = rf"""
    (?: \d+ [ ] \d+/\d+                                                                 # 3 1/2
      | \d{{1,3}} (?: (?:,(?:\\![ ]?)?|\{{,\}}|\\,) \d{{3}}(?!\d) | [ ]\d{{3}}(?![\d/-]) )+   # 1,250
      | \d+ | (?<![\w.])(?=\.\d) )
    (?: \.\d+ (?:\.\.\.|…)? | \.(?=\\(?:overline|bar|dot)) )?                           # decimals
    (?: [eE][-+]?\d+ )? (?: :\d+ | [ ]:[ ]\d+ )*                                        # 3e8, 5:12
    (?: [ ]? (?:{"|".join(SCALES)}|per[ ]?cent|[ap]\.?m|[AP]\.?M) (?![A-Za-z]) )?
"""
_TOKEN = re.compile(
    rf"""
      (?P<formula> \$\$[^$]{{1,600}}\$\$ | \\\[.{{1,600}}?\\\] | \\\(.{{1,600}}?\\\)
                 | \\begin\{{(?P<kind>\w+\*?)\}} .{{1,600}}? \\end\{{(?P=kind)\}}
                 | \$(?:[^$\n\\]|\\.){{1,600}}?\$(?!\.?\d) )      # A price's dollar has a digit after it.
    | (?P<number> {_NUMBER} )
    | (?P<operator> (?<=[\d )])(?<![-+*/=][ ])(?<!is[ ]) [xX] (?=[ ]?[$\d(])        # This x means times.
                  | [<>!=]= | => | -> | [-+*/^_=<>|⇒→]
                  | \\(?:times|cdot|div|pm|approx|equiv|[lg]eq?|neq?|in|cup|cap)(?![a-z]) )
    | (?P<opening> [(\[] | \\\{{ )
    | (?P<closing> [)\]] | \\\}} )
    | (?P<symbol> \\?[$%] | [€£¥₹°] | !(?=[ ]?[-+*/)=\\]|\.) | (?<=\b[a-z])! | \\[A-Za-z]+ | {_GROUP}
                | (?:{FUNCTIONS})(?![A-Za-z]) )
    | (?P<word> (?<![-+*/^=\d])(?<![-+*/^=][ ]) [aAI] (?=[ ][A-Za-z]{{2}}|[ ]\$?\d)   # "a" and "I" may be words.
              | [A-Za-z] (?:[A-Za-z]+|(?=-[a-z]{{3}}|['’][a-z])) (?:['’][a-z]+)? )
    | (?P<letter> [A-Za-z]'* )
    | (?P<space> [ \t]+ | \\[ ,;!] )
    | (?P<other> . )
    """,
    re.DOTALL | re.VERBOSE,
)
_PROSE = re.compile(
    r"(?<![\\A-Za-z])[A-Za-z]{2,} +[A-Za-z]{2,}|^\$[\d.,]+ [A-Za-z]{3}|[\u4e00-\u9fff]|[A-Za-z]{3},? \$$"
)
_TEXT = re.compile(r"\\[a-z]+ ?\{[^{}]*\}")
_BESIDE_OPERATOR = re.compile(r" ?[-+*/^=]")
_SMALL_WORD = re.compile(
    "is|are|was|be|so|to|of|or|and|the|in|on|at|as|by|for|it|if|per|not|get|has", re.IGNORECASE
)
_ARITHMETIC_ASIDE = re.compile(r"\((?:[^A-Za-z()]|\\times|\\div|\\cdot|(?<=[\d%]) x (?=[\d$]))*\)")
_FACTOR = re.compile(r"(?:\$|\\\() ?\\(?:sqrt|[dt]?frac|pi|times|cdot)")


@dataclass(frozen=True)
class Value:
    """A number or a formula, with its offsets in the text."""

    text: str
    start: int
    end: int


def values_in(text: str, variables: bool = False) -> list[Value]:
    """Return the formulas of the text in order. With `variables`, the `ab` of `ab + c` is not a word."""
    values: list[Value] = []
    run: list[re.Match[str]] = []
    depth = 0
    for token in _tokens(text):
        kind = token.lastgroup
        if kind == "space":
            continue
        continues = _continues(run, token, depth, variables)
        if run and not continues:
            values += _balanced(text, run)
            run, depth = [], 0
        if continues or kind in ("formula", "number", "opening", "symbol", "letter"):
            run.append(token)
            depth += (kind == "opening") - (kind == "closing")
    return values + _balanced(text, run)


def _tokens(text: str) -> Iterator[re.Match[str]]:
    position = 0
    while token := _TOKEN.match(text, position):
        if (
            token.lastgroup == "formula"
            and re.match(r"\$[^$]", token[0])
            and _PROSE.search(_TEXT.sub("", token[0]))
        ):
            token = _TOKEN.match(text, position, position + 1) or token  # The $ is a currency sign.
        position = token.end()
        yield token


def _continues(run: list[re.Match[str]], token: re.Match[str], depth: int, variables: bool) -> bool:
    kind, text = token.lastgroup, token.string
    last = run[-1] if run else None
    touches = last is not None and last.end() == token.start()
    after_value = last is not None and last.lastgroup in ("number", "closing")
    if last and "formula" in (kind, last.lastgroup):
        return _joins_formula(last, token)
    if kind == "word":
        if touches and last and last.lastgroup == "number":
            return True  # This is the unit of 5kg, or the variables of 2ab.
        in_formula = (last and last.lastgroup == "operator") or _BESIDE_OPERATOR.match(text, token.end())
        return bool(variables and in_formula and len(token[0]) <= 3 and not _SMALL_WORD.fullmatch(token[0]))
    if kind == "other":
        return depth > 0 and token[0] in ",;:"
    if kind == "closing":
        return depth > 0
    if after_value and not touches:
        if kind == "letter":
            return token[0].islower() or depth > 0
        return kind != "number" and token[0] not in "$€£" and not _ARITHMETIC_ASIDE.match(text, token.start())
    if kind == "number" and last and last.lastgroup == "letter" and not touches:
        return False
    return kind != "formula"


def _joins_formula(last: re.Match[str], token: re.Match[str]) -> bool:
    """Return whether a value goes on across a formula's delimiter, as 7$\\sqrt{3}$ and $\\pi$/2 do."""
    kinds = {last.lastgroup, token.lastgroup}
    if last.end() == token.start():
        is_hyphen = token[0] == "-" and token.string[token.end() : token.end() + 2].isalpha()
        return kinds <= {"formula", "number", "operator", "letter", "symbol"} and not is_hyphen
    return "operator" in kinds or (last.lastgroup == "number" and _FACTOR.match(token[0]) is not None)


def _balanced(text: str, run: list[re.Match[str]]) -> list[Value]:
    """Return the run as values, split at each bracket that it opens and does not close."""
    unclosed: list[int] = []
    for index, token in enumerate(run):
        if token.lastgroup == "opening":
            unclosed.append(index)
        elif token.lastgroup == "closing" and unclosed:
            unclosed.pop()
    values = []
    for start, stop in zip([-1, *unclosed], [*unclosed, len(run)], strict=True):
        part = run[start + 1 : stop]
        while part and (
            part[-1].lastgroup == "other" or (part[-1].lastgroup == "operator" and part[-1][0] != "|")
        ):
            part.pop()
        if part:
            values.append(Value(text[part[0].start() : part[-1].end()], part[0].start(), part[-1].end()))
    return values
