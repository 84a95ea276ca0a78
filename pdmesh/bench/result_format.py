"""The fields of result.json that tables and plots are made from. A result may have any others."""

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pdmesh.recipes.sections import Phase


class _Part(BaseModel):
    """JSON has one type of number, so a count may be written as 8.0."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Settings(_Part):
    input_len: float
    output_len: float
    length_ratio: float
    concurrency: list[float]
    rate: list[float | None]
    trace: str | None
    phase: Phase
    ttft_limit_ms: float
    gap_limit_ms: float


class _Point(_Part):
    concurrency: float | None
    rate: float | None
    requests: float = Field(gt=0)
    failed: float
    good_requests: float
    requests_per_s: float
    input_tokens_per_s: float
    output_tokens_per_s: float
    goodput_per_s: float
    first_token_p50_ms: float | None
    first_token_p99_ms: float | None
    gap_p50_ms: float | None
    gap_max_ms: float | None
    role_use: dict[str, float] | None = None


class _Benchmark(_Part):
    settings: _Settings
    points: list[_Point]


class _Worker(_Part):
    role: str
    num_replicas: float = 1
    ranks_per_replica: float = 1


class _Result(_Part):
    name: str
    status: str
    error: str | None = None
    model: str | None = None
    simulated: bool = False
    workers: list[_Worker] = []
    benchmark: _Benchmark | None = None


def find_fault(result: object) -> str | None:
    """Names the first field that is missing, or that has the wrong type."""
    try:
        _Result.model_validate(result)
    except ValidationError as error:
        problem = error.errors()[0]
        return f"{'.'.join(map(str, problem['loc']))}: {problem['msg'].lower()}"
    return None
