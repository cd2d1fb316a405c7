"""Words that disqualify an answer: they deny it, take it back, make it a bound, or operate on it."""

import re

_BOUND = r"(?:or|and) (?:more|less|fewer|greater|higher|lower|above|below|over|under|up|so)"
_OPERATION = (
    r"squared|cubed|factorial|repeating|recurring|upwards?|root \d|times (?:pi\b|[b-z]\b)"
    r"|(?:third|fourth|fifth|sixth|seventh|eighth|ninth|tenth|hundredth|thousandth)s"
)

RETRACTION = re.compile(
    r"\b(?:wait|actually|oops|sorry|correction|mistake|scratch that|on second thoughts?)\b", re.IGNORECASE
)
NO_ANSWER = re.compile(
    r"""(?!.*\b(?:so|therefore|thus|hence)\b\D{0,80}\d)      # "There is no way, so 0" does answer.
    \D*?(?:\b(?:
        (?: none | nothing | neither | n/a | dne | empty | impossible | infinite(?:ly)? | insufficient | non-?existent
          | un(?:defined|known|clear|sure|certain|able|\w+[ai]ble|determined|bounded)
          | (?:contradict|diverge|indetermin|inconsist)\w+
        ) (?=[ ]?(?:[^\w ]|$) | [ ](?:to|for|because|since|as|when|if|without|from|many|set|data|info\w*|of\D*$)\b)
      | no[ ](?:\w+[ ])?(?:solution|answer|value|number|way|idea|such|one|option)s?
      | (?:not|\w+n['’]t|cannot) (?:[ ]\w+)?[ ]
        (?:defined|possible|real|finite|determin\w+|known?|exist|enough|sure|tell|say|found|find|solved?|given|listed)
    )\b|无解|无法|不存在)""",
    re.IGNORECASE | re.VERBOSE,
)
BEFORE_A_VALUE = re.compile(
    r"""(?:
        (?:\bnot|n['’]t|\bnever|\bcannot|\bno[ ]longer) (?:[ ]be|[ ]equal(?:[ ]to)?)?                # denied
      | \b(?:(?:rather|other)[ ]than | instead[ ]of | anything[ ]but | except | different[ ]from) | 不是 | 不等于
      | \b(?:is|be|are)[ ](?:\w+[ ]){1,2}than(?:[ ]or[ ]equal[ ]to)? | \bbetween | \bexceeds | [大小]于   # a bound
      | \b(?:root|square|cube|multiple|reciprocal|half)[ ]of | \b(?:is|be)[ ]twice                   # an operand
      | \b(?:see|in|from)[ ](?:step|figure|equation)                                                 # a reference
    )[ ]?$""",
    re.IGNORECASE | re.VERBOSE,
)
AFTER_A_VALUE = re.compile(
    rf"(?: [a-z]+)? (?=or){_BOUND}\b| {_BOUND}(?! ?\w)| at (?:least|most)(?! ?[\w$])|\+(?! ?[\w$(\\])"
    rf"| (?:{_OPERATION})(?![a-z])| (?:over|plus|minus) (?:\d+|[a-z])(?=\.?$)"
    r"| is (?:wrong|incorrect|not)\b|以[上下]"
)
# A box holds the answer alone, so whatever follows the value there has to be its unit.
NO_UNIT = re.compile(
    r"^(?:and|to|plus|minus|over|under|divided|multiplied|pi|root|sqrt|sin|cos|tan|log|ln|mod|max|maximum|minimum"
    rf"|halves|hundred|thousand|[mb]illion|{_OPERATION}|is|was|fails|(?:can|could|would|should|might|must) be)\b"
    r"|^(?:\w+ )?(?:not|cannot|never|wrong|incorrect|false|\w+n['’]t)\b"
    rf"|\b(?:or|maybe|perhaps|unless|at (?:least|most)|{_BOUND})\b|以上|以下|至少|至多|或|不"
)
