"""Asks llguidance, in the test's own process, which texts a request's constraint allows."""

import json
from types import SimpleNamespace

from llguidance import LLMatcher, LLTokenizer
from pdmesh.gateway.text.constraints import constraint_rule
from pdmesh.gateway.text.lark import LarkWriter

BYTES = LLTokenizer("byte")
NO_MARKERS = SimpleNamespace(marker_ids={})


def grammar_of(constraint):
    writer = LarkWriter(NO_MARKERS, (), "field")
    return writer.grammar(constraint_rule(constraint, writer))


class Matcher:
    def __init__(self, constraint):
        self._matcher = LLMatcher(BYTES, grammar_of(constraint), log_level=0)
        self.error = self._matcher.get_error()

    def allows(self, text):
        assert not self.error
        matcher = self._matcher.deep_copy()
        token_ids = list(text.encode())
        return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()

    def allows_value(self, value):
        return self.allows(json.dumps(value, ensure_ascii=False))
