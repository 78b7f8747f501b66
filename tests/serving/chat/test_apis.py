"""The three APIs through their SDKs, with no engine: on the toy's template, and on a sibling's real one."""

import copy
import gzip
import json
import shutil
from pathlib import Path

import pytest
import xgrammar
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.renderers.params import ChatParams
from vllm.v1.engine.async_llm import AsyncLLM

from longcat_ascend.checkpoint import synthetic
from longcat_ascend.host.local_server import session
from longcat_ascend.serving.chat.markers import THINK, THINK_END
from longcat_ascend.serving.chat.schemas.ebnf import accepts
from longcat_ascend.toy import toy_checkpoint
from tests.serving.chat.clients import APIS, ERRORS, Reply, ask
from tests.serving.chat.scripted import KEY, scripted_server
from tests.serving.chat.syntax import written

REAL = Path(__file__).parents[4] / "shared/real/flash-lite"
FLAGS_OF_0_1_0 = (
    "--enable-auto-tool-choice --tool-call-parser longcat_xml --reasoning-parser longcat "
    "--middleware longcat_ascend.serving.auth.RequireKey"
)
ROUTES = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}, "count": {"type": "integer"}}}
THINKING = {"thinking": {"type": "enabled"}}

each_api = pytest.mark.parametrize("api", APIS)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def tool(**fields):
    return [{"type": "function", "function": {"name": "run", "parameters": SCHEMA} | fields}]


def with_real_tokenizer(folder):
    if not REAL.exists():
        pytest.skip("needs ../shared")
    synthetic.write_random(folder, "narrow", 0, vocab_size=131072, hidden_size=96, oe_vocab_size_ratio=1)
    (folder / "tokenizer.json").write_bytes(gzip.decompress((REAL / "tokenizer.json.gz").read_bytes()))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<longcat_s>", "eos_token": "</longcat_s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    shutil.copy(REAL / "chat_template.jinja", folder)
    return folder


@pytest.fixture(scope="module", params=["toy", "toy with the flags of 0.1.0", "real"])
def server(request, tmp_path_factory):
    folder = with_real_tokenizer(tmp_path_factory.mktemp("real")) if request.param == "real" else toy_checkpoint()
    with scripted_server(folder, *(FLAGS_OF_0_1_0.split() if "flags" in request.param else [])) as started:
        yield started


def reply_to(server, api, script, messages=HI, tools=None, **fields):
    server.engine.reply = script
    return ask(api, server.url, KEY, messages, tools, **fields)


def post(server, api, body):
    server.engine.reply, server.engine.prompt = "Hello.", None
    return session(KEY).post(server.url + ROUTES[api], json={"model": "longcat"} | body, timeout=60)


def whole_request(api):
    """A request with every optional field, and the paths of those fields."""
    text = {"type": "text", "text": "Look."}
    if api == "chat":
        call = {"id": "1", "type": "function", "function": {"name": "run", "arguments": "{}"}}
        turns = [
            {"role": "system", "content": "Be kind.", "name": "rules"},
            {"role": "user", "content": [text]},
            {"role": "assistant", "content": "Yes.", "reasoning": "Hm.", "refusal": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "name": "run", "content": "Done."},
        ]
        return {"messages": turns, "tools": tool(description="Runs.", strict=True), "tool_choice": "auto"} | THINKING
    if api == "responses":
        items = [
            {"role": "user", "content": [text | {"type": "input_text"}]},
            {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"role": "assistant", "content": "Yes."},
            {"type": "function_call", "call_id": "1", "name": "run", "arguments": "{}", "status": "completed"},
            {"type": "function_call_output", "call_id": "1", "output": "Done."},
        ]
        tools = [{"type": "function", **tool(description="Runs.", strict=True)[0]["function"]}]
        return {"input": items, "instructions": "Be kind.", "tools": tools, "tool_choice": "auto"} | THINKING
    use = {"type": "tool_use", "id": "1", "name": "run", "input": {}}
    turns = [
        {"role": "user", "content": [text]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, text, use]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": [text], "is_error": False}],
        },
    ]
    tools = [{"name": "run", "description": "Runs.", "input_schema": SCHEMA, "strict": True}]
    return {"messages": turns, "system": [text], "tools": tools, "tool_choice": {"type": "auto"}} | THINKING


