"""Asks a task's questions of any server with OpenAI's API, and keeps every reply."""

import asyncio
import contextlib
import hashlib
import json

from pdmesh.bench.datasets import TASKS, Question
from pdmesh.client.gateway import Gateway, GatewayError, Json
from pdmesh.recipes.sections import Evaluation


class Exam:
    def __init__(self, settings: Evaluation) -> None:
        self._settings = settings
        self._task = TASKS[settings.task](settings)

    async def take(self, gateway: Gateway, model: str) -> Json:
        settings, room = self._settings, asyncio.Semaphore(self._settings.concurrency)
        context = (await gateway.get("/v1/models"))["data"][0].get("max_model_len")

        async def ask(index: int, question: Question, seed: int) -> Json:
            digest = hashlib.sha256(json.dumps(self._prompt(question)).encode()).hexdigest()[:16]
            item = {
                "index": index,
                "seed": seed,
                "prompt_digest": digest,
                "expected": question.expected,
            }
            try:
                async with room:
                    choice = await self._ask(gateway, model, context, question, seed)
            except GatewayError as error:
                return item | {"error": str(error), "is_right": False}
            text = choice["message"]["content"] or "" if self._task.is_chat else choice["text"]
            answer = self._task.read_answer(text)
            reply = {"text": text, "finish_reason": choice["finish_reason"], "answer": answer}
            return item | reply | {"is_right": answer == question.expected}

        questions = enumerate(self._task.questions[: settings.examples])
        items = await asyncio.gather(
            *(ask(*question, seed) for question in questions for seed in range(settings.repeat))
        )
        errors = [item["error"] for item in items if "error" in item]
        return {
            "accuracy": sum(item["is_right"] for item in items) / len(items),
            "cut_short": sum(item.get("finish_reason") == "length" for item in items),
            "failed": len(errors),
            "error": next(iter(errors), None),
            "items": items,
        }

    def _prompt(self, question: Question) -> Json:
        if not self._task.is_chat:
            return {"prompt": question.prompt}
        turn = {"role": "user", "content": question.prompt}
        return {"messages": [*self._task.earlier_turns, turn]}

    async def _ask(
        self, gateway: Gateway, model: str, context: int | None, question: Question, seed: int
    ) -> Json:
        settings, task = self._settings, self._task
        body = {"model": model, **self._prompt(question)}
        max_tokens = settings.max_tokens
        if context and len(json.dumps(body)) + max_tokens > context / 2:
            with contextlib.suppress(GatewayError):  # Not every server can count tokens.
                count = (await gateway.post("/tokenize", body))["count"]
                max_tokens = max(1, min(max_tokens, context - count))
        body |= {"max_tokens": max_tokens, "temperature": settings.temperature, "seed": seed}
        optional = {"stop": list(task.stop), "top_k": settings.top_k, "top_p": settings.top_p}
        body |= {name: value for name, value in optional.items() if value}
        path = "/v1/chat/completions" if task.is_chat else "/v1/completions"
        return dict((await gateway.post(path, body))["choices"][0])
