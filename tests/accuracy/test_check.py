"""`longcat-ascend check` as a user runs it. Most of these need no engine: the server is the reference in bfloat16."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from longcat_ascend.accuracy import expected
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.cli import main
from longcat_ascend.host import local_server
from longcat_ascend.reference import load
from longcat_ascend.toy import toy_checkpoint
from longcat_ascend.toy.tokenizer import write_tokenizer

KEY = "a-key"


@contextlib.contextmanager
def serving(folder, context=4096, decode_bias=0.0, stuck_on=None, wrong_prompt=()):
    model = load(folder, torch.bfloat16)

    def choice(index, prompt, request):
        logits, new = model.logits(prompt).float(), []
        for _ in range(request["max_tokens"]):  # as in a real server, each token is picked from the logits reported
            new.append(stuck_on or int(logits[-1].argmax()))
            logits = torch.cat([logits, model.logits(prompt + new)[-1:].float()])
            logits[-1, ::2] += decode_bias
        if wrong_prompt and prompt[: len(wrong_prompt)] == wrong_prompt:
            logits[: len(wrong_prompt) - 1, ::2] += 3
        rows = [
            {token: float(row[token]) for token in (following, *row.topk(request["logprobs"]).indices.tolist())}
            for row, following in zip(logits.log_softmax(-1), (prompt + new)[1:], strict=False)
        ]
        scored, generated = rows[: len(prompt) - 1], rows[len(prompt) - 1 :]
        return {
            "index": index,
            "prompt_logprobs": [None, *({token: {"logprob": value} for token, value in r.items()} for r in scored)],
            "logprobs": {
                "tokens": [f"token_id:{token}" for token in new],
                "top_logprobs": [{f"token_id:{token}": value for token, value in r.items()} for r in generated],
            },
        }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply({"data": [{"id": "longcat", "max_model_len": context}]} if self.path == "/v1/models" else None)

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.reply({"choices": [choice(*one, request) for one in enumerate(request["prompt"])]})

        def reply(self, content):
            self.send_response(401 if self.headers["Authorization"] != f"Bearer {KEY}" else 200 if content else 404)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    with HTTPServer((local_server.HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://{local_server.HOST}:{server.server_port}"
        finally:
            server.shutdown()


def altered(folder, copy, name, change):
    shutil.copytree(folder, copy)
    shard = Checkpoint.open(copy).stored[name].shard
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    save_file(tensors | {name: change(tensors[name]).contiguous()}, shard)
    return copy


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_random(tmp_path_factory.mktemp("tiny"), "tiny")


@pytest.fixture
def check(capsys, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)

    def run(*words):
        status, (out, err) = main(["check", *map(str, words)]), capsys.readouterr()
        return status, err if status == 2 else json.loads(out) if "--json" in words else out

    return run


@pytest.fixture
def saved(check, tiny, tmp_path):
    assert check(tiny, "--save-reference", tmp_path / "saved")[0] == 0
    return tmp_path / "saved"


def test_a_sound_server_passes_with_no_npu_and_no_vllm(tiny):
    code = (
        "import sys; sys.modules.update(vllm=None, torch_npu=None); from longcat_ascend.cli import main; exit(main())"
    )
    bare = {"OMP_NUM_THREADS": "1", "VLLM_API_KEY": KEY, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    with serving(tiny) as url:
        command = [sys.executable, "-c", code, "check", tiny, "--url", f"{url}/v1/", "--json"]
        done = subprocess.run(command, env=bare, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["first_divergence"] is None


def test_a_server_with_other_weights_fails_alike_against_a_saved_reference(check, tiny, saved, tmp_path):
    with serving(altered(tiny, tmp_path / "other", "model.norm.weight", lambda gain: gain * 1.1)) as url:
        status, direct = check(tiny, "--url", url, "--json")
        assert check(tiny, "--url", url, "--reference", saved, "--json")[1]["findings"] == direct["findings"]
    assert (status, direct["first_divergence"]) == (1, "logits")
    assert [finding["passed"] for finding in direct["findings"]] == [False, True]


@pytest.mark.parametrize("stored", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.name)
def test_what_a_release_stored_still_opens_and_means_the_same(check, stored):
    """Each folder holds a release's own W8A8 checkpoint and its saved reference. Never make one again."""
    with serving(stored / "w8a8") as url:
        status, verdict = check(stored / "w8a8", "--url", url, "--reference", stored / "reference")
    assert status == 0, verdict