def optional_paths(item, path=()):
    needed = {"type", "role", "call_id", "function"} | ({"messages", "input"} if not path else set())
    for key, value in item.items() if isinstance(item, dict) else enumerate(item) if isinstance(item, list) else ():
        if isinstance(key, str) and key not in needed and (key, value) != ("name", "run"):
            yield (*path, key)
        yield from optional_paths(value, (*path, key))


@each_api
def test_any_optional_field_may_be_absent_or_null(server, api):
    whole, failures = json.loads(json.dumps(whole_request(api))), {}
    for *parents, name in optional_paths(whole):
        prompts = []
        for is_null in (False, True):
            body = record = copy.deepcopy(whole) | ({"max_tokens": 9} if api == "messages" else {})
            for key in parents:
                record = record[key]
            record.update({name: None}) if is_null else record.pop(name)
            if not (response := post(server, api, body)).ok:
                failures[*parents, name, is_null] = response.text[:300]
            prompts.append(server.engine.prompt or "")
        if not {"parameters", "input_schema"} & set(parents):
            assert prompts[0] == prompts[1] and "None" not in prompts[0] and "null" not in prompts[0], (parents, name)
    assert not failures


def test_the_three_apis_give_one_prompt_in_which_a_result_has_its_calls_name(server):
    calls = [{"id": name * 2, "type": "function", "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name * 2, "content": f"of {name}"} for name in "ba"]
    prompts = set()
    for api in APIS:
        reply_to(server, api, "Hello.", [*HI, {"role": "assistant", "tool_calls": calls}, *results], tool())
        prompts.add(server.engine.prompt)
    [prompt] = prompts
    if "<longcat_observation>" in prompt:  # the dense sibling's template shows no names
        assert "b\nof b</longcat_tool_response><longcat_tool_response>a\nof a" in prompt


@each_api
@both_ways
def test_a_thought_text_and_typed_calls(server, api, stream):
    script = f"Two steps.\n{THINK_END}\nOn it.\n" + written("run", id=123, count="1,000") + written("run", count=7)
    calls = [("run", {"id": "123", "count": "1,000"}), ("run", {"count": 7})]
    reply = reply_to(server, api, script, tools=tool(), stream=stream, **THINKING)
    assert (reply, reply.cached_tokens) == (Reply("Two steps.", "On it.\n", calls), 0)


@each_api
@both_ways
@pytest.mark.parametrize("ending", ["", THINK_END], ids=["open", "closed"])
def test_a_call_that_ends_the_reply_inside_a_thought_is_a_call(server, api, stream, ending):
    script = "Let me see." + written("run", count=7) + ending
    reply = reply_to(server, api, script, tools=tool(strict=True), stream=stream, **THINKING)
    assert reply == Reply("Let me see.", "", [("run", {"count": 7})])


@each_api
def test_the_thinking_switch(server, api):
    def ending(**fields):
        reply_to(server, api, "Hello.", max_tokens=2000, **fields)
        return server.engine.prompt.rpartition("<longcat_assistant>")[2]

    assert ending() == ""
    assert ending(**THINKING) == ending(thinking={"type": "enabled", "budget_tokens": 1024}) == f"{THINK}\n"
    assert server.engine.sampling.thinking_token_budget == (None if api == "responses" else 1024)
    assert ending(thinking={"type": "disabled"}) == f"{THINK}\n\n{THINK_END}\n"
    assert ending(**THINKING, chat_template_kwargs={"enable_thinking": False}).endswith(f"{THINK_END}\n")
    with pytest.raises(ERRORS, match="400.*enabled"):
        ending(thinking=True)


def test_a_template_that_thinks_by_default(tmp_path):
    """As LongCat-2.0's does. Its prompt ends at the marker, with no line break."""
    template = tmp_path / "thinks.jinja"
    template.write_text(
        "<longcat_user>{{ messages[0].content }}<longcat_assistant><longcat_think>"
        "{{ '</longcat_think>' if enable_thinking is false else '' }}"
    )
    with scripted_server(toy_checkpoint(), "--chat-template", str(template)) as server:
        for api in APIS:
            for stream in (False, True):
                assert reply_to(server, api, f"\nHm.\n{THINK_END}\nYes.", stream=stream) == Reply("Hm.", "Yes.")
                assert reply_to(server, api, "Yes.", stream=stream, thinking={"type": "disabled"}) == Reply("", "Yes.")


@each_api
@pytest.mark.parametrize("role", ["user", "tool"])
def test_an_image_is_refused(server, api, role):
    pixel = "data:image/png;base64,AAAA"
    image = {
        "chat": {"type": "image_url", "image_url": {"url": pixel}},
        "responses": {"type": "input_image", "image_url": pixel},
        "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    }[api]
    with pytest.raises(ERRORS, match="400.*holds an image, but this server reads only text"):
        reply_to(server, api, "Hello.", [*HI, {"role": role, "content": [image], "tool_call_id": "1"}])


@each_api
@both_ways
def test_a_strict_tool_is_enforced_or_refused(server, api, stream):
    reply_to(server, api, "Hello.", tools=tool(strict=True), stream=stream)
    assert "count" in server.engine.sampling.structured_outputs.structural_tag
    unique = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(ERRORS, match="400.*run.*cannot be enforced.*uniqueItems"):
        reply_to(server, api, "Hello.", tools=tool(strict=True, parameters=unique), stream=stream)
    assert reply_to(server, api, "Hello.", tools=tool(parameters=unique), stream=stream).text == "Hello."


def grammar_allows(server, text):
    return accepts(xgrammar.Grammar.from_structural_tag(server.engine.sampling.structured_outputs.structural_tag), text)


def allowed_tools(api, mode, name):
    if api == "responses":
        return {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": name}]}
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tool(name=name)}}


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("mode", ["auto", "required"])
@both_ways
def test_only_allowed_tools_can_be_called(server, api, mode, stream):
    for strict in (False, True):
        request = {"tools": tool(strict=strict) + tool(name="other"), "stream": stream}
        reply = reply_to(server, api, written("run", count=7), tool_choice=allowed_tools(api, mode, "run"), **request)
        assert reply == Reply(calls=[("run", {"count": 7})])
        texts = (written("run", count=7), written("other"), written("run", count="many"), "Hello.")
        assert [grammar_allows(server, text) for text in texts] == [True, False, not strict, mode == "auto"]
    for choice, cause in ((allowed_tools(api, mode, "gone"), "gone"), ({"type": "file_search"}, "allowed_tools")):
        with pytest.raises(ERRORS, match=f"400.*{cause}"):
            reply_to(server, api, "Hello.", tool_choice=choice, **request)


def test_allowed_tools_reach_namespaces_and_tools_in_the_input(server):
    a, b, c = ({"type": "function", "name": name, "parameters": SCHEMA} for name in "abc")
    items = [{"type": "additional_tools", "role": "developer", "tools": [c]}, *HI]
    tools = [{"type": "namespace", "name": "fs", "description": "Files.", "tools": [a, b]}]
    choice = allowed_tools("responses", "auto", "a")
    assert post(server, "responses", {"input": items, "tools": tools, "tool_choice": choice}).ok
    assert [grammar_allows(server, written(name)) for name in ("fs__a", "fs__b", "c")] == [True, False, False]


def answer_format(api, schema):
    named = {"name": "answer", "schema": schema}
    return {
        "chat": {"response_format": {"type": "json_schema", "json_schema": named}},
        "responses": {"text": {"format": {"type": "json_schema", **named}}},
        "messages": {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
    }[api]


@each_api
@pytest.mark.parametrize("strict", [False, True])
def test_with_a_format_the_model_may_call_or_answer(server, api, strict):
    call = written("run", count=7)
    reply = reply_to(server, api, call, tools=tool(strict=strict), **answer_format(api, SCHEMA))
    assert reply.calls == [("run", {"count": 7})]
    assert [grammar_allows(server, text) for text in (call * 2, '{"count": 7}', "Hello.")] == [True, True, False]
    with pytest.raises(ERRORS, match="400.*cannot be combined with tools"):
        reply_to(
            server, api, call, tools=tool(strict=strict), **answer_format(api, {"type": "number", "multipleOf": 3})
        )


def test_with_a_format_calls_can_be_limited_to_one(server):
    reply_to(server, "chat", "{}", tools=tool(), parallel_tool_calls=False, response_format={"type": "json_object"})
    assert [grammar_allows(server, written("run") * count) for count in (1, 2)] == [True, False]


@each_api
@both_ways
def test_a_name_that_a_call_cannot_hold_is_refused(server, api, stream):
    with pytest.raises(ERRORS, match="400.*cannot be named.*get weather"):
        reply_to(server, api, "Hello.", tools=tool(name="get weather"), stream=stream)


def texts(kind):
    return [{"type": kind, "text": text} for text in ("FIRST", "SECOND")]


def result_of(block):
    return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [block]}]}


