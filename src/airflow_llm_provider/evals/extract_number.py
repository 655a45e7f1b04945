"""Find the number that a text gives as its answer. A piece of an expression is no number, and neither is a hedge."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction

from airflow_llm_provider.evals import extract

_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
_SIGNS = str.maketrans("\u2212\u2010\u2011\u2013\uff0d\uff0e\u2044\u00d7\u00b7\u00f7\u2248", "-----./**/=")
#: These are applied in order, and leave one plain spelling of each kind of number.
_SPELLINGS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (f"[{_SUPERSCRIPTS}]+", lambda found: f"^{unicodedata.normalize('NFKC', found[0])}".translate(_SIGNS)),
    ("[¼-¾⅐-⅞]", lambda found: f" {unicodedata.normalize('NFKC', found[0])}".translate(_SIGNS)),
    (r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u00a0\u2009\u202f'\u2019])(?=\d{3}(?!\d))", ","),
    (r"(?<![\d.,/])\d{1,3}(?: \d{3}){1,9}(?![\d/-])", lambda found: found[0].replace(" ", ",")),
    (r"(?<![\w*])(?:__|[*_])(\$?\d[\d,.]*)(?:__|[*_])(?![\w*])", r"**\1**"),
    (r"(?i:\bnegative |(?:\A|(?<=\bis ))minus |负)(?=\$?\d)", " -"),
    (r"(?<=\d) and a half\b", " 1/2"),
    (r"(?<=\d) and (?=\d+/\d)", " "),
    (r"\\(?:approx|Rightarrow|implies)\b", "="),
    (r"\\(?:times|cdot)(?![a-z])|(?<=\d) ?x ?(?=\d)", "*"),
    (r"(?<=\d)\*\*(?=\d)", "^"),
    (r"\^\{?\\circ\}?|\\(?:left|right|displaystyle|boxed|degree|q?quad)\b|\\[,;:! ()\[\]]|~", " "),
    (r"\\(?=[$%])", ""),
    (r"\\[cdt]?frac ?(?:\{ ?(-?[\d.,]+) ?\}|(\d)) ?(?:\{ ?(\d[\d,]*) ?\}|(\d))", r" \1\2/\3\4"),
    (r"(?<![\w)}%] )(?<![\w)}%])-(?: +(?=\d+/)|(?: *[({] *|\*\*)(?=[\d./]+ *[)}*]))", "-"),
    (r"(?<=\d) *\* *10\^[{(]?([-+]?\d{1,2})(?!\.?\d)[})]?", r"e\1"),
    # The power of a unit, as in "12 cm^2", is no part of the number.
    (r"(?:(?<=[a-z]{2})|(?<=[ms]))\^\{?-?\d\}?", ""),
    (r"[ \t]+", " "),
]
_RESPELLINGS = [(re.compile(pattern), replacement) for pattern, replacement in _SPELLINGS]
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_DIGITS = r"(?:\d{1,3}(?:,\d{2,3}){0,30},\d{3}(?!\d)|\d{1,300})"
_NUMBER = re.compile(
    # A dash after a word, a number or a bracket is a hyphen, a range or a subtraction.
    r"(?P<minus>(?<![\w)}%-])-)?[$€£¥₹]?(?:(?P<whole>\d{1,30}) (?=\d{1,30}/[1-9]))?"
    rf"(?P<digits>{_DIGITS}(?:\.\d{{1,300}})?|(?<![\w.])\.\d{{1,300}})(?P<exponent>[eE][-+]?\d{{1,2}}\b)?"
    rf"(?:/(?P<over>(?=[1-9]){_DIGITS})(?![\d.,]?\d))?(?: (?P<scale>(?i:{'|'.join(_SCALES)}))\b)?"
)
_OPERATOR = r" ?(?:[-+*/<>±≤≥]|[<>]=) ?"
_VARIABLE = r"(?<![A-Za-z'])[a-zA-HJ-Z](?![A-Za-z'])"
_JOINED_BEFORE = re.compile(
    rf"(?:(?:[\^√∛±≤≥≠]|!=|\b(?:root|half) of|(?:\A|\bis )(?:more|less|greater) than|分之"
    rf"|[A-Za-z]_(?:\{{?\w+\}}? )?|\\[A-Za-z]+|\b(?:sqrt|log|ln|sin|cos|tan|exp)|\}}\{{|{_VARIABLE}\("
    rf"|(?:[\d)}}π%]|{_VARIABLE}|\\[a-z]+){_OPERATOR})[ ({{\[]*|\d[:,.]?|\d : )\Z"
)
_JOINED_AFTER = re.compile(
    rf"[)}}%]*(?: ?(?:\^|[√π∞θ]|(?:pi|sin|cos|ln|squared|cubed|factorial|bn)\b|(?:log|tan)[(_]|sqrt|\.?\\[A-Za-z])"
    rf"|{_OPERATOR}(?:[-({{$]*[\d√π\\]|\(?{_VARIABLE}))"
    # A single letter is a variable or a multiple, as in "2x" and "5k", unless it is a common unit.
    r"|[:,.]?\d|\(|_[\d{]|(?![ghlmsCFLNVW]\b)[A-Za-z]\b|[abcxyz]{2,3}\b| [beiknqrxyz]\b(?! ?[-\d]|\.\w)"
    r"|[₀-₉]| : \d|\*\*[√π/^]|[万亿億]"
)
_TUPLE = re.compile(r"[(\[] ?[^\s()\[\],]{1,20}(?:(?:, |,(?!\d{3}))[^\s()\[\],]{1,20}){1,9} ?[)\]]")
# In a box, these make an expression of whatever number stands beside them.
_SYMBOLS = re.compile(
    r"[!<>|+∞]|\.\.|…|\bor (?:more|less)\b|(?<![A-Za-z])[a-z]\d"
    r"|\d(?: ?- ?)?(?![acdkmnp]m|[km][gl]|ft|lb|oz|hr|in|mi|ms|yd|st|[nr]d|th)[a-z]{2}\b"
)
_DENIED = re.compile(r"(?:\b(?:can)?not|n't|\bnever|\brather than|\binstead of)(?: be| equal(?: to)?)?[ *_]*\Z")
_DENIED_AFTER = re.compile(r"\** is(?: wrong| incorrect|(?: not|n't) (?:the answer|correct|right))\b")
_NO_ANSWER = re.compile(r"\W*(?:unknown|undefined|undetermined|impossible|no solution)\b", re.IGNORECASE)
_CONCLUSION = re.compile(r"\W*(?:so|thus|therefore|hence|in total|finally)\b", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<!\b[MD]r)(?<!\bMs)(?<!\bMrs)[.!?;]\**\s|[\n。]")
_REASON = re.compile(r"\s\((?!or\b)|\s(?:because|since|which)\s|,\sas\s|,\s*\"\w+\":")
_ALTERNATIVES = re.compile(r"\b(?:or|and)\b|,\s")
_HEDGE = re.compile(
    r"\d[^\d=]{0,20}\bor\b[^\d]{0,12}[\d.,/]+\D*\Z|\bbetween \S+ and \S*\d\D*\Z"
    r"|\A\W*+\d[\d./]*+(?:(?:,? and|,| to) \W?\d[\d./]*+)+\W*\Z"
)
# A claim that opens with its number may go on to qualify it, as in "18 dollars for 9 eggs".
_OPENING = re.compile(
    r"(\W*\d[^\s=]*(?: [^\s\d=]+){0,2}?)"
    r"(?: (?:for|in|over|per|after|at|on|as|out of) |, (?!or\b|and\b|maybe\b|perhaps\b)(?=[a-z]{2}))"
    # A verb before a later number shows that the first was only the subject.
    r"(?!.*(?:\b(?:is|are|was|were|has|have|had|(?:hold|make|give|cost|contain|leave|equal)s?)|=) \W*\d)"
)
_WHOLE_NUMBER = re.compile(r"\$?([0-9]{1,30})\.?\s*")
_BOLD = re.compile(r"(?:\A|(?<!\S)\*\*)([^*\w]*\d(?:[^*]*[^*\s:])?)\*\*(?!:)")


def final_number(text: str) -> Fraction | None:
    """Return the number that is marked as the answer, or else the last one. If that is in doubt, return None."""
    text = extract.without_suppositions(text)
    found, later = _stated(text), extract.second_thought(text)
    return found if not later or _stated(later) in (None, found) else None


def final_expression(text: str) -> str:
    """Return the marked answer, or else the whole text, without the spacing and the braces that change nothing."""
    claim = _plain(extract.enclosed(text) or _first_sentence(extract.announced(text)) or text)
    claim = re.sub(r"\{(\w)\}", r"\1", re.sub(r"\\[dt]frac", r"\\frac", claim))
    return re.sub(r"[\s$]", "", claim).strip("*.")


def _stated(text: str) -> Fraction | None:
    if claim := extract.enclosed(text):
        # Here a dash is no bullet, and "!" is a factorial.
        signed = re.sub(r"(\A|=) *- +", r"\1-", _plain(claim))
        signed = re.sub(r"(?<=\d) ?(?:/|\\over) ?(?=\d)", "/", signed)
        rest = re.sub(r"\A *\+|(?<=\d)[eE]\+?(?=\d)", "", signed.rpartition("=")[2])
        return None if _SYMBOLS.search(rest) else _only(_results(signed))
    announced = extract.announced(text)
    if announced and (whole := _WHOLE_NUMBER.fullmatch(announced)):  # Most answers are, and need none of what follows.
        return Fraction(int(whole[1]))
    claim = _first_sentence(announced)
    opening = _OPENING.match(claim)
    found = _in_bold(claim) or _results(opening[1] if opening else claim)
    if found and not re.match(r"[A-Z][a-z]* ", claim):
        return _only(found)
    if _NO_ANSWER.match(claim):
        return None
    plain = _plain(text)
    sentences = (each for each in reversed(_SENTENCE_END.split(plain)) if _numbers(each[-1000:]))
    last = next(sentences, "")[-1000:]
    ends_on = None if _HEDGE.search(last) else _only(_in_bold(last) or _numbers(last)[-1:])
    if not found:
        return ends_on
    if "**" in claim or not 0 <= plain.rfind(claim) < plain.rfind(last):
        return _only(found)
    # A sentence after "Answer:" may only begin the working. Unless a later one concludes it, both must agree.
    return ends_on if _CONCLUSION.match(last) else _only([*found, ends_on])


def _plain(text: str) -> str:
    text = extract.without_fonts(text).translate(_SIGNS)
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def _first_sentence(claim: str | None) -> str:
    return _REASON.split(_SENTENCE_END.split(_plain(claim or "").strip())[0])[0]


def _results(claim: str) -> list[Fraction | None]:
    """Return the numbers of a claim, without those on the left of an equals sign."""
    if _TUPLE.search(claim.rpartition("=")[2]):
        return [None]
    return [each for part in _ALTERNATIVES.split(claim) for each in _numbers(re.split(r"(?<![<>!])=", part)[-1])]


def _in_bold(sentence: str) -> list[Fraction | None]:
    """Return the numbers that a sentence stresses, unless it also offers another."""
    sentence = sentence.rpartition("=")[2]
    spans = [] if _HEDGE.search(sentence) else [match.span(1) for match in _BOLD.finditer(sentence)]
    return [each for start, end in spans for each in _numbers(sentence, start, end)]


def _only(found: list[Fraction | None]) -> Fraction | None:
    return found[0] if len(set(found)) == 1 else None


def _numbers(text: str, start: int = 0, end: int | None = None) -> list[Fraction | None]:
    """List the numbers that the text doesn't deny, with None for each one that is a piece of an expression."""
    found = []
    tuples = [each.span() for each in _TUPLE.finditer(text)]
    for match in _NUMBER.finditer(text, start, end or len(text)):
        before = text[max(0, match.start() - 20) : match.start()]
        # In "10 -3" the sign may as well be a subtraction.
        joined = bool(_JOINED_BEFORE.search(before) or (match["minus"] and _JOINED_BEFORE.search(f"{before}-")))
        joined = joined or any(left < match.start() < right for left, right in tuples)
        if not (_DENIED.search(before) or _DENIED_AFTER.match(text, match.end())):
            found.append(None if joined or _JOINED_AFTER.match(text, match.end()) else _value(match))
    return found


def _value(match: re.Match[str]) -> Fraction | None:
    if match[0].isdecimal():  # Most numbers are, and arithmetic on fractions is slow.
        return Fraction(int(match[0]))
    value = Fraction(match["digits"].replace(",", "") + (match["exponent"] or ""))
    value /= int((match["over"] or "1").replace(",", ""))
    if match["whole"] and value >= 1:
        return None
    scale = _SCALES.get((match["scale"] or "").lower(), 1)
    return (int(match["whole"] or 0) + value) * scale * (-1 if match["minus"] else 1)
