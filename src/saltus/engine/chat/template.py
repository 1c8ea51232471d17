"""From messages to token ids, through any chat template."""

import datetime
import logging
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from saltus.engine.chat import template_checks, tool_syntax
from saltus.engine.chat.locality import Reach, reach_of
from saltus.engine.chat.tool_syntax import Message, Tools
from saltus.engine.models import image_tokens
from saltus.engine.models.vision import GRIDDED, TILED, Vision
from saltus.errors import SaltusError, describe
from saltus.records import Call, Content, Ids, Image, as_text, images_in, joined, vocabulary_digest
from saltus.toolcalls import ToolCall, read_calls

log = logging.getLogger("saltus")

OPEN, CLOSE = "<think>", "</think>"
# Put inside a role marker that occurs in somebody's text. Text is tokenised apart on either side of it.
_BREAK = "\ufdd0\ufdef\ufdd1"
_IMAGE = "\ufdd2"
"""The mark of an image in rendered text. The image's key follows it, and a `_BREAK` is on each side."""
# Stands in for the clock that templates are given, since they take no functions from outside.
_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in saltus_today.items() %}{% set date.text = date.text.replace(code, value) %}"
    "{% endfor %}{{ date.text }}{% endmacro %}{{ '' }}"
)
_QUESTION, _ANSWER, _FOLLOW_UP = (
    {"role": "user", "content": "First question."},
    {"role": "assistant", "content": "First answer."},
    {"role": "user", "content": "Second question."},
)
_PARAMETERS = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "description": ""},
        "most": {"type": "integer", "description": ""},
    },
    "required": ["word"],
}
_TOOL = {
    "type": "function",
    "function": {"name": "find", "description": "Finds it.", "parameters": _PARAMETERS},
}
_CALL = ToolCall("find", {"word": "7", "most": 2})


