import base64

import pytest

from budget_otel.models import estimate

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
        ({"inlineData": {"mimeType": "image/png", "data": MEGABYTE}}, 5000),
        ({"inline_data": {"mime_type": "application/pdf", "data": PDF}}, 12_000),
        ({"fileData": {"mimeType": "application/pdf", "fileUri": "gs://a.pdf"}}, 20_000),
        ({"image": {"format": "png", "source": {"bytes": MEGABYTE}}}, 5000),
        ({"document": {"format": "pdf", "source": {"bytes": PDF}}}, 12_000),
    ],
)
def test_attachments_are_not_counted_as_text(block, tokens):
    assert estimate.input_of([block]).tokens == tokens


def test_a_text_document_is_counted_as_text():
    assert (
        estimate.input_of({"type": "document", "source": {"type": "text", "data": "1" * 90_000}}).tokens
        >= 89_000
    )
