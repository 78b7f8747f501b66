import json
import shlex
import subprocess
import sys

import pytest

from longcat_ascend.checkpoint.presets import LONGCAT_2_0, LONGCAT_2_5, PUBLISHED
from longcat_ascend.checkpoint.synthetic import write_sparse
from longcat_ascend.cli import main
from longcat_ascend.spec.layouts import GIVES_UP

FULL = 983_040


@pytest.fixture
def config(tmp_path):
    folder = tmp_path / "it's $(a) model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(PUBLISHED))
    return folder / "config.json"


@pytest.fixture
def ask(config, capsys):
    def answer(words, source=config):
        status = main(["plan", str(source), *shlex.split(words), "--json"])
        found = json.loads(capsys.readouterr().out)
        assert status == (0 if found["fits"] else 1)
        return found

    return answer


@pytest.mark.parametrize("chip", ["A2", "A3"])
@pytest.mark.parametrize("mtp", ["", "--mtp", "--no-mtp"])
@pytest.mark.parametrize("words", ["--devices 2", "--devices 1 --quantization w8a8"])
def test_the_smallest_set_ups_hold_256k_tokens(ask, chip, mtp, words):
    answer = ask(f"--chip {chip} {words} {mtp}")
    assert 262_144 <= answer["max_context"] < FULL
    assert answer["host_memory"]["n-gram tables"] == pytest.approx(58.5 * 2**30, rel=1e-3)
    assert sum(answer["device_memory"].values()) == answer["device_total"]
    assert answer["concurrency"][str(answer["max_context"])] == 1


@pytest.mark.parametrize(
    ("words", "tables", "asks_for_it"),
    [
        ("--devices 8", "device", False),
        ("--devices 4", "host", True),
        ("--devices 2 --quantization w8a8", "host", False),
    ],
)
def test_the_full_context_wherever_memory_allows(ask, words, tables, asks_for_it):
    answer = ask(f"--chip A2 {words}")
    assert (answer["max_context"], answer["ngram_tables"], answer["alternatives"]) == (FULL, tables, {})
    assert (f"--max-model-len {FULL}" in answer["command"]) == asks_for_it


def test_the_command_keeps_a_path_as_one_word(ask, config):
    folder = str(config.parent)
    plain, named = ask("--chip A2 --devices 2 --no-mtp"), ["--served-model-name", "longcat"]
    assert shlex.split(plain["command"]) == ["vllm", "serve", folder, "--tensor-parallel-size", "2", *named]
    w8a8 = ask("--chip A2 --devices 1 --quantization w8a8")
    assert shlex.split(w8a8["quantize_command"])[1:] == ["quantize", folder, shlex.split(w8a8["command"])[2]]


def test_a_w8a8_folder_is_recognised_and_vllm_reads_the_command_as_planned(ask, tmp_path):
    from vllm import EngineArgs
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    words = "--chip A3 --devices 4 --data-parallel 2 --mtp --kv-cache-dtype int8 --indexer-kv-dtype int8"
    words += " --context 300000 --max-num-seqs 32 --ngram-tables device"
    answer = ask(words, write_sparse(tmp_path / "w8a8", PUBLISHED, quantized=True))
    assert (answer["weights"], answer["quantize_command"]) == ("w8a8", None)
    variable, _, _, *flags = shlex.split(answer["command"])
    read = EngineArgs.from_cli_args(make_arg_parser(FlexibleArgumentParser()).parse_args(flags))
    assert variable == "LONGCAT_ASCEND_NGRAM_TABLES=device"
    assert (read.tensor_parallel_size, read.data_parallel_size, read.max_model_len) == (2, 2, 300_000)
    assert (read.kv_cache_dtype, read.attention_config.indexer_kv_dtype, read.max_num_seqs) == ("int8", "int8", 32)
    assert read.speculative_config == {"method": "mtp", "num_speculative_tokens": 3}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--chip A2 --devices 1", "--quantization w8a8"),
        ("--chip A2 --devices 2 --ngram-tables device", "--ngram-tables host"),
        ("--chip A2 --devices 2 --context 900000", "--devices 4"),
        ("--chip A2-32GB --devices 1 --mtp", "--devices 2 --quantization w8a8"),
    ],
)
def test_when_it_does_not_fit_every_alternative_does(ask, words, expected):
    answer = ask(words)
    assert (answer["fits"], answer["command"]) == (False, None)
    assert expected in answer["alternatives"]
    for change, context in answer["alternatives"].items():
        changed = ask(f"{words} {change}")
        assert (changed["fits"], changed["max_context"]) == (True, context)


