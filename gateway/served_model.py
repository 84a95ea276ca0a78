"""One model as the gateway serves it: its name, tokenizer, chat template, grammars and router.

The gateway needs a model's vocabulary and context length, and nothing of its architecture.
"""

from pathlib import Path

from pdmesh.checkpoint.limits import read_limits
from pdmesh.config.settings import GatewaySettings

from .preprocessor import Preprocessor
from .routing.router import Router
from .sampling_defaults import SamplingDefaults
from .text.chat_template import ChatSettings, load_chat_template
from .text.grammar_checker import GrammarChecker
from .text.tokenizer import load_tokenizer


class ServedModel:
    def __init__(self, settings: GatewaySettings, folder: Path) -> None:
        limits = read_limits(folder, settings.model, settings.model_overrides)
        self.settings = settings
        """The gateway's settings, as they hold for this model."""
        self.name = settings.model_name
        self.vocab_size = limits.vocab_size
        self.max_context_length = limits.context_length
        """The checkpoint's own limit. Requests are held to `context_length`."""
        self.tokenizer = load_tokenizer(folder)
        self.chat_template = load_chat_template(
            folder,
            ChatSettings(
                settings.tool_call_parser, settings.reasoning_parser, settings.chat_template
            ),
        )
        self.sampling_defaults = SamplingDefaults.read(settings, folder)
        self.grammars = GrammarChecker(folder, limits.vocab_size)
        self.router = Router(settings, self.tokenizer.digest)

    def context_length(self) -> int:
        """Returns the longest context that a decode worker offers now, or 0 if there is none."""
        return self.router.context_length()

    def preprocessor(self) -> Preprocessor:
        """Returns what a job needs to know of the model as it is served now."""
        return Preprocessor(
            model_name=self.name,
            vocab_size=self.vocab_size,
            served_context_length=self.context_length(),
            checkpoint_context_length=self.max_context_length,
            tokenizer=self.tokenizer,
            chat_template=self.chat_template,
            sampling_defaults=self.sampling_defaults,
        )
