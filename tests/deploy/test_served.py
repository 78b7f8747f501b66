"""One real server, started by the entrypoint from the rendered Compose file, as its clients see it."""

import json
import re
import subprocess
import sys
from typing import Annotated

import openai
import pydantic
import pytest
import requests

from longcat_ascend.host.local_server import session
from longcat_ascend.toy import CONVERSATIONS, toy_checkpoint
from tests.deploy.containers import KEY, compose_config, compose_server
from tests.serving.chat.clients import APIS, Reply, ask, tool_loop

TOY = {conversation.name: conversation for conversation in CONVERSATIONS}
CALLS = [("get_forecast", {"city": "北京", "days": 3}), ("book_table", {"place": "小猫饭店", "guests": 2})]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with compose_server(toy_checkpoint(), tmp_path_factory.mktemp("server")) as started:
        yield started


def create(server, name, **fields):
    conversation = TOY[name]
    client = openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False)
    )
    request = {
        "model": "longcat",
        "messages": conversation.messages,
        "tools": conversation.tools or openai.omit,
        "temperature": 0,
        "max_tokens": 80,
        "extra_body": {"chat_template_kwargs": conversation.chat_template_kwargs},
    }
    return client.chat.completions.create(**request | fields)


def joined(choices):
    """(reasoning, content, calls, finish reason), from one whole choice or from a stream's."""
    messages = [getattr(choice, "delta", None) or choice.message for choice in choices]
    calls = [call.function for message in messages for call in message.tool_calls or []]
    return (
        "".join(getattr(message, "reasoning", None) or "" for message in messages),
        "".join(message.content or "" for message in messages),
        [(call.name, json.loads(call.arguments)) for call in calls],
        choices[-1].finish_reason,
    )


def chat(server, name, stream=False, **fields):
    reply = create(server, name, stream=stream, **fields)
    return joined([chunk.choices[0] for chunk in reply] if stream else reply.choices)


both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def test_the_preflight_ran_and_composes_health_check_passes(server):
    assert re.search(r"^ok +ops .*^ok +checkpoint .*^Nothing failed", server.log.read_text(), re.MULTILINE | re.DOTALL)
    assert KEY not in server.log.read_text()
    config = compose_config(VLLM_API_KEY=KEY, WEIGHTS="/w", PORT=server.url.rpartition(":")[2])
    _, _, *arguments = config["services"]["engine"]["healthcheck"]["test"]
    subprocess.run([sys.executable, *arguments], check=True, env={})


@both_ways
def test_parallel_tool_calls(server, stream):
    assert chat(server, "tool_calls", stream) == ("", "", CALLS, "tool_calls")


@both_ways
def test_reasoning(server, stream):
    thought, answer = TOY["thinking"].answer.split("\n</longcat_think>\n")
    assert chat(server, "thinking", stream) == (thought, answer, [], "stop")


@both_ways
def test_a_cut_off_call_comes_back_as_text(server, stream):
    _, content, calls, finish = chat(server, "tool_calls", stream, max_tokens=6)
    assert content.startswith("<longcat_tool_call>get_forecast")
    assert TOY["tool_calls"].answer.startswith(content)
    assert (calls, finish) == ([], "length")


def test_required_with_one_call_only(server):
    assert chat(server, "tool_calls", tool_choice="required", parallel_tool_calls=False)[2] == CALLS[:1]


@both_ways
def test_a_named_strict_tool_is_called_though_the_model_would_rather_talk(server, stream):
    class Lamp(pydantic.BaseModel):
        room: Annotated[str, pydantic.Field(min_length=2, max_length=3)]

    schema = {"$ref": "#/$defs/Lamp", "$defs": {"Lamp": Lamp.model_json_schema()}}
    tools = [{"type": "function", "function": {"name": "lamp", "parameters": schema, "strict": True}}]
    named = {"type": "function", "function": {"name": "lamp"}}
    _, content, calls, _ = chat(server, "introduction", stream, tools=tools, tool_choice=named, max_tokens=200)
    [(name, arguments)] = calls
    assert (content, name) == ("", "lamp")
    Lamp.model_validate(arguments, strict=True)


