import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from longcat_ascend.accuracy import prompts
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.synthetic import PUBLISHED
from longcat_ascend.errors import UserError

CONFIG = LongcatConfig.from_dict(PUBLISHED)
BYTES = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
BYTES.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
TEXTS = ["Hello, <b>world</b>", "你好\u2028世界"]


def read(tmp_path, name, content, tokenizer=BYTES):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [prompt.tokens for prompt in prompts.read_file(tmp_path / name, CONFIG, tokenizer)]


@pytest.mark.parametrize("tokenizer", [None, BYTES])
def test_built_in_prompts_cross_top_k_and_hold_an_eos(tokenizer):
    long = prompts.built_in(CONFIG, tokenizer)[0].tokens
    assert len(long) == 2304
    assert CONFIG.eos_token_id in long[: CONFIG.index_topk]


@pytest.mark.parametrize("start", ["", "\ufeff", "\n"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n"])
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("p.txt", str),
        ("p.jsonl", json.dumps),
        ("P.JSONL", lambda text: json.dumps({"id": 1, "prompt": text}, ensure_ascii=False)),
        ("p.ndjson", lambda text: json.dumps({"text": text})),
        ("p.jsonl", lambda text: json.dumps(BYTES.encode(text).ids)),
        ("p.jsonl", lambda text: json.dumps({"prompt_token_ids": BYTES.encode(text).ids})),
    ],
)
def test_every_form_gives_the_same_tokens(tmp_path, start, newline, name, form):
    content = start + "".join(form(text) + newline for text in TEXTS)
    assert read(tmp_path, name, content) == [BYTES.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize("indent", [None, 2, "\t"])
@pytest.mark.parametrize("form", [str, lambda text: {"prompt": text}, lambda text: BYTES.encode(text).ids])
def test_json_may_be_an_array_or_spread_over_lines(tmp_path, indent, form):
    expected = [BYTES.encode(text).ids for text in TEXTS]
    assert read(tmp_path, "p.json", json.dumps([*map(form, TEXTS)], indent=indent)) == expected
    assert read(tmp_path, "p.json", "\n".join(json.dumps(form(text), indent=indent) for text in TEXTS)) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.json", '[\n  "a",\n]', "not valid JSON .*line 3"),
        ("p.json", json.dumps(["a"] * 33), "1 to 32 prompts"),
        ("p.json", '["a", 5]', "prompt 2 holds no prompt"),
        ("p.txt", "\n\n", "0 entries"),
        ("p.txt", "a\n" * 33, "1 to 32 prompts"),
        ("p.txt", "a" * 8193, "8,192 in all"),
        ("p.txt", "a" * (1 << 21), "over 1 MiB"),
        ("p.txt", "hello".encode("utf-16"), "UTF-8"),
        ("p.txt", "hello".encode("utf-16-le"), "UTF-8"),
        ("p.txt", "你好".encode("gbk"), "UTF-8"),
        ("p.jsonl", '"a"\n{"prompt": ', "line 2 is not valid JSON"),
        ("p.jsonl", '{"question": "a"}', "line 1 holds no prompt"),
        ("p.jsonl", "[1.5, true]", "holds no prompt"),
        ("p.jsonl", "[]", "is empty"),
        ("p.jsonl", "[131072]", "outside 0..131071"),
        ("p.jsonl", '"\\ud800"', "surrogate"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_text_needs_a_tokenizer(tmp_path):
    with pytest.raises(UserError, match="no tokenizer.json"):
        read(tmp_path, "p.txt", "hello", tokenizer=None)