class Template:
    """A tokenizer and its chat template. Trial conversations show which features the template supports."""

    def __init__(
        self,
        tokenizer: Any,
        end_tokens: Sequence[int],
        date: datetime.date,
        options: Mapping[str, Any],
        vision: Vision | None = None,
        embedding_rows: int | None = None,
    ) -> None:
        if not tokenizer.chat_template:
            raise SaltusError("the model has no chat template; name a Jinja file in model.template")
        if tokenizer.eos_token is None:
            raise SaltusError("the model's tokenizer has no end token, so no reply could end")
        self.tokenizer, self.vision = tokenizer, vision
        self._placeholder: str = tokenizer.convert_ids_to_tokens(vision.placeholder) if vision else ""
        codes = [f"%{letter}" for letter in "aAbBdHIjmMpSUwWyYzZ"]
        today = {code: date.strftime(code) for code in codes} | {"%-d": str(date.day), "%-m": str(date.month)}
        self.options = {"saltus_today": today, **options}
        self.digest = vocabulary_digest(tokenizer.get_vocab())
        # A group's episodes meet the same text again and again.
        self.encode = lru_cache(maxsize=1024)(self._encode)
        self.decode = lru_cache(maxsize=1024)(self._decode)
        self._encode_choice = lru_cache(maxsize=16384)(self.encode_reply)
        self.encode_choices = lru_cache(maxsize=1024)(self._encode_choices)
        self._rendered: dict[str, str] = {}
        self.prompts_compared = 0
        """The number of incremental prompts that `Transcript` has checked against a full rendering."""

        dialogue = self._apply([_QUESTION, _ANSWER, _FOLLOW_UP])
        if not all(message["content"] in dialogue for message in (_QUESTION, _ANSWER, _FOLLOW_UP)):
            raise SaltusError("the chat template does not show plain text messages; try model.template")
        added = tokenizer.added_tokens_decoder.values()
        markers = {t.content for t in added if t.special or t.content in dialogue} - {OPEN, CLOSE}
        if embedding_rows:
            markers |= template_checks.tokens_without_rows(tokenizer, embedding_rows, dialogue)
        markers = {marker for marker in {*markers, self._placeholder} if len(marker.strip()) > 1}
        self._markers = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")

        after_answer = dialogue.partition(_ANSWER["content"])[2].lstrip()
        closing = self._markers.match(after_answer)
        self.end_token: int = (
            tokenizer.convert_tokens_to_ids(closing[0]) if closing else tokenizer.eos_token_id
        )
        self.end_tokens = frozenset({self.end_token, tokenizer.eos_token_id, *end_tokens})
        ending = tokenizer.added_tokens_decoder.get(self.end_token)
        self.end_marker: str = ending.content if ending else ""
        """The text of `end_token`, or "" unless it is an added token."""
        self.longest_marker = max((len(token.content) for token in added), default=0)

        first_prompt = self._apply([_QUESTION])
        gap = dialogue.removeprefix(first_prompt).partition(_ANSWER["content"])[0]
        if dialogue.startswith(first_prompt):
            template_checks.refuse_channels(gap.replace(OPEN, "").replace(CLOSE, "").strip())
        self.reply_prefix = gap if gap == " " else ""
        """The space, if any, that the template puts before a past reply but leaves the model to write."""

        opened = re.search(rf"{OPEN}\s*\Z", dialogue)
        self.opener = opened[0] if opened else ""
        """The text with which the generation prompt opens a reasoning block, or "" if it opens none."""
        self._takes_system = "Some rules." in self._try(
            [{"role": "system", "content": "Some rules."}, _QUESTION]
        )
        thought = self._try(
            [_QUESTION, {**_ANSWER, "content": f"{OPEN}Some thought.{CLOSE}First answer."}, _FOLLOW_UP]
        )
        turn = thought.partition(_QUESTION["content"])[2].partition(_FOLLOW_UP["content"])[0]
        self._reasoning_apart = turn.count(OPEN) > 1 or turn.count(CLOSE) > 1
        reasoned = {**_ANSWER, "reasoning_content": "Some thought."}
        last_turn = self._try([_QUESTION, reasoned], add_prompt=False).partition(_QUESTION["content"])[2]
        if "Some thought." in last_turn and CLOSE not in last_turn:
            template_checks.refuse_thinking(options)

    def render(self, messages: Sequence[Message], tools: Tools | None = None) -> str:
        """Render the prompt for the next reply, as text for `encode`."""
        images = [image for message in messages for image in images_in(message.get("content"))]
        key = repr((messages, tools, [image.digest for image in images]))
        if key not in self._rendered:
            if len(self._rendered) >= 256:
                self._rendered.clear()
            try:
                text = self._render(messages, tools or (), as_plain=False)
            except SaltusError:
                # The template refuses something that the policy may have written, which must not stop a run.
                text = self._render(messages, tools or (), as_plain=True)
            self._rendered[key] = self._with_images(text, images) if images else text
        return self._rendered[key]

    def _render(self, messages: Sequence[Message], tools: Tools, as_plain: bool) -> str:
        fitted, shown = self._adapt(self.escape(messages), self.escape(tools), as_plain)
        text = self._apply(fitted, shown)
        template_checks.check_tools_shown(text, fitted, shown)
        return text

    def clear_caches(self) -> None:
        self._rendered.clear()
        for cached in (self.encode, self.decode, self._encode_choice, self.encode_choices):
            cached.cache_clear()

    def _with_images(self, text: str, images: Sequence[Image]) -> str:
        first, *rest = text.split(self._placeholder)
        if len(rest) != len(images):
            raise SaltusError("the chat template leaves out an image; try model.template")
        marks = (f"{_BREAK}{_IMAGE}{image_tokens.add(image)}{_BREAK}" for image in images)
        return first + "".join(mark + after for mark, after in zip(marks, rest, strict=True))

    @cached_property
    def reach(self) -> Reach:
        """How far one message's text depends on the others."""
        sources = {self.tokenizer.get_chat_template(tools=tools) for tools in (None, [_TOOL])}
        reaches = {reach_of(source, self.options) for source in sources}
        return reaches.pop() if len(reaches) == 1 else "any"

    @cached_property
    def takes_tools(self) -> bool:
        """Whether the template shows tools and results, and writes calls in a form that Saltus can parse."""
        call = tool_syntax.as_message("", [_CALL], 1)
        result = {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "Found it."}
        text = self._try([_QUESTION, call, {**result, "name": _CALL.name}], [_TOOL])
        shown = "Finds it." in text and "Found it." in text
        if shown and tool_syntax.split_calls(self._write_calls([_CALL]), [_TOOL])[1] == (_CALL,):
            return True
        log.info("Saltus cannot parse this chat template's tool format, so it adds one to the system prompt.")
        return False

    @cached_property
    def _takes_parallel_calls(self) -> bool:
        calls = tool_syntax.as_message("", [_CALL, _CALL._replace(name="seek")], 1)
        return "seek" in self._try([_QUESTION, calls], [_TOOL], add_prompt=False)

    def _write_calls(self, calls: Sequence[ToolCall]) -> str:
        dialogue = self._try([_QUESTION, tool_syntax.as_message("", calls, 1)], [_TOOL], add_prompt=False)
        text = dialogue.partition(_QUESTION["content"])[2]
        opening = tool_syntax.OPENING.search(text)
        ends = "|".join(re.escape(self.decode((token,))) for token in self.end_tokens)
        return re.split(ends, text[opening.start() :])[0].rstrip() if opening else ""

    def escape(self, value: Any) -> Any:
        """Make the role markers in text, or anywhere in a JSON value, tokenise as plain text."""
        if isinstance(value, str):
            plain = value.replace(_IMAGE, "\N{REPLACEMENT CHARACTER}")
            return self._markers.sub(lambda marker: marker[0][0] + _BREAK + marker[0][1:], plain)
        if isinstance(value, Mapping):
            return {key: self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def _encode(self, text: str, opening: bool = False) -> Ids:
        """Tokenise text that opens a prompt, or else text that follows other tokens."""
        ids: list[int] = []
        # A lone surrogate, as from a badly decoded file name, has no UTF-8 form: show its code.
        for index, piece in enumerate(text.encode(errors="backslashreplace").decode().split(_BREAK)):
            if self.vision and re.fullmatch(_IMAGE + "[0-9]+", piece):
                ids += self.vision.layout(int(piece[1:])).ids
                continue
            # Some tokenizers put a space at the start of a text, but not after a special token.
            anchor = "" if opening and not index else self.tokenizer.eos_token
            tokens = self.tokenizer.encode(anchor + piece, add_special_tokens=False, verbose=False)
            ids += tokens[1:] if anchor else tokens
        return tuple(ids)

    def encode_reply(self, action: str, tools: bool = False) -> Ids:
        """Tokenise an action as a whole reply. With `tools`, its calls are written in the model's format."""
        text = self.escape(action)
        if tools and (calls := read_calls(text)):
            text = self._write_calls(calls) if self.takes_tools else tool_syntax.tagged(calls)
            if not text:
                raise SaltusError(f"the chat template cannot write {action!r:.80}; try model.template")
        return (*self.encode(self.reply_prefix + text), self.end_token)

    def _encode_choices(self, choices: tuple[str, ...], tools: bool = False) -> Mapping[Ids, str]:
        return {self._encode_choice(choice, tools): choice for choice in choices}

    def _decode(self, ids: Ids) -> str:
        known = [self.vision.placeholder if token < 0 and self.vision else token for token in ids]
        return self.tokenizer.decode(known, clean_up_tokenization_spaces=False)

    def without_end(self, reply: Ids) -> Ids:
        return reply[:-1] if reply[-1] in self.end_tokens else reply

    def offsets(self, call: Call) -> list[int]:
        """Return the character offset in the call's text at which each reply token ends."""
        return [min(len(self.decode(call.reply[: i + 1])), len(call.text)) for i in range(len(call.reply))]

    def _adapt(
        self, messages: list[dict[str, Any]], tools: Tools, as_plain: bool
    ) -> tuple[list[dict[str, Any]], Tools]:
        """Convert copies of the messages to what the template supports: tools, reasoning and system role."""
        for message in messages:
            message["content"] = self._content(message.get("content") or "", message["role"])
            for entry, call in zip(
                message.get("tool_calls") or (), tool_syntax.calls_in(message), strict=True
            ):
                entry["function"] = call._asdict()
        uses_tools = tools or any(m["role"] == "tool" or m.get("tool_calls") for m in messages)
        if uses_tools and not self.takes_tools:
            messages, tools = tool_syntax.as_plain_text(messages, tools), ()
        elif as_plain:
            messages = tool_syntax.as_plain_text(messages, ())
        elif uses_tools and not self._takes_parallel_calls:
            messages = _one_call_a_turn(messages)
        for message in messages:
            if as_plain and message["role"] == "assistant":
                message["content"] = message["content"] or " "
            content = message["content"]
            if message["role"] == "assistant" and CLOSE in content:
                if self._reasoning_apart:
                    message["reasoning_content"], message["content"] = split_reasoning(content)
                elif OPEN not in content:
                    message["content"] = self.opener + content
        while not self._takes_system and len(messages) > 1 and messages[0]["role"] == "system":
            system, first, *rest = messages
            messages = [{**first, "content": joined([system["content"], first["content"]], "\n\n")}, *rest]
        for message in messages:
            if not isinstance(message["content"], str):
                message["content"] = [
                    {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                    for part in message["content"]
                ]
        return messages, tools

    def _content(self, content: Any, role: str) -> Content:
        parts = content if isinstance(content, list) else [content]
        if not all(isinstance(part, str | Image) for part in parts):
            raise SaltusError(
                f"a message's content is text, or a tuple of texts and Images, not {content!r:.60}"
            )
        if not images_in(parts):
            return as_text(tuple(parts)).removeprefix(self.reply_prefix if role == "assistant" else "")
        if not self.vision:
            kinds = ", ".join(TILED + GRIDDED)
            raise SaltusError(
                f"this model is not given images; show it text, or use one of the kinds {kinds}"
            )
        if role != "user":
            raise SaltusError(f"an image goes in a user's message, not in one of the role {role}")
        return tuple(parts)

    def _apply(self, messages: Sequence[Message], tools: Tools | None = None, add_prompt: bool = True) -> str:
        try:
            source = self.tokenizer.get_chat_template(tools=tools or None)
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=_CLOCK + source if "strftime_now" in source else source,
                tools=tools or None,
                tokenize=False,
                add_generation_prompt=add_prompt,
                **self.options,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            roles = ", ".join(str(message.get("role")) for message in messages[-6:])
            raise SaltusError(
                f"the chat template refused the roles {roles} ({describe(error)}); try model.template"
            ) from error

    def _try(self, messages: Sequence[Message], tools: Tools | None = None, add_prompt: bool = True) -> str:
        try:
            return self._apply(messages, tools, add_prompt)
        except SaltusError:
            return ""


def split_reasoning(text: str, opened: bool = False) -> tuple[str, str]:
    """Split a reply into its reasoning and the rest. `opened` says that the prompt opened the block."""
    reasoning, closed, rest = text.partition(CLOSE)
    if closed or opened or text.lstrip().startswith(OPEN):
        return reasoning.strip().removeprefix(OPEN).strip(), rest.strip()
    return "", text.strip()


def _one_call_a_turn(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Split each turn of parallel tool calls into a turn for each call, followed by its result."""
    turns: list[dict[str, Any]] = []
    waiting: list[Any] = []
    for message in messages:
        calls = message.get("tool_calls") or []
        if len(calls) > 1:
            message, waiting = message | {"tool_calls": calls[:1]}, calls[1:]
        elif message["role"] == "tool" and waiting and turns[-1]["role"] == "tool":
            turns.append({"role": "assistant", "content": "", "tool_calls": [waiting.pop(0)]})
        elif message["role"] != "tool" and waiting:
            break
        turns.append(message)
    return messages if waiting else turns  # A call without a result is left to the template.
