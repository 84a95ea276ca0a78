"""The public traces' formats, and rows that exceed the context."""

import json
import os
import tracemalloc

import pytest

from pdmesh.bench import describe
from pdmesh.bench.sweep import Sweep
from pdmesh.errors import StartupError
from pdmesh.recipes.sections import Benchmark
from tests.support.shared import shared_data

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
BURST = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
PLANNED = [(0, 1300, 40), (1.5, 20, 3)]


def json_lines(*rows, **extra):
    columns = ("timestamp", "input_length", "output_length", "hash_ids")
    return "\n".join(json.dumps(dict(zip(columns, row, strict=False)) | extra) for row in rows)


def azure(first, second):
    return f'{AZURE}"{first}",1300,40\n"{second}",20,3\n'


@pytest.fixture
def sweep(tmp_path):
    def sweep(text, **settings):
        (tmp_path / "trace").write_text(text)
        return Sweep(Benchmark(trace=str(tmp_path / "trace"), **settings))

    return sweep


def planned(replay):
    return [(round(each.due_s, 4), each.input_len, each.output_len) for each in replay.requests]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Mooncake", json_lines((2500, 20, 3), (1000, 1300, 40))),
        ("Mooncake", 'timestamp,input_length,output_length,hash_ids\n0,1300,40,"[1]"\n1500,20,3,'),
        ("Qwen-Bailian", json_lines((0.25, 1300, 40), (1.75, 20, 3), parent_chat_id=-1)),
        ("Azure", azure("2023-11-16 23:59:59.6805900", "2023-11-17 00:00:01.1805900")),
        ("Azure", azure("2024-05-10 00:00:00+00:00", "2024-05-10 00:00:01.500000+00:00")),
        ("Azure", azure("2024-10-15T12:00:00Z", "2024-10-15T17:30:01.5+0530")),
        ("Azure", azure("16.11.2023 9:00:00", "16.11.2023 9:00:01,5")),
        ("Azure", azure("11/16/2023 11:59:59 AM", "11/16/2023 12:00:00.5 PM")),
        ("Azure", azure("2024/05/10 00:00:00 UTC", "May 10, 2024 00:00:01.5")),
        ("BurstGPT", f"{BURST}5,ChatGPT,1300,40,1340,API log\n6.5,GPT-4,20,3,23,API log\n"),
        ("BurstGPT", "timestamp;request_tokens;response_tokens\n5;1 300;4,0E+01\n6,5;20,0;3\n"),
        ("BurstGPT", 'Timestamp, Request tokens, Response tokens\n5, "1,300", 40\n6.5, 20, 3\n'),
    ],
)
def test_every_format_and_spelling_gives_the_same_requests(sweep, name, text):
    replay = sweep(text).replay(4096)
    assert (replay.summary["format"], planned(replay)) == (name, PLANNED)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (json_lines((0, 1, 1), (float("inf"), 1, 1)), "line 2: timestamp: .* finite"),
        (json_lines((float("nan"), 1, 1)), "line 1: timestamp: .* finite"),
        (json_lines((-1, 1, 1)), "line 1: timestamp: .* greater than or equal to 0"),
        (json_lines((0, float("inf"), 1)), "line 1: input_length: .* finite"),
        (f"{BURST}Infinity,GPT-4,1,1,2,API log", "line 2: Timestamp: .* finite"),
        (f"{BURST}1,GPT-4,1,NaN,2,API log", "line 2: Response tokens: .* finite"),
        (f"{BURST}1,GPT-4,-5,1,2,API log", "line 2: Request tokens: .* greater than or equal"),
        (f"{BURST}1,GPT-4,2.000,1,2,API log", "line 2: Request tokens: .* decimals or thousands"),
        (f'{BURST}"1,250",GPT-4,2,1,3,API log', "line 2: Timestamp: .* decimals or thousands"),
        (f"{BURST}1,GPT-4,2,0,2,API log", "no row .* has both a prompt and an answer"),
        (f"{AZURE}05/10/2024 00:00:01,1,1", "line 2: .* may be 2024-05-10 or 2024-10-05"),
        (f"{AZURE}15:46.7,1,1", "line 2: TIMESTAMP: expected a date and a time with seconds"),
        (f"{AZURE}2023-11-16 18:15,1,1", "line 2: TIMESTAMP: .* with seconds"),
        (f"{AZURE}1700158546,1,1", "line 2: TIMESTAMP: expected a date"),
        (f"{AZURE}Infinity,1,1", "line 2: TIMESTAMP: expected a date"),
        ("TIMESTAMP,ContextTokens\n", "line 1: the header has no column GeneratedTokens"),
    ],
)
def test_a_bad_or_ambiguous_value_is_an_error_with_the_line(sweep, text, expected):
    with pytest.raises(StartupError, match=expected):
        sweep(text, requests=1)


