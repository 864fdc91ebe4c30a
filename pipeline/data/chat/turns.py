"""A conversation to samples: each reply after the very tokens that a server would build as its prompt.

Nothing searches the text for headers, so generation tags are not needed and a user who quotes one changes nothing.
"""

from dataclasses import dataclass, field

from pipeline.data.chat.replies import Context, Replies
from pipeline.data.reading.content import SkipRecord
from pipeline.data.reading.examples import Conversation
from pipeline.data.reading.messages import Message

FEW_REPLIES = 4  # up to here, rendering every prompt in full costs no more than the one pass


@dataclass
class Sample:
    input_ids: list[int] = field(default_factory=list)
    supervised: list[bool] = field(default_factory=list)
    lost_reasoning: bool = False

    def extend(self, ids: list[int], supervised: bool) -> None:
        self.input_ids += ids
        self.supervised += [supervised] * len(ids)


@dataclass(frozen=True)
class Turns:
    replies: Replies
    stop_ids: tuple[int, ...]
    chat: Conversation
    trained: list[int]  # the places of the replies to supervise
    same_tokenizer: bool  # whether stored token ids are this tokenizer's
    limit: float  # replies whose prompts are longer may be left out

    def samples(self) -> list[Sample]:
        if len(self.trained) > FEW_REPLIES:
            try:
                samples = self.in_one_pass()
            except SkipRecord:  # the reason may lie in the shortened history
                samples = None
            if samples is not None:
                return samples
        return self.turn_by_turn()

    def turn_by_turn(self) -> list[Sample]:
        """Render every prompt in full. A new sample starts wherever the template has rewritten the history."""
        messages = self.chat.messages
        samples: list[Sample] = []
        for index in self.trained:
            context = self.replies.context(messages[:index], self.chat.tools)
            prompt = self.replies.template.encode(context.prompt)
            if not samples or prompt[: len(samples[-1].input_ids)] != samples[-1].input_ids:
                samples.append(Sample())
            sample = samples[-1]
            sample.extend(prompt[len(sample.input_ids) :], supervised=False)
            # After a tool's result, a later prompt may be shorter again, by the reasoning that it drops.
            if len(prompt) > self.limit and messages[index - 1]["role"] == "user":
                break
            self._add_reply(sample, messages[index], context, context.prompt, prompt)
        return samples

    def in_one_pass(self) -> list[Sample] | None:
        """Render each turn after only the opening and the turn before, which takes linear time.

        Return None unless the pieces add up to the last prompt, token for token.
        """
        messages = self.chat.messages
        template = self.replies.template
        first = self.trained[0]
        opening = self.replies.context(messages[:first], self.chat.tools)
        samples: list[Sample] = []
        history: list[int] = []  # a server's tokens, to the end of the previous reply
        continues = False
        previous = first
        previous_text = stop = ""
        for index in self.trained:
            context = self.replies.context(messages[:first] + messages[previous:index], self.chat.tools)
            start = context.prompt.find(previous_text, len(opening.prompt)) if previous_text else 0
            if start < 0:
                return None
            # A stop token is a border that no token crosses, so what follows it can be tokenised alone.
            lead = stop + context.prompt[start + len(previous_text) :]
            lead_ids = template.encode(lead)
            known = len(template.encode(stop))
            if not continues:
                samples.append(Sample(history.copy(), [False] * len(history)))
            sample = samples[-1]
            sample.extend(lead_ids[known:], supervised=False)

            is_too_long = len(sample.input_ids) > self.limit
            reply = [] if is_too_long else self._add_reply(sample, messages[index], context, lead, lead_ids)
            if is_too_long or index == self.trained[-1]:
                break
            if not reply or reply[-1] not in self.stop_ids:
                return None
            stop = template.tokenizer.decode(reply[-1:]).strip()
            previous = index
            previous_text = self.replies.write(messages[index], context).text.partition(stop)[0] + stop
            as_history = template.encode(lead + previous_text)[known:]
            continues = as_history == lead_ids[known:] + reply
            history += as_history
        last_prompt = template.encode(self.replies.context(messages[:index], self.chat.tools).prompt)
        return samples if last_prompt == history + lead_ids[known:] else None

    def _add_reply(
        self, sample: Sample, message: Message, context: Context, lead: str, lead_ids: list[int]
    ) -> list[int]:
        """Append the reply's tokens, and return them. `lead` is the prompt, or its last part."""
        template = self.replies.template
        if self._has_own_tokens(message, context):
            reply = message["token_ids"]
        else:
            written = self.replies.write(message, context)
            sample.lost_reasoning |= written.lost_reasoning
            reply = template.encode_after(lead, lead_ids, written.text)
            reply = self._up_to_the_stop(reply, is_cut=bool(message.get("truncated")))
        sample.extend(reply, supervised=True)
        return reply

    def _up_to_the_stop(self, reply: list[int], is_cut: bool) -> list[int]:
        end = next((place for place, token in enumerate(reply) if token in self.stop_ids), None)
        if end is None:
            return reply
        tokenizer = self.replies.template.tokenizer
        rest = [token for token in reply[end:] if token not in self.stop_ids]
        words = tokenizer.decode(rest, skip_special_tokens=True).split() if rest else []
        if not all(word in self.replies.conventions.ending for word in words):
            raise SkipRecord("has a stop token in the middle of a reply")
        return reply[:end] if is_cut else reply[: end + 1]

    def _has_own_tokens(self, message: Message, context: Context) -> bool:
        """Tell whether this tokenizer's `regenerate` wrote the reply, and nobody has edited it since."""
        ids = message.get("token_ids")
        if not self.same_tokenizer or not isinstance(ids, list) or not ids or "tool_calls" in message:
            return False
        text = self.replies.template.tokenizer.decode(ids[:-1] if ids[-1] in self.stop_ids else ids)
        stored = (message["content"], message.get("reasoning_content"))
        if stored == (text, None):
            return True
        read = self.replies.read(text, context.prompt, is_cut=bool(message.get("truncated")))
        return stored == (read["content"], read.get("reasoning_content"))
