"""Asks a task's questions of any server with OpenAI's API, and keeps every reply."""

import asyncio
import contextlib
import hashlib
import json

from pdmesh.bench.datasets import TASKS, Question
from pdmesh.bench.load import NO_PENALTIES
from pdmesh.client.gateway import GatewayClient, GatewayError, Json, ModelCard
from pdmesh.recipes.sections import Evaluation

DIGEST_CHARACTERS = 16


class Evaluator:
    def __init__(self, settings: Evaluation) -> None:
        self.settings = settings
        self._task = TASKS[settings.task](settings)

    async def run(self, gateway: GatewayClient, model: ModelCard) -> Json:
        """Returns the accuracy and every item, in the form that result.json has."""
        settings = self.settings
        concurrency = asyncio.Semaphore(settings.concurrency)

        async def score(index: int, question: Question, seed: int) -> Json:
            digest = hashlib.sha256(json.dumps(self._prompt(question)).encode()).hexdigest()
            item = {
                "index": index,
                "seed": seed,
                "prompt_digest": digest[:DIGEST_CHARACTERS],
                "expected": question.expected,
            }
            try:
                async with concurrency:
                    choice = await self._ask(gateway, model, question, seed)
            except GatewayError as error:
                return item | {"error": str(error), "is_right": False}
            text = (choice["message"]["content"] or "") if self._task.is_chat else choice["text"]
            answer = self._task.read_answer(text)
            reply = {"text": text, "finish_reason": choice["finish_reason"], "answer": answer}
            return item | reply | {"is_right": answer == question.expected}

        scores = [
            score(index, question, seed)
            for index, question in enumerate(self._task.questions[: settings.examples])
            for seed in range(settings.repeat)
        ]
        items = await asyncio.gather(*scores)
        errors = [item["error"] for item in items if "error" in item]
        right = [item for item in items if item["is_right"]]
        cut_short = [item for item in items if item.get("finish_reason") == "length"]
        return {
            "accuracy": len(right) / len(items),
            "cut_short": len(cut_short),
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
        self, gateway: GatewayClient, model: ModelCard, question: Question, seed: int
    ) -> Json:
        settings = self.settings
        task = self._task
        context_length = model.context_length
        body = {"model": model.name, **self._prompt(question)}
        max_tokens = settings.max_tokens
        # The prompt is counted only if its length in characters suggests that it may not fit.
        if context_length and len(json.dumps(body)) + max_tokens > context_length / 2:
            with contextlib.suppress(GatewayError):  # Not every server can count tokens.
                count = (await gateway.post("/tokenize", body))["count"]
                max_tokens = max(1, min(max_tokens, context_length - count))
        body |= {"max_tokens": max_tokens, "temperature": settings.temperature, "seed": seed}
        # A server that states its context is pdmesh, vLLM or SGLang. Each knows these fields, and
        # would otherwise take them from the checkpoint.
        if context_length:
            body |= NO_PENALTIES | {"top_k": -1, "min_p": 0.0}
        optional = {"stop": list(task.stop), "top_k": settings.top_k, "top_p": settings.top_p}
        body |= {name: value for name, value in optional.items() if value}
        path = "/v1/chat/completions" if task.is_chat else "/v1/completions"
        return dict((await gateway.post(path, body))["choices"][0])