@pytest.mark.parametrize("chip", ["A2", "A3"])
@pytest.mark.parametrize(("devices", "used"), [(3, 2), (7, 4), (12, 8), (16, 16), (24, 16), (48, 32), (192, 128)])
def test_devices_that_one_engine_cannot_use_are_left_over(ask, chip, devices, used):
    answer = ask(f"--chip {chip} --devices {devices}")
    assert (answer["tensor_parallel"] * answer["data_parallel"], answer["unused_devices"]) == (used, devices - used)


@pytest.mark.parametrize(
    ("devices", "context", "requests"), [(8, 60_000, 60), (8, 131_072, 30), (16, 8192, 900), (4, 4096, 1)]
)
def test_a_load_gets_the_fastest_layout_that_holds_it(ask, devices, context, requests):
    words = f"--chip A3 --devices {devices} --context {context}"
    answer = ask(f"{words} --concurrency {requests}")
    best, *others = answer["layouts"]
    assert answer["fits"] and answer["concurrency"][str(context)] == best["holds"] >= requests
    assert (answer["weights"], "int8" in answer["command"]) == ("bfloat16", False)
    assert {layout["kind"] for layout in others} | {best["kind"]} == set(GIVES_UP)
    assert all(
        other["holds"] < requests or other["tokens_per_second"] <= best["tokens_per_second"] + 10 for other in others
    )
    for layout in answer["layouts"]:  # its flags, given back to `plan`, describe the same engine
        again = ask(f"{words} --devices {layout['devices_each']} {layout['flags']}")
        assert again["concurrency"][str(context)] * layout["replicas"] == layout["holds"]


def test_it_never_quantises_unasked(ask, config, capsys):
    words = "--chip A2 --devices 8 --context 60000 --concurrency 200"
    answer = ask(words)
    assert (answer["fits"], answer["command"], answer["weights"]) == (False, None, "bfloat16")
    assert any(not change.startswith("--devices") for change in answer["alternatives"])
    assert all(ask(f"{words} {change}")["fits"] for change in answer["alternatives"])
    assert main(["plan", str(config), *words.split()]) == 1
    assert "only if quantised" in capsys.readouterr().out


def test_a_layout_that_the_user_gives_is_kept(ask):
    answer = ask("--chip A2 --devices 8 --context 60000 --concurrency 200 -tp 8 -dcp 1")
    assert (answer["fits"], [layout["kind"] for layout in answer["layouts"]]) == (False, ["tensor parallel"])


def test_replicas_get_their_own_devices_and_ports(ask):
    answer = ask("--chip A2 --devices 8 --concurrency 16 -tp 4 -dp 1")
    first, second = map(shlex.split, answer["commands"])
    assert {"ASCEND_RT_VISIBLE_DEVICES=0,1,2,3", "8000"} <= set(first)
    assert {"ASCEND_RT_VISIBLE_DEVICES=4,5,6,7", "8001"} <= set(second)


def test_without_a_load_it_names_layouts_that_hold_far_more(ask):
    answer = ask("--chip A3 --devices 8")
    holds = {layout["kind"]: layout["holds"] for layout in answer["layouts"]}
    assert min(holds["sharded KV cache"], holds["data parallel"]) > 4 * answer["concurrency"]["131072"]


@pytest.mark.parametrize(("chip", "nodes"), [("A2", 8), ("A3", 4)])
def test_a_large_sibling_gets_its_full_context_on_64_devices(ask, config, chip, nodes):
    config.write_text(json.dumps(LONGCAT_2_5))
    answer = ask(f"--chip {chip} --devices 64 --quantization w8a8")
    assert (answer["max_context"], len(answer["commands"])) == (524_288, nodes)
    assert ["--headless" in command for command in answer["commands"]] == [False] + [True] * (nodes - 1)


