"""Choices, regular expressions and grammars allow the texts that the client meant, and no other."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pdmesh.gateway.request import Choices, Grammar, Regex

from pdmesh.errors import RequestError
from pdmesh.sampling.params import MAX_GRAMMAR_CHARACTERS
from tests.support.matching import Matcher, grammar_of

ARITHMETIC = """
# Sums, with a rule that recurs.
root ::= sum-of ( "=" ws
                  number )?
sum-of ::= term ([-+] ws term)*   # A comment may have "quotes" and }.
term ::= number
    | "(" sum-of ")"
number ::= [0-9]{1,3}
ws ::= | " "
"""
SELECT = """
?select: "SELECT" column ("," column)*  // A comment may have } too.
column: CNAME | '*' | '"it\\'s"' | /[}]\\/+/
%import common.CNAME
%ignore " "
"""


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.text(max_size=6), min_size=1, max_size=3), st.text(max_size=2))
def test_a_choice_is_literal_text_whatever_its_characters(texts, other):
    texts += ['"|/\\', "\x7f\0\n", "<[1]>", "a.*"]
    matcher = Matcher(Choices(texts))
    assert all(map(matcher.allows, texts))
    for text in (other, texts[0] + other, "aa"):
        assert matcher.allows(text) == (text in texts)


@pytest.mark.parametrize(
    ("constraint", "allowed", "forbidden"),
    [
        (Regex(r"\d{3}-\w+"), ["123-a_"], ["123-", "x123-a", "123-a ", "١٢٣-a"]),
        (Regex(r"^a/b$|\Ac\Z"), ["a/b", "c"], ["a/bc"]),
        (Regex('a/ | "b"\nc\\\\'), ["a/ ", ' "b"\nc\\'], ["a", "b"]),
        (Regex("(?i)é*"), ["", "Éé"], ["e"]),
        (Regex(""), [""], ["a"]),
        (Grammar(ARITHMETIC), ["1", "(1+ 22)-3= 20"], ["1234", "(1", "1 +2"]),
        (Grammar(r'root ::= "\x41\u00e9\U0001F600\[\"\n" [^\]a-c/] [x\-z]'), ['Aé😀["\nd-'], []),
        (Grammar(r"root ::= [^\]a-c/] [x\-z-] ."), ["dz\n"], ["]xa", "bxa", "/xa", "dya"]),
        (Grammar('root ::= start "s"\nstart ::= [a-z]+'), ["cats"], ["cat"]),
        (Grammar('root ::= aB a_b\naB ::= "1"\na_b ::= "2"'), ["12"], ["11"]),
        (Grammar(SELECT), ["SELECT a, *", 'SELECT "it\'s",}//'], ["SELECT"]),
        (Grammar('%llguidance {}\nstart: "<a>" %json {"const": "}"}'), ['<a>"}"'], ["<a>"]),
    ],
)
def test_a_regex_or_a_grammar_describes_the_whole_answer(constraint, allowed, forbidden):
    assert list(filter(Matcher(constraint).allows, allowed + forbidden)) == allowed


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (Choices([]), "there must be at least one choice"),
        (Regex("(?=a)a"), "the regex can't be enforced: it has a lookahead or lookbehind"),
        (Regex(r"(a)\1"), "it has a backreference"),
        (Regex("a\\"), "it ends with a lone backslash"),
        (Grammar(""), "line 1: expected a rule"),
        (Grammar('top ::= "a"'), "there is no rule named root"),
        (Grammar('root ::= "a"\n  missing'), "line 2: there is no rule named missing"),
        (Grammar('root ::= "a"\nroot ::= "b"'), "line 2: root is defined twice"),
        (Grammar('root ::= "a'), 'line 1: " is never closed'),
        (Grammar(r'root ::= "\ud800"'), r"\ud800 stands for no character"),
        (Grammar("root ::= <[1]>"), "line 1: < is not GBNF"),
        (Grammar('start: "a"\n} | rule_0 | %lark {start: "b"'), "line 2: } closes nothing"),
        (Grammar('start: %lark {start: "a"'), "{ is never closed"),
        (Grammar('start: "a" /b'), "/ is never closed"),
        (Grammar("start: <think>"), "<think> would name a special token"),
        (Grammar("start: @other"), "@other is not supported"),
        (Grammar("start[temperature=2]: /a/"), "temperature is not supported"),
        (Grammar('%llguidance {"allow_invalid_utf8": true}\nstart: "a"'), "is not supported"),
        (Choices([""] * (MAX_GRAMMAR_CHARACTERS + 1)), "at most 262144 characters"),
        (Regex("a" * (MAX_GRAMMAR_CHARACTERS + 1)), "at most 262144 characters"),
        (Grammar("#" * (MAX_GRAMMAR_CHARACTERS + 1)), "at most 262144 characters"),
    ],
)
def test_a_bad_constraint_is_refused_with_its_field_and_its_fault(constraint, message):
    with pytest.raises(RequestError, match=f"^field: .*{re.escape(message)}"):
        grammar_of(constraint)
