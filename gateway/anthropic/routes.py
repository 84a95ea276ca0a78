"""The routes of Anthropic's Messages API."""

from starlette.routing import Route

from ..openai.routes import OpenAiApi


class AnthropicApi(OpenAiApi):
    def routes(self) -> list[Route]:
        return []