def post_turns(server, api, turns):
    fields = {"input": [*HI, *turns]} if api == "responses" else {"messages": [*HI, *turns], "max_tokens": 9}
    return post(server, api, fields)


FOUND = {"type": "search_result", "source": "FIRST", "title": "It", "content": texts("text")[1:]}
OLD_CALL = {"role": "assistant", "function_call": {"name": "FIRST"}}
REFUSAL = [*texts("output_text")[:1], {"type": "refusal", "refusal": "SECOND"}]


@pytest.mark.parametrize(
    ("api", "turns"),
    [
        ("messages", [result_of(FOUND)]),
        ("messages", [{"role": "user", "content": [FOUND]}]),
        ("chat", [OLD_CALL, {"role": "function", "name": "FIRST", "content": "SECOND"}]),
        ("chat", [{"role": "developer", "content": texts("text")}]),
        ("responses", [{"role": "assistant", "content": texts("output_text")}]),
        ("responses", [{"type": "message", "id": "m", "status": "completed", "role": "assistant", "content": REFUSAL}]),
    ],
)
def test_every_part_reaches_the_prompt(server, api, turns):
    response = post_turns(server, api, turns)
    assert response.ok, response.text
    assert "FIRST" in server.engine.prompt and "SECOND" in server.engine.prompt


