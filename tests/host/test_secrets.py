import json

import pytest

from longcat_ascend.host.secrets import without_secrets


@pytest.mark.parametrize("key", ["sk-abcdef123\n", " sk-abcdef123\r\n", "sk-abc\ndef123", 'sk-"é\\def123'])
@pytest.mark.parametrize("quote", [str, repr, json.dumps, lambda text: repr(text.encode())])
def test_a_key_is_hidden_however_an_error_quotes_it(monkeypatch, key, quote):
    monkeypatch.setenv("A_TOKEN", "sk-abc")
    monkeypatch.setenv("VLLM_API_KEY", key)
    shown = without_secrets(quote(f"Bearer {key}"))
    assert "<VLLM_API_KEY>" in shown and "def123" not in shown
