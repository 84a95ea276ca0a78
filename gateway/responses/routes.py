"""The routes of OpenAI's Responses API."""

from starlette.routing import Route

from ..openai.routes import OpenAiApi


class ResponsesApi(OpenAiApi):
    def routes(self) -> list[Route]:
        return []
