import pytest

from analysis.io.redaction import redact


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://key:se/cret@bucket/run", "s3://key@bucket/run"),
        ("s3://key:12/3+4@bucket", "s3://key@bucket"),
        ("http://u:p@ss@host", "http://u@host"),
        ("http://u:p@ss/w?o#rd@host:5000/a", "http://u@host:5000/a"),
        ("http://u:12345@host", "http://u@host"),
        ("redis://:pw@[::1]:6379/0", "redis://@[::1]:6379/0"),
        ("mysql+pymysql://me@corp.org:pw@db/x", "mysql+pymysql://me@corp.org@db/x"),
        ("https://u:pw@example.org/model@v2", "https://u@example.org/model@v2"),
        ("postgresql://u:pw@db/x?user=a@b", "postgresql://u@db/x?user=a@b"),
        ("postgresql://db/x?password=p@s/s&sslmode=require", "postgresql://db/x?sslmode=require"),
        ("https://h/f?v=1&X-Amz-Signature=ab&sig=c%2F&api_key=d", "https://h/f?v=1"),
        ("https://h/f?next=https://g/?token=t", "https://h/f?next=https://g/"),
        ("Cannot open 'http://h?token=t': no.", "Cannot open 'http://h': no."),
        ("At http://h/?access_token=t. Ask a@b.org", "At http://h/. Ask a@b.org"),
        ("http://a:1,http://u:pw@b and s3://k:x/y@c", "http://a:1,http://u@b and s3://k@c"),
    ],
)
def test_secrets_are_removed_and_the_rest_stays(text, expected):
    assert redact(text) == expected
    assert redact(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "http://host:5000",
        "http://host:5000/models/net@champion",
        "http://me@host:5000/a@b?mail=me@example.org",
        "http://[::1]:5000/a@b",
        "s3://bucket/runs/12:30@night?region=eu-west-1&endpoint_override=127.0.0.1:9000",
        "abfs://container@account.dfs.core.windows.net/run",
        "sqlite:////home/me@corp/a:b@c/mlflow.db?timeout=5",
        "file://C:/Users/me@corp",
        "https://h/f?tokenizer=bert&max_tokens=5&sort_key=a",
        "Is it http://host:80? Write to me@example.org, with key=value.",
    ],
)
def test_text_without_secrets_is_unchanged(text):
    assert redact(text) == redact(text, "***") == text


def test_a_mask_shows_where_secrets_were():
    assert redact("http://u:p@ss@h?a=1&token=t", "***") == "http://u:***@h?a=1&token=***"
