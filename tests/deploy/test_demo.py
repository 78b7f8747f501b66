import signal
import subprocess
from subprocess import PIPE

import psutil
import pytest

from longcat_ascend import reference
from longcat_ascend.demo.agreement import compare
from longcat_ascend.demo.client import ChatReply
from longcat_ascend.demo.server import _STAGES
from longcat_ascend.toy import CONVERSATIONS, toy_checkpoint


def test_the_comparison_notices_a_wrong_token_and_a_wrong_logprob():
    model, prompt = reference.load(toy_checkpoint()), [7, 30, 200, 41]
    tokens = model.generate(prompt, 4)
    best = model.logits(prompt + tokens)[len(prompt) - 1 : -1].log_softmax(-1).topk(5)

    def agrees(last_token, shift):
        logprobs = [
            dict(zip(ids.tolist(), (row + shift).tolist(), strict=True)) for row, ids in zip(*best, strict=True)
        ]
        return compare(toy_checkpoint(), [ChatReply(prompt, [*tokens[:-1], last_token], logprobs)]).holds

    assert agrees(tokens[-1], 0)
    assert not agrees(tokens[-1] ^ 1, 0)
    assert not agrees(tokens[-1], 2)


@pytest.mark.emulator
def test_the_demo_speaks_and_agrees():
    output = subprocess.run(["longcat-ascend", "demo"], stdout=PIPE, text=True, check=True).stdout
    for part in (*list(_STAGES.values())[:-1], CONVERSATIONS[0].answer, "npu_lightning_indexer", "They agree."):
        assert part in output


@pytest.mark.full
def test_ctrl_c_stops_the_server():
    command = ["env", "--default-signal=INT", "longcat-ascend", "demo"]  # a shell's background jobs inherit it ignored
    with subprocess.Popen(command, stdout=PIPE, text=True) as child:
        assert any(line.startswith("User:") for line in child.stdout)
        servers = psutil.Process(child.pid).children(recursive=True)
        child.send_signal(signal.SIGINT)
        assert child.wait(120) == 130
    assert servers
    assert not [process for process in psutil.wait_procs(servers, 10)[1] if process.status() != psutil.STATUS_ZOMBIE]
