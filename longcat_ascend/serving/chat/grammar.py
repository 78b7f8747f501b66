"""The grammar that holds the model to its own call syntax, for `tool_choice` and for strict tools."""

from typing import Any

from vllm.tool_parsers.structural_tag_registry import get_function_parameters
from xgrammar import StructuralTag
from xgrammar import structural_tag as formats

from longcat_ascend.serving.chat.markers import CALL, CALL_END, KEY, KEY_END, VALUE, VALUE_END


def _literal(text: str) -> Any:
    return formats.ConstStringFormat(value=text)


def _value(schema: Any, root: dict[str, Any]) -> Any:
    """Strings are written bare, and everything else as JSON."""
    if not isinstance(schema, dict):
        return formats.AnyTextFormat(excludes=[VALUE_END])
    definitions: dict[str, Any] = {key: root[key] for key in ("$defs", "definitions") if key in root}
    if "$ref" in schema:
        section, _, name = schema["$ref"].removeprefix("#/").partition("/")
        # Followed one step only, since a definition may refer to itself.
        if name in definitions.get(section, {}):
            schema = definitions[section][name]
            return _plain_value(schema, definitions)
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        return formats.OrFormat(elements=[_value(branch, root) for branch in branches])
    return _plain_value(schema, definitions)


def _plain_value(schema: dict[str, Any], definitions: dict[str, Any]) -> Any:
    if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
        return formats.OrFormat(
            elements=[
                _literal(choice) if isinstance(choice, str) else formats.JSONSchemaFormat(json_schema={"const": choice})
                for choice in choices
            ]
        )
    if "string" in schema.get("type", "string"):  # one type or a list of them
        return formats.AnyTextFormat(excludes=[VALUE_END])
    return formats.JSONSchemaFormat(json_schema=definitions | schema)


def _argument(key: Any, schema: Any, root: dict[str, Any]) -> Any:
    value = formats.TagFormat(begin=VALUE, content=_value(schema, root), end=VALUE_END)
    return formats.SequenceFormat(elements=[_literal(KEY), key, _literal(f"{KEY_END}\n"), value, _literal("\n")])


def _call(function: Any) -> Any:
    schema = get_function_parameters(function)
    if isinstance(schema, dict) and "properties" in schema:
        parts = []
        for key, value in schema["properties"].items():
            argument = _argument(_literal(key), value, schema)
            parts.append(argument if key in schema.get("required", ()) else formats.OptionalFormat(content=argument))
    else:  # not strict: any arguments
        parts = [formats.StarFormat(content=_argument(formats.RegexFormat(pattern=r"[^<\n]+"), True, {}))]
    content = formats.SequenceFormat(elements=[_literal("\n"), *parts])
    return formats.TagFormat(begin=CALL + function.name, content=content, end=CALL_END)


def call_grammar(tools: list[Any], _builtin_tools: list[Any], tool_choice: str, *_: Any) -> StructuralTag:
    calls = [_call(tool.function) for tool in tools]
    if tool_choice == "auto":
        return StructuralTag(format=formats.TriggeredTagsFormat(triggers=[CALL], tags=calls))
    only_calls = formats.TagsWithSeparatorFormat(
        tags=calls, separator="\n", at_least_one=True, stop_after_first=tool_choice == "forced"
    )
    last_line_break = formats.OptionalFormat(content=_literal("\n"))
    return StructuralTag(format=formats.SequenceFormat(elements=[only_calls, last_line_break]))