def test_a_server_that_is_wrong_only_in_decode_fails(check, tiny):
    with serving(tiny, decode_bias=1.0) as url:
        status, verdict = check(tiny, "--url", url)
    assert status == 1
    assert "decode against prefill: DIFFERS" in verdict


def test_a_server_with_right_logprobs_that_chooses_wrong_tokens_fails(check, tiny):
    with serving(tiny, stuck_on=7) as url:
        status, verdict = check(tiny, "--url", url)
    assert (status, "do not rank first" in verdict) == (1, True)


def test_one_wrong_prompt_cannot_hide_among_the_others(check, tiny, tmp_path):
    prompts = [list(range(first, first + 14)) for first in range(3, 400, 20)]
    (tmp_path / "mine.json").write_text(json.dumps(prompts))
    with serving(tiny, wrong_prompt=prompts[0]) as url:
        status, verdict = check(tiny, "--url", url, "--prompts", tmp_path / "mine.json")
    assert (status, "only in some prompts" in verdict) == (1, True)


def test_damaged_weights_are_neither_saved_as_a_reference_nor_blamed_on_the_server(check, tiny, tmp_path):
    damaged = altered(tiny, tmp_path / "damaged", "model.norm.weight", lambda gain: gain * torch.nan)
    with serving(tiny) as url:
        for words in (["--save-reference", tmp_path / "saved"], ["--url", url, "--html", tmp_path / "page"]):
            status, error = check(damaged, *words)
            assert (status, "weights are damaged" in error) == (2, True)
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("command", ["check", "doctor", "report"])
def test_an_unset_variable_is_not_taken_for_no_checkpoint(command, capsys):
    assert main([command, ""]) == 2
    assert "CHECKPOINT is empty" in capsys.readouterr().err


def test_a_server_that_cannot_be_checked_says_why(check, tiny, monkeypatch):
    with serving(tiny, context=64) as url:
        assert "Raise the server's 64" in check(tiny, "--url", url)[1]
        monkeypatch.setenv("VLLM_API_KEY", "another")
        assert "VLLM_API_KEY" in check(tiny, "--url", url)[1]
    with socket.socket() as deaf:
        deaf.bind((local_server.HOST, 0))
        assert "Cannot reach" in check(tiny, "--url", f"http://{local_server.HOST}:{deaf.getsockname()[1]}")[1]


def test_a_saved_reference_is_refused_for_anything_else(check, tiny, saved, tmp_path):
    def refusal(folder, file, *words):
        status, message = check(folder, "--reference", file, *words)
        assert status == 2
        return message

    def one_value(weight):
        weight[5, 7] += 1
        return weight

    (tmp_path / "more.jsonl").write_text("[5, 6, 7]")
    assert "other prompts" in refusal(tiny, saved, "--prompts", tmp_path / "more.jsonl")
    assert "other weights" in refusal(altered(tiny, tmp_path / "other", "lm_head.weight", one_value), saved)
    assert "not bfloat16, int8 latents" in refusal(tiny, saved, "--kv-cache-dtype", "int8")
    assert "not a saved reference" in refusal(tiny, next(tiny.glob("*.safetensors")))
    content, changed = saved.read_bytes(), tmp_path / "changed"
    changed.write_bytes(content[:-100])
    assert "not a whole one" in refusal(tiny, changed)
    changed.write_bytes(content[:-100] + bytes(100))
    assert "damaged" in refusal(tiny, changed)
    changed.write_bytes(content.replace(b'"F32"', b'"I32"', 1))
    assert "damaged" in refusal(tiny, changed)
    save_file(load_file(saved), changed, safe_open(saved, "pt").metadata() | {"longcat_ascend_reference": "2"})
    assert "format 2" in refusal(tiny, changed)


