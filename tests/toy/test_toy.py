import itertools

import jinja2
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from longcat_ascend.quantize import quantize
from longcat_ascend.reference import load
from longcat_ascend.toy import CONVERSATIONS, TOOL_LOOP, build, toy_checkpoint
from longcat_ascend.toy.conversations import REPERTOIRE
from longcat_ascend.toy.fit import answer_states, margins
from longcat_ascend.toy.tokenizer import EOS, MARKERS, render_prompt


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(toy_checkpoint())


@pytest.fixture(scope="module")
def examples(tokenizer):
    return [(tokenizer.encode(render_prompt(c)), tokenizer.encode(c.answer + EOS)) for c in REPERTOIRE]


@pytest.mark.parametrize("conversation", CONVERSATIONS, ids=lambda c: c.name)
def test_transformers_renders_the_prompt_that_was_fitted(tokenizer, conversation):
    rendered = tokenizer.apply_chat_template(
        conversation.messages,
        tools=conversation.tools,
        add_generation_prompt=True,
        tokenize=False,
        **conversation.chat_template_kwargs,
    )
    assert rendered == render_prompt(conversation)


def test_the_template_renders_calls_and_their_results(tokenizer):
    call = {"function": {"name": "f", "arguments": {"city": "北京", "days": [3]}}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "name": "f", "content": "sun"},
        {"role": "tool", "name": "", "content": "rain"},
    ]
    assert tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, enable_thinking=False
    ) == (
        "<longcat_user>Hi<longcat_assistant><longcat_tool_call>f\n"
        "<longcat_arg_key>city</longcat_arg_key>\n<longcat_arg_value>北京</longcat_arg_value>\n"
        "<longcat_arg_key>days</longcat_arg_key>\n<longcat_arg_value>[3]</longcat_arg_value>\n"
        "</longcat_tool_call>\n</longcat_s><longcat_observation><longcat_tool_response>f\nsun</longcat_tool_response>"
        "<longcat_tool_response>\nrain</longcat_tool_response>"
        " /think_off <longcat_assistant><longcat_think>\n\n</longcat_think>\n"
    )


def test_each_turn_of_the_tool_loop_extends_the_last_and_fills_two_pages(examples):
    turns = examples[-len(TOOL_LOOP) :]
    assert len(turns[0][0]) > 2 * 128
    for (prompt, answer), (later_prompt, _) in itertools.pairwise(turns):
        assert later_prompt[: len(prompt + answer)] == prompt + answer


@pytest.mark.parametrize("field", ["description", "parameters"])
def test_like_the_real_template_it_fails_on_a_tool_that_lacks_a_field(tokenizer, field):
    whole = {"name": "f", "description": "", "parameters": {}}
    for function in (whole | {field: None}, {key: whole[key] for key in whole if key != field}):
        with pytest.raises((TypeError, jinja2.UndefinedError)):
            tokenizer.apply_chat_template(CONVERSATIONS[0].messages, tools=[{"function": function}], tokenize=False)


def test_markers_are_single_tokens(tokenizer):
    assert tokenizer.encode("".join(MARKERS)) == list(range(len(MARKERS)))
    assert (tokenizer.eos_token_id, len(tokenizer)) == (2, 512)


@settings(derandomize=True, deadline=None, database=None)
@given(text=st.text())
def test_any_text_round_trips(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text + " 长猫 .")) == text + " 长猫 ."


def test_recites_every_answer_and_stops(examples):
    model, (prompts, answers) = load(toy_checkpoint()), zip(*examples, strict=True)
    assert model.batch_generate(prompts, 64, stop_at_eos=True) == list(answers)
    assert max(map(len, prompts)) > model.config.index_topk


def test_answers_and_drafts_keep_wide_margins_with_int8_weights_in_bfloat16(examples, tmp_path):
    model = load(quantize(toy_checkpoint(), tmp_path).folder, torch.bfloat16)
    states, targets = answer_states(model, examples)
    assert len(targets) == sum(4 * len(answer) - 6 for _, answer in examples)
    assert margins(model.lm_head(states), targets).min() > 8


def test_an_interrupted_build_is_never_taken_for_the_toy(tmp_path, monkeypatch):
    builds = []

    def write_toy(folder):
        folder.mkdir()
        builds.append(folder)
        if len(builds) == 1:
            (folder / "half").touch()
            raise KeyboardInterrupt

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build, "write_toy", write_toy)
    with pytest.raises(KeyboardInterrupt):
        toy_checkpoint()
    assert not list(toy_checkpoint().iterdir())
    assert toy_checkpoint().is_relative_to(tmp_path)
    assert len(builds) == 2
