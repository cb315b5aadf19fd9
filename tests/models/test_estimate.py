import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from budget_otel.models import estimate
from budget_otel.models.stream import Reader
from examples.scripted_model import Reply, completions

MEGABYTE = base64.b64encode(bytes(range(256)) * 4096).decode()
PDF = base64.b64encode(b"%PDF-1.4" + b"<< /Type /Page >>" * 3 + b"<< /Type /Pages >>" + bytes(10**6)).decode()


@pytest.mark.parametrize(
    ("text", "at_least"),
    [("the quick fox ", 3), ("订单已经发货了", 14), ("1,2,3,4,", 8), ("🙂🚀", 6), ("заказ", 5)],
)
@pytest.mark.parametrize("times", [1, 50_000])
def test_text_is_estimated_high(text, at_least, times):
    assert at_least * times <= estimate.text_tokens(text * times) <= 3 * at_least * times


@pytest.mark.parametrize(
    ("block", "tokens"),
    [
        ({"type": "image", "source": {"type": "base64", "data": MEGABYTE}}, 5000),
        ({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{MEGABYTE}"}}, 5000),
        ({"type": "input_image", "file_id": "file_1"}, 5000),
        ({"type": "document", "source": {"type": "base64", "data": PDF}}, 12_000),
        ({"type": "file", "file": {"file_data": f"data:application/pdf;base64,{PDF}"}}, 12_000),
        ({"type": "document", "source": {"type": "url", "url": "a.pdf"}}, 20_000),
    ],
)
def test_attachments_are_not_counted_as_text(block, tokens):
    assert estimate.input_of([block]).tokens == tokens


def test_a_text_document_is_counted_as_text():
    assert (
        estimate.input_of({"type": "document", "source": {"type": "text", "data": "1" * 90_000}}).tokens
        >= 89_000
    )


@given(st.lists(st.integers(1, 400), min_size=1), st.sampled_from(["\n", "\r\n"]))
def test_a_stream_reads_the_same_however_it_is_cut(sizes, newline):
    body = {"model": "m", "stream_options": {"include_usage": True}}
    _, events = completions("id", body, Reply(text='"prompt_tokens": 9, "length"', chunks=3))
    lines = [f"data: {event if event == '[DONE]' else json.dumps(event)}{newline}" for event in events]
    data, reader, passed = (
        "".join(line + newline for line in lines).encode(),
        Reader(True, hide_usage=True),
        b"",
    )
    rest = data
    for size in [*sizes, len(data)]:
        passed += reader.feed(rest[:size])
        rest = rest[size:]
    spend, whole = reader.spend()
    assert passed + reader.end() == data.replace(lines[-2].encode(), b"")
    assert (spend.input, spend.output, spend.truncated, whole) == (10, 20, False, True)