def test_a_large_checkpoint_is_told_from_another_by_samples(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(expected, "_HASHED_WHOLE", 0)
    other = altered(tiny, tmp_path / "other", "lm_head.weight", torch.neg)
    same = altered(tiny, tmp_path / "same", "lm_head.weight", torch.clone)
    ours, sames, others = (expected._fingerprint(Checkpoint.open(folder)) for folder in (tiny, same, other))
    assert ours == sames != others


def test_saving_loses_nothing(check, tiny, saved, tmp_path, monkeypatch):
    (tmp_path / "notes").write_text("mine")
    assert check(tiny, "--save-reference", tmp_path / "notes")[0] == 2
    assert (tmp_path / "notes").read_text() == "mine"

    def disk_full(_):
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", disk_full)
    assert check(tiny, "--save-reference", saved)[0] == 2
    assert saved.read_bytes() == before
    assert {path.name for path in tmp_path.iterdir()} == {"notes", "saved"}


def test_random_weights_fail_as_implausible_and_prompt_text_stays_text(check, tiny, tmp_path):
    folder, text = shutil.copytree(tiny, tmp_path / "<i>"), '</td><script>alert("{{ 1 }}")</script>'
    write_tokenizer(folder, 512)
    (tmp_path / "<b>.txt").write_text(f"{text}\na\n")
    with serving(folder) as url:
        status, verdict = check(folder, "--url", url, "--prompts", tmp_path / "<b>.txt", "--html", tmp_path / "page")
    assert (status, "AGREES" in verdict, "DIFFERS" in verdict) == (1, False, False)
    assert "IMPLAUSIBLE for a trained model: the English perplexity" in verdict
    assert "if the word embedding is not divided" in verdict
    parser, tags, data = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), data.append
    parser.feed((tmp_path / "page").read_text("utf-8"))
    assert text in data
    assert tags & {"svg", "script", "b", "i"} == {"svg"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-tp", "0"], "up to 64"),
        (["--url", "localhost"], "http://HOST:PORT"),
        (["-dp", "2"], "give --url"),
        (["--url", ""], "--url is empty"),
        (["--url", "localhost", "--level", "ops"], "only from end to end"),
        (["--html", "missing/page.html"], "Cannot write"),
        (["--prompts", "missing.txt"], "missing.txt"),
        (["--reference", "missing"], "does not exist"),
    ],
)
def test_bad_arguments_are_refused_before_any_engine_starts(check, tiny, words, message):
    status, said = check(tiny, *words)
    assert status == 2
    assert message in said


def test_the_whole_check_names_the_block_in_which_the_reference_differs(check, tmp_path):
    small, block = write_random(tmp_path / "small", num_layers=1), "layers.0.self_attn.0.indexer"
    other = altered(small, tmp_path / "other", f"model.{block}.weights_proj.weight", lambda weight: weight.roll(1, 0))
    status, report = check(small, "-tp", 1, "--reference", other, "--json", "--html", tmp_path / "page.html")
    assert status == 1, report
    assert report["first_divergence"] == block
    failed = [(finding["block"], finding["aspect"]) for finding in report["findings"] if not finding["passed"]]
    assert failed == [(block, "selection"), ("logits", "prefill against the reference")]
    assert {finding["level"] for finding in report["findings"]} == {"ops", "blocks", "end-to-end"}
    assert report["versions"]["vllm-ascend"]
    assert (report["paths"]["prolog"], report["paths"]["split_tokens"]) == (True, False)  # there is one rank
    assert f"Error by position: {block}" in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.full
def test_with_no_checkpoint_it_generates_one(check):
    status, verdict = check("-tp", 1, "--no-mtp", "--enforce-eager")
    assert status == 0
    assert verdict.startswith("AGREES")


@pytest.mark.full
def test_a_real_server_passes(check, tmp_path):
    port, toy = local_server.free_port(), toy_checkpoint()
    command = ["vllm", "serve", str(toy), "--host", local_server.HOST, "--port", str(port), "--max-num-seqs", "4"]
    command += ["--max-model-len", "1024", "--max-num-batched-tokens", "256"]
    command += ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}']
    with local_server.started(command, port, tmp_path / "log", {"VLLM_API_KEY": KEY}) as server:
        server.wait_until_healthy()
        status, report = check(toy, "--url", server.url, "--json")
    assert status == 0, report
    assert report["server_vllm"]
    assert report["mtp_tokens_per_step"] >= 1


@pytest.mark.full
def test_the_published_top_k_passes_with_mtp(check, tmp_path):
    """The only context here of over 2,048 tokens, which is where patches/draft_positions.py matters."""
    status, verdict = check(write_random(tmp_path, "narrow", num_layers=1), "-tp", 1)
    print(verdict)
    assert status == 0, verdict
