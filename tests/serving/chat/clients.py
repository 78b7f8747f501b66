"""Speaks each of the three APIs through its real SDK, in one vocabulary: OpenAI's chat messages in, a Reply out."""

import json
from dataclasses import dataclass, field

import anthropic
import openai

from longcat_ascend.toy import TOOL_LOOP

APIS = ("chat", "responses", "messages")
ERRORS = (openai.APIStatusError, anthropic.APIStatusError)


@dataclass
class Reply:
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # of (name, arguments)
    call_ids: list = field(default_factory=list, compare=False)
    cached_tokens: int | None = field(default=None, compare=False)

    def add_call(self, call_id, name, arguments):
        self.call_ids.append(call_id)
        self.calls.append((name, json.loads(arguments) if isinstance(arguments, str) else arguments))


def ask(api, url, key, messages, tools=None, *, stream=False, max_tokens=80, **extra):
    """`extra` goes into the request's body as it is."""
    sdk = anthropic if api == "messages" else openai
    options = {"api_key": key, "max_retries": 0, "timeout": 300, "http_client": sdk.DefaultHttpxClient(trust_env=False)}
    request = {"model": "longcat", "extra_body": {"temperature": 0} | extra}
    client = sdk.Client(base_url=url if sdk is anthropic else f"{url}/v1", **options)
    speak = {"chat": _chat, "responses": _responses, "messages": _messages}[api]
    with client:
        return speak(client, request, messages, [tool["function"] for tool in tools or []], stream, max_tokens)


def tool_loop(api, url, key, stream=False, **extra):
    """Holds the toy's agent conversation as a client would, and gives the cached tokens of each turn."""
    start, with_result, follow_up = TOOL_LOOP
    first = ask(api, url, key, start.messages, start.tools, stream=stream, **extra)
    assert first == Reply(calls=[("get_forecast", {"city": "Oslo", "days": 2})])

    [call_id], [(name, arguments)] = first.call_ids, first.calls
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    result = {"role": "tool", "tool_call_id": call_id, "content": with_result.messages[-1]["content"]}
    messages = [*start.messages, {"role": "assistant", "tool_calls": [call]}, result]
    second = ask(api, url, key, messages, start.tools, stream=stream, **extra)
    assert second == Reply(text=with_result.answer)

    messages += [{"role": "assistant", "content": second.text}, follow_up.messages[-1]]
    third = ask(api, url, key, messages, start.tools, stream=stream, **extra)
    assert third == Reply(text=follow_up.answer)
    return [reply.cached_tokens for reply in (first, second, third)]


def _chat(client, request, messages, functions, stream, max_tokens):
    tools = [{"type": "function", "function": function} for function in functions]
    request |= {"messages": messages, "tools": tools or openai.omit, "max_tokens": max_tokens}
    if stream:
        chunks = list(client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
        parts, usage = [choice.delta for chunk in chunks for choice in chunk.choices], chunks[-1].usage
    else:
        whole = client.chat.completions.create(**request)
        parts, usage = [whole.choices[0].message], whole.usage
    reply = Reply(cached_tokens=usage.prompt_tokens_details.cached_tokens)
    for part in parts:
        reply.reasoning += getattr(part, "reasoning", None) or ""
        reply.text += part.content or ""
        for call in part.tool_calls or []:
            reply.add_call(call.id, call.function.name, call.function.arguments)
    return reply


def _responses(client, request, messages, functions, stream, max_tokens):
    items = []
    for message in messages:
        if message["role"] == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
            )
        elif calls := message.get("tool_calls"):
            items += [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls]
        else:
            items.append(message)
    tools = [{"type": "function", **function} for function in functions]
    request |= {"input": items, "tools": tools or openai.omit, "max_output_tokens": max_tokens}
    if not stream:
        return _from_items((whole := client.responses.create(**request)).output, whole.usage)
    events = list(client.responses.create(**request, stream=True))
    whole = events[-1].response
    reply = _from_items([event.item for event in events if event.type == "response.output_item.done"], whole.usage)
    assert reply == _from_items(whole.output, whole.usage)
    return reply


def _from_items(items, usage):
    reply = Reply(cached_tokens=usage.input_tokens_details.cached_tokens)
    for item in items:
        if item.type == "function_call":
            reply.add_call(item.call_id, item.name, item.arguments)
        elif item.type == "reasoning":
            reply.reasoning += "".join(part.text for part in item.content)
        else:
            reply.text += "".join(part.text for part in item.content)
    return reply


def _messages(client, request, messages, functions, stream, max_tokens):
    system = "".join(message["content"] for message in messages if message["role"] == "system")
    turns = [_anthropic_turn(message) for message in messages if message["role"] != "system"]
    tools = [{"input_schema" if key == "parameters" else key: value for key, value in f.items()} for f in functions]
    request |= {"system": system or anthropic.omit, "messages": turns, "tools": tools or anthropic.omit}
    if stream:
        with client.messages.stream(**request, max_tokens=max_tokens) as events:
            whole = events.get_final_message()
    else:
        whole = client.messages.create(**request, max_tokens=max_tokens)
    reply = Reply(cached_tokens=whole.usage.cache_read_input_tokens)
    for block in whole.content:
        if block.type == "tool_use":
            reply.add_call(block.id, block.name, block.input)
        elif block.type == "thinking":
            reply.reasoning += block.thinking
        else:
            reply.text += block.text
    assert (whole.stop_reason == "tool_use") == bool(reply.calls)
    return reply


def _anthropic_turn(message):
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
        return {"role": "user", "content": [result]}
    if calls := message.get("tool_calls"):
        uses = [(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]
        blocks = [{"type": "tool_use", "id": id, "name": name, "input": arguments} for id, name, arguments in uses]
        return {"role": "assistant", "content": blocks}
    return message
