import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from budget_otel.models.ask import Grant
from budget_otel.providers.dialect import Target
from budget_otel.providers.endpoints import dialect_for
from budget_otel.providers.reader import Reader
from examples.scripted_model import Reply, wire_bytes

HI = [{"role": "user", "content": "hi"}]
CLAUDE = {"max_tokens": 500, "messages": HI}
GEMINI = {"contents": [{"role": "user", "parts": [{"text": "hi"}]}]}
BEDROCK = "/model/us.anthropic.claude-haiku-4-5-20251001-v1:0"
STREAMS = {
    "messages": ("/v1/messages", {"model": "scripted", "stream": True, **CLAUDE}),
    "chat": (
        "/chat/completions",
        {"model": "scripted", "messages": HI, "stream": True, "stream_options": {"include_usage": True}},
    ),
    "responses": ("/responses", {"model": "scripted", "input": "hi", "stream": True}),
    "gemini": ("/v1beta/models/gemini-2.5-flash:streamGenerateContent?alt=sse", GEMINI),
    "gemini array": ("/v1beta/models/gemini-2.5-flash:streamGenerateContent", GEMINI),
    "converse": (f"{BEDROCK}/converse-stream", {"messages": [{"role": "user", "content": [{"text": "hi"}]}]}),
    "invoke": (
        f"{BEDROCK}/invoke-with-response-stream",
        {"anthropic_version": "bedrock-2023-05-31", **CLAUDE},
    ),
    "llama": ("/model/meta.llama3-3-70b-instruct-v1:0/invoke-with-response-stream", {"prompt": "hi"}),
}
# The text quotes what marks usage and the ends of events, and has characters of several bytes.
REPLY = Reply(
    '"prompt_tokens": 9, "length"\n\ndata: 订单🙂', input_tokens=321, output_tokens=45, chunks=3, thinks=True
)
cuts = st.lists(st.integers(1, 300), min_size=1, max_size=60)


def read(name, data, sizes, grant=None, **changes):
    path, body = STREAMS[name]
    dialect = dialect_for(Target(path=path.partition("?")[0], raw=json.dumps(body | changes).encode()))
    dialect.rewritten(grant or Grant())
    reader, passed = Reader(dialect, {}), b""
    for size in [*sizes, len(data)]:
        passed, data = passed + reader.feed(data[:size]), data[size:]
    passed += reader.end()
    spend, whole = reader.spend()
    return passed, (spend.input, spend.output, spend.truncated, whole)


@pytest.mark.parametrize("name", STREAMS)
@given(cuts, st.booleans())
def test_a_stream_gives_the_same_usage_and_the_same_bytes_however_it_is_cut(name, sizes, crlf):
    data = wire_bytes(*STREAMS[name], REPLY)
    if crlf and not data.startswith(b"\0"):
        data = data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")
    assert read(name, data, sizes) == (data, (321, 45, False, True))


@given(cuts)
def test_a_usage_chunk_that_we_asked_for_is_taken_out_however_the_stream_is_cut(sizes):
    data = wire_bytes(*STREAMS["chat"], REPLY)
    (chunk,) = [event for event in data.split(b"\n\n") if b'"completion_tokens"' in event]
    passed, usage = read("chat", data, sizes, Grant(enforced=True), stream_options={})
    assert (passed, usage) == (data.replace(chunk + b"\n\n", b""), (321, 45, False, True))


@pytest.mark.parametrize("name", ["messages", "invoke"])
@given(cuts)
def test_a_last_answers_thinking_is_taken_out_however_the_stream_is_cut(name, sizes):
    data = wire_bytes(*STREAMS[name], REPLY)
    passed, usage = read(name, data, sizes, Grant(tools_off=True))
    assert (passed, usage) == (read(name, data, [], Grant(tools_off=True))[0], (321, 45, False, True))
    assert len(passed) < len(data)
    assert read(name, passed, [], Grant(tools_off=True))[0] == passed


def test_converses_reasoning_is_taken_out_of_a_last_answer_and_the_rest_numbered_again():
    def delta(index, **content):
        return {"contentBlockDelta": {"contentBlockIndex": index, "delta": content}}

    path, body = STREAMS["converse"]
    dialect = dialect_for(Target(path=path, raw=json.dumps(body).encode()))
    events = [delta(0, reasoningContent={"text": "Hm."}), {"contentBlockStop": {"contentBlockIndex": 0}}]
    assert [dialect.shown(each) for each in (*events, delta(1, text="Hi"))] == [
        None,
        None,
        delta(0, text="Hi"),
    ]


def test_a_running_count_before_the_first_chunk_is_not_the_usage():
    early = b'data: {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 0}}\n\n'
    path, body = STREAMS["chat"]
    reader = Reader(dialect_for(Target(path=path, raw=json.dumps(body).encode())), {})
    reader.feed(early)
    assert (reader.dialect.final, reader.dialect.over) == (False, False)