@pytest.mark.parametrize(
    ("model", "chip", "context"),
    [(LONGCAT_2_0, "A3", 32_768), (LONGCAT_2_5, "A2", 32_768), (LONGCAT_2_5, "A2", 524_288)],
)
def test_asking_for_more_requests_never_leaves_room_for_fewer(ask, config, model, chip, context):
    config.write_text(json.dumps(model))
    words = f"--chip {chip} --devices 64 --quantization w8a8"
    unasked = ask(words)["concurrency"][str(context)]
    assert ask(f"{words} --context {context} --concurrency {unasked}")["fits"]
    assert ask(f"{words} --context {context} --concurrency 5000")["concurrency"][str(context)] >= unasked


def test_each_node_is_told_its_variables(config, capsys):
    assert main(["plan", str(config), "--chip", "A2", "--devices", "16"]) == 0
    output = capsys.readouterr().out
    assert "export VLLM_HOST_IP=NODE_ADDRESS " in output and " HCCL_CONNECT_TIMEOUT=1800" in output
    assert "LEADER_ADDRESS is the first node's" in output


def test_quantising_a_hub_model_leaves_its_name_to_the_hub(ask, config, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: config.parent)
    answer = ask("--chip A2 --devices 1 --quantization w8a8", "owner/model")
    assert answer["quantize_command"] == "longcat-ascend quantize owner/model model-w8a8"


def test_it_reads_the_flags_that_it_prints(ask):
    first = ask("--chip A2 --devices 2 --int8-caches --no-mtp")
    assert ask(f"--chip A2 --devices 2 {first['flags']}")["command"] == first["command"]


@pytest.mark.parametrize("count", ["256K", "256k", "25.6k", "0.5m", "4096"])
def test_a_count_of_tokens_is_read_as_vllm_reads_it(ask, count):
    from vllm.utils.argparse_utils import human_readable_int

    assert f" {human_readable_int(count)} " in ask(f"--chip A2 --devices 8 --max-model-len {count}")["command"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-tp 16 --kv-offloading-size 100", "spans nodes"),
        ("--max-num-seqs 512 --max-num-batched-tokens 256", "only 256 tokens"),
        ("--context 900000 --max-model-len 2000", "above --max-model-len"),
    ],
)
def test_settings_that_the_engine_would_refuse_never_fit(config, capsys, words, cause):
    assert main(["plan", str(config), "--chip", "A2", "--devices", "16", *words.split()]) == 2
    assert cause in capsys.readouterr().err


def test_the_text_gives_the_command_or_what_would_fit(ask, config, capsys):
    command = ask("--chip A2 --devices 2")["command"]
    for words, status, said in [("2", 0, command), ("1", 1, "--devices 2"), ("1 --memory 0.5", 1, "Nothing fits")]:
        assert main(["plan", str(config), "--chip", "A2", "--devices", *words.split()]) == status
        assert said in capsys.readouterr().out


@pytest.mark.parametrize(
    "words",
    ["--devices 0", "--memory nan", "--context 983041", "--data-parallel 9", "--max-num-seqs 0", "--concurrency 0"],
)
def test_a_bad_number_is_named(config, capsys, words):
    assert main(["plan", str(config), "--chip", "A2", "--devices", "8", *words.split(), "--json"]) == 2
    output = capsys.readouterr()
    assert (output.out, words.split()[0] in output.err) == ("", True)


def test_sizes_that_the_ops_refuse_are_refused(config, capsys):
    config.write_text(json.dumps(PUBLISHED | {"kv_lora_rank": 256}))
    assert main(["plan", str(config), "--chip", "A2", "--devices", "8"]) == 2
    assert "kv_lora_rank" in capsys.readouterr().err


def test_it_needs_neither_torch_nor_vllm(config):
    script = "import sys; sys.modules.update(torch=None, vllm=None); import longcat_ascend.cli as c; exit(c.main())"
    words = ["plan", config, "--chip", "A2", "--devices", "2"]
    child = subprocess.run([sys.executable, "-E", "-c", script, *words], capture_output=True, text=True)
    assert (child.returncode, child.stderr) == (0, "")