@pytest.mark.parametrize(
    ("content", "shown"), [(None, ""), ("", ""), ("FIRST", "\nFIRST"), (texts("text"), "\nFIRST\nSECOND")]
)
def test_a_result_that_is_an_error_says_so(server, content, shown):
    for is_error in (True, False):
        result = {"type": "tool_result", "tool_use_id": "1", "content": content, "is_error": is_error}
        assert post_turns(server, "messages", [{"role": "user", "content": [result]}]).ok
        assert (f"The tool call failed.{shown}</longcat_tool_response>" in server.engine.prompt) == is_error


@pytest.mark.parametrize(
    ("api", "turn", "cause"),
    [
        ("chat", {"role": "critic", "content": "No."}, "no role 'critic'"),
        ("chat", OLD_CALL | {"role": "user"}, "can hold tool calls"),
        ("responses", {"role": "critic", "content": "No."}, "no role 'critic'"),
        ("responses", {"role": "assistant", "content": [{"type": "chart"}]}, "type 'chart'"),
        ("messages", result_of({"type": "chart"}), "type 'chart'"),
        ("messages", {"role": "user", "content": [{"type": "thinking", "thinking": "Hm."}]}, "type 'thinking'"),
    ],
)
def test_what_would_not_reach_the_prompt_is_refused(server, api, turn, cause):
    response = post_turns(server, api, [turn])
    assert response.status_code == 400 and cause in response.text


def test_a_batch_file_or_a_script_cannot_lose_a_role_either(server):
    with pytest.raises(VLLMValidationError, match="no role 'critic'"):
        server.engine.renderer.render_messages([{"role": "critic", "content": "No."}], ChatParams())


def test_functions_in_place_of_tools_are_refused(server):
    assert post(server, "chat", {"messages": HI, "functions": [{"name": "run"}]}).status_code == 400


@pytest.mark.parametrize("words", [[f"w{n}" for n in range(128)], ["a b c " * 400]], ids=["words", "tokens"])
def test_too_many_bad_words_are_refused_before_a_stream_starts(server, words):
    AsyncLLM.generate(server.engine, "Hi", SamplingParams(bad_words=words[1:65]), "fits")
    with pytest.raises(VLLMValidationError, match="Too many"):
        AsyncLLM.generate(server.engine, "Hi", SamplingParams(bad_words=words), "over")


def test_the_key_is_needed_by_default_in_either_header(server):
    for api in APIS:
        with pytest.raises(ERRORS, match="401"):
            ask(api, server.url, "wrong", HI)
    assert session().post(f"{server.url}/tokenize", json={"prompt": "Hi"}, timeout=60).status_code == 401
    assert session().get(f"{server.url}/v1/models", headers={"x-api-key": KEY}, timeout=60).ok
