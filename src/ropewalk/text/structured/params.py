"""A request's structured output options: a schema or grammar, tool calls, and the reasoning mode."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ropewalk.errors import InputError
from ropewalk.text.chat.effort import validate_effort
from ropewalk.text.chat.template import ChatTemplate, RenderedPrompt
from ropewalk.text.chat.tools import validate_tool_choice, validate_tools
from ropewalk.text.parsers.output_parser import OutputFormat
from ropewalk.text.parsers.reasoning import THINK_TAG_PARSER, ReasoningParser, ReasoningState
from ropewalk.text.parsers.tool_calls import ToolParser
from ropewalk.text.structured.schema import MAX_SUBSCHEMAS
from ropewalk.validation import validate_integer

if TYPE_CHECKING:
    from ropewalk.text.structured.matcher import Grammar, GrammarConstraint, TokenTrie
    from ropewalk.text.structured.schema_grammar import ToolSchema

_ANSWER_OPTIONS = ("json_schema", "json_mode", "regex", "grammar")


class StructuredOutputParams:
    """Built from the non-None `options` of `generate` or `chat`. Raises InputError if they are invalid or conflict.

    llguidance is imported only if an option requires it.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        definitions = validate_tools(options.get("tools", []))
        self.tools = [definition.tool for definition in definitions]
        self._tool_choice = validate_tool_choice(
            definitions, options.get("tool_choice", "auto"), options.get("parallel_tool_calls", True)
        )
        self._continues_final_message: bool | None = options.get("continue_final_message")
        self._read_reasoning_options(options)
        names = [name for name in _ANSWER_OPTIONS if name in options and (name != "json_mode" or options[name])]
        if len(names) > 1:
            raise InputError(f"{' and '.join(names)} cannot go together. Pass only one of them.")
        self._constraint_name = " with ".join([*names, "tools"] if self.tools else names)  # empty if unconstrained
        self._answer_grammar: Grammar | None = None
        self._tool_schemas: dict[str, ToolSchema] = {}
        if not self._constraint_name:
            return
        if options.get("ignore_eos"):
            raise InputError(f"ignore_eos cannot be combined with {self._constraint_name}, which ends the output.")
        from ropewalk.text.structured.grammar import build_answer_grammar
        from ropewalk.text.structured.schema_grammar import prepare_tool_schema

        if names:
            self._answer_grammar = build_answer_grammar(names[0], options[names[0]])
        if self._tool_choice and self._tool_choice.mode != "none":
            subschema_count = 0
            for tool in self._tool_choice.tools:
                self._tool_schemas[tool.name] = prepare_tool_schema(tool.name, json.dumps(tool.schema), tool.is_strict)
                subschema_count += len(self._tool_schemas[tool.name].schema.subschemas)
                if subschema_count > MAX_SUBSCHEMAS:
                    raise InputError(f"tools is too large, with over {MAX_SUBSCHEMAS:,} subschemas.")

    def _read_reasoning_options(self, options: Mapping[str, Any]) -> None:
        """Options take precedence over their equivalents in `chat_template_kwargs`."""
        variables = options.get("chat_template_kwargs", {})
        if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
            raise InputError(f"chat_template_kwargs must map variable names to values, not be {variables!r:.40}.")
        self._variables = dict(variables)
        enable_thinking = self._variables.pop("enable_thinking", None)
        if not isinstance(enable_thinking, bool | None):
            raise InputError(f"chat_template_kwargs.enable_thinking must be true or false, not {enable_thinking!r}.")
        effort = options.get("reasoning_effort")
        if isinstance(self._variables.get("reasoning_effort"), str | None):  # some templates take a number
            template_effort = self._variables.pop("reasoning_effort", None)
            effort = template_effort if effort is None else effort
        self._effort = None if effort is None else validate_effort(effort)
        budget = options.get("reasoning_budget")
        self.reasoning_budget = None if budget is None else validate_integer("reasoning_budget", budget, minimum=0)
        self._think: bool | None = options.get("think")
        # Unlike `think`, these are hints, which a model without reasoning ignores.
        hints = (
            enable_thinking,
            False if self._effort == "none" or budget == 0 else None,
            True if self._effort or budget else None,
        )
        self._think_hint = next((hint for hint in hints if hint is not None), None)

    @property
    def _constrains_first_token(self) -> bool:
        return bool(self._answer_grammar or (self._tool_choice and self._tool_choice.mode != "auto"))

    def render_prompt(
        self,
        template: ChatTemplate,
        messages: Sequence[Mapping[str, Any]],
        media_markers: Mapping[str, str] | None = None,
    ) -> RenderedPrompt:
        """Return the prompt for `messages`. A final assistant message is continued, unless an option says otherwise."""
        think = self._think_hint if self._think is None else self._think
        if think and not self._think and not template.supports_reasoning:
            logging.getLogger("ropewalk").info("The model does not reason, so reasoning options have no effect.")
            think = None
        options: dict[str, Any] = {
            "think": think,
            "effort": self._effort,
            "variables": self._variables,
            "media_markers": media_markers,
        }
        continues = (
            _ends_with_prefill(messages) if self._continues_final_message is None else self._continues_final_message
        )
        if continues:
            prompt = template.render_continuation(messages, self.tools, **options)
        else:
            text = template.render_messages(messages, self.tools, **options)
            state = template.reasoning_parser.get_reasoning_state(text) if template.supports_reasoning else "none"
            prompt = RenderedPrompt(text, state)
        if prompt.reasoning_state == "possible" and self._constrains_first_token:
            # The grammar would prevent the model from opening the reasoning block.
            text = template.reasoning_parser.set_reasoning_mode(prompt.text, enabled=True)
            return RenderedPrompt(text, "none" if text == prompt.text else "open")
        return prompt

    def build_output_format(
        self,
        reasoning_state: ReasoningState,
        tool_parser: ToolParser | None,
        reasoning_parser: ReasoningParser = THINK_TAG_PARSER,
    ) -> OutputFormat:
        """Return the format in which to parse this request's output, given the chat template's parsers."""
        if not tool_parser or not self._tool_choice or self._tool_choice.mode == "none":
            return OutputFormat(reasoning_state=reasoning_state, reasoning_parser=reasoning_parser)
        return OutputFormat(
            reasoning_state=reasoning_state,
            reasoning_parser=reasoning_parser,
            tool_parser=tool_parser,
            argument_types={name: schema.get_argument_types for name, schema in self._tool_schemas.items()},
            custom_tool_names=[tool.name for tool in self._tool_choice.tools if tool.is_custom],
            allow_calls_after_text=not self._constrains_first_token and not tool_parser.single_call_only,
        )

    def build_constraint(
        self,
        get_token_trie: Callable[[], TokenTrie],
        reasoning_state: ReasoningState,
        tool_parser: ToolParser | None,
        reasoning_parser: ReasoningParser = THINK_TAG_PARSER,
        prefill: str = "",
    ) -> GrammarConstraint | None:
        """Return a new decoding constraint, or None if the output is unconstrained.

        `get_token_trie` is called only if there is a constraint. Raises InputError if it cannot be enforced.
        """
        if not self._constraint_name:
            return None
        from ropewalk.text.structured.grammar import ToolCallSpec, build_output_constraint

        tool_calls = None
        if tool_parser and self._tool_choice:
            tool_calls = ToolCallSpec(parser=tool_parser, choice=self._tool_choice, schemas=self._tool_schemas)
        output_format = self.build_output_format(reasoning_state, tool_parser, reasoning_parser)
        return build_output_constraint(
            get_token_trie(), output_format, self._answer_grammar, tool_calls, self._constraint_name, prefill
        )


def _ends_with_prefill(messages: Any) -> bool:
    """Return whether the unvalidated `messages` end with an assistant message that can be continued."""
    final = messages[-1] if isinstance(messages, list | tuple) and messages else None
    is_assistant = isinstance(final, Mapping) and final.get("role") == "assistant"
    return is_assistant and not any(map(messages[-1].get, ("tool_calls", "function_call")))
