"""The reason why a model can't be served, with the other ways that may serve it."""

from collections.abc import Iterator
from contextlib import contextmanager

from pdmesh.errors import StartupError

TRY_TRANSFORMERS = "transformers may serve it, with --set workers.model_impl=transformers"
TRY_VLLM = "vLLM may serve it, with --set workers.engine=vllm"


class UnsupportedModelError(ValueError):
    def __init__(self, reason: str, *remedies: str) -> None:
        super().__init__("; ".join([reason, *remedies]))


@contextmanager
def refusing(model: str) -> Iterator[None]:
    """Turns an UnsupportedModelError into the error that stops a worker."""
    try:
        yield
    except UnsupportedModelError as error:
        raise StartupError(f"can't serve model {model}: {error}") from None


@contextmanager
def failing_as(reason: str, *remedies: str) -> Iterator[None]:
    """Refuses the model if another library's code raises anything, and quotes that error."""
    try:
        yield
    except (UnsupportedModelError, StartupError):
        raise
    except Exception as error:  # noqa: BLE001 - a model's code can raise any error
        text = " ".join(str(error).split())[:300]
        cause = f"{type(error).__name__}: {text}" if text else type(error).__name__
        raise UnsupportedModelError(f"{reason} ({cause})", *remedies) from None
