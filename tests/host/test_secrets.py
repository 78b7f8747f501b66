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


def test_numbered_variables_and_a_password_with_a_slash_are_hidden(monkeypatch):
    monkeypatch.setenv("HF_TOKEN2", "hf_abcdefgh")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "harmless")
    shown = without_secrets("hf_abcdefgh harmless http://me:ab/cd@proxy:3128 http://host:80/path")
    assert shown == "<HF_TOKEN2> harmless http://<credentials>@proxy:3128 http://host:80/path"