def test_failed_requests_in_a_trace_are_left_out_and_counted(sweep):
    rows = "1,GPT-4,0,0,0,API log\n2,GPT-4,9,0,9,API log\n3,GPT-4,9,1,10,API log\n"
    replay = sweep(BURST + rows, requests=1).replay(4096)
    assert (planned(replay), replay.summary["empty_rows"]) == ([(0, 9, 1)], 2)


LONG = json_lines((0, 90, 10), (1000, 380, 20), (2000, 10, 190), (3000, 150, 150))


def test_long_rows_are_an_error_with_the_count_and_the_option(sweep):
    with pytest.raises(StartupError, match=r"3 of 4 rows .* of 100 tokens.* 400.* --long-rows"):
        sweep(LONG).replay(100)


@pytest.mark.parametrize(
    ("long_rows", "expected", "said"),
    [
        ("skip", [(0, 90, 10)], "and skipped"),
        ("clip", [(0, 90, 10), (1, 80, 20), (2, 10, 90), (3, 50, 50)], "and clipped"),
        ("scale", [(0, 22, 2), (1, 95, 5), (2, 2, 48), (3, 38, 38)], "multiplied by 0.25"),
    ],
)
@pytest.mark.parametrize(("served", "given"), [(100, None), (100, 999), (999, 100), (None, 100)])
def test_long_rows_are_fitted_and_counted(sweep, long_rows, expected, said, served, given):
    replay = sweep(LONG, long_rows=long_rows, context_length=given).replay(served)
    assert planned(replay) == expected
    line = describe.trace({"settings": {"long_rows": long_rows}, "trace": replay.summary})
    assert "4 rows over 3 s; 3 longer than the context of 100 tokens" in line
    assert said in line


@pytest.mark.parametrize("long_rows", ["scale", "clip"])
def test_a_fitted_row_keeps_a_prompt_and_an_answer_in_any_context(sweep, long_rows):
    fitting = sweep(json_lines((0, 1, 999), (0, 999, 1), (0, 500, 500)), long_rows=long_rows)
    for context in range(2, 40):
        for request in fitting.replay(context).requests:
            assert 0 < request.input_len < request.num_tokens <= context


def test_an_option_for_long_rows_is_refused_where_it_could_do_nothing(sweep):
    with pytest.raises(StartupError, match="give --context-length"):
        sweep(LONG, long_rows="clip").replay(None)
    with pytest.raises(StartupError, match="skipping leaves none"):
        sweep(LONG, long_rows="skip").replay(50)
    with pytest.raises(ValueError, match="long_rows is for a trace only"):
        Benchmark(long_rows="skip")


@pytest.mark.parametrize(
    ("block_tokens", "extra", "context", "shared"),
    [(512, {}, 4096, 1024), (512, {}, 513, 256), (16, {"parent_chat_id": 0}, 4096, 32)],
)
def test_prompts_share_their_equal_blocks(sweep, block_tokens, extra, context, shared):
    rows = [(0, 4 * block_tokens, 4, ids) for ids in ([1, 2, 3, 4], [1, 2, 5, 6])]
    replaying = sweep(json_lines(*rows, **extra), long_rows="scale", seed=0)
    requests = replaying.replay(context).requests
    prompts = [replaying.prompts.make(request) for request in requests]
    assert [len(prompt) for prompt in prompts] == [2 * shared] * 2
    first, second = prompts
    assert first[:shared] == second[:shared]
    assert first[shared] != second[shared]


def test_a_long_trace_with_few_requests_takes_little_memory(tmp_path):
    with (tmp_path / "trace.csv").open("w") as file:
        file.write(BURST)
        file.writelines(f"{at},GPT-4,100,10,110,{'log' * 50}\n" for at in range(5000, 0, -1))
    tracemalloc.start()
    try:
        replay = Sweep(Benchmark(trace=file.name, requests=2)).replay(4096)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert planned(replay) == [(0, 100, 10), (1, 100, 10)]
    assert peak_bytes < os.path.getsize(file.name) / 3


@pytest.mark.parametrize(
    ("name", "second", "num_long"),
    [
        ("azure-2023/conv_first2000.csv", (4.3146, 396, 109), 0),
        ("azure-2023/code_first2000.csv", (0.052, 3180, 8), 0),
        ("mooncake/conversation_first2000.jsonl", (0, 7322, 490), 1015),
    ],
)
def test_a_public_trace_is_read_whole(name, second, num_long):
    settings = Benchmark(trace=str(shared_data("traces") / name), long_rows="clip")
    replay = Sweep(settings).replay(8192)
    assert (len(replay.requests), planned(replay)[1]) == (2000, second)
    assert replay.summary["long_rows"] == num_long