@both_ways
@pytest.mark.parametrize("api", APIS)
def test_an_agents_tool_loop_hits_the_cache_on_every_later_turn(server, api, stream):
    _, *later = tool_loop(api, server.url, KEY, stream)
    assert min(later) >= 128


@pytest.mark.parametrize("api", APIS)
def test_the_thinking_switch(server, api):
    thought, answer = TOY["thinking"].answer.split("\n</longcat_think>\n")
    assert ask(api, server.url, KEY, TOY["thinking"].messages, thinking={"type": "enabled"}) == Reply(thought, answer)


def test_a_budget_ends_the_thought(server):
    thinking = {"type": "enabled", "budget_tokens": 4}
    reply = ask("chat", server.url, KEY, TOY["thinking"].messages, max_tokens=10, thinking=thinking)
    assert TOY["thinking"].answer.startswith(reply.reasoning)
    assert 0 < len(reply.reasoning) < len("A cat has four legs")


@pytest.mark.parametrize("name", ["introduction", "thinking"])
def test_structured_output_binds_the_answer_and_not_the_reasoning(server, name):
    schema = {"enum": ["cat", "dog"]}
    response_format = {"type": "json_schema", "json_schema": {"name": "pet", "schema": schema}}
    thought, content, _, _ = chat(server, name, response_format=response_format)
    assert json.loads(content) in schema["enum"]
    assert thought == TOY[name].answer.rpartition("\n</longcat_think>")[0]


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [5, 10**6]},
        {"prompt": [5, -1]},
        {"prompt": [2**70]},
        {"prompt": []},
        {"prompt": ""},
        {"prompt": [5] * 1025},
        {"prompt": [5], "logit_bias": {"1000000": 1}},
    ],
    ids=["id too high", "negative id", "huge id", "no ids", "no text", "too long", "bias out of range"],
)
def test_a_bad_request_gets_a_4xx_and_leaves_the_server_up(server, fields):
    def complete(body):
        return session(KEY).post(f"{server.url}/v1/completions", json=body | {"max_tokens": 1}, timeout=120)

    assert 400 <= complete(fields).status_code < 500
    assert complete({"prompt": [5]}).json()["usage"]["completion_tokens"] == 1


def test_every_route_but_health_and_metrics_needs_the_key(server):
    listed = re.findall(r"Route: (\S+), Methods: ([A-Z, ]*[A-Z])", server.log.read_text())
    routes = {(method, path) for path, methods in listed for method in methods.split(", ")}
    assert {("POST", "/invocations"), ("GET", "/health_generate"), ("POST", "/v1/chat/completions")} <= routes
    for key in (None, "wrong"):
        unguarded = {
            (method, path)
            for method, path in routes
            if session(key).request(method, server.url + path, timeout=60).status_code != 401
        }
        assert unguarded == {("GET", "/health"), ("GET", "/metrics")}
    assert session(KEY).post(f"{server.url}/invocations", json={"prompt": [5], "max_tokens": 1}, timeout=120).ok
    assert "vllm:num_requests_running" in session().get(f"{server.url}/metrics", timeout=60).text


def test_last_of_all_sigterm_finishes_running_requests_and_turns_new_ones_away(server):
    chunks = iter(create(server, "long", stream=True))
    first = next(chunks)
    server.process.terminate()
    try:
        while (status := session().get(f"{server.url}/health", timeout=60).status_code) == 200:
            pass
        assert status == 503
    except requests.ConnectionError:  # a real card may have finished already
        pass
    assert joined([chunk.choices[0] for chunk in (first, *chunks)]) == ("", TOY["long"].answer, [], "stop")
    assert server.process.wait(120) == 0
