"""Logs as clients leave them: each request repeats, cuts or rewrites the turns before it."""

import json

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]
PADDING = " And so on, at the length that a reply in a real conversation has, which is over a line."


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(name, turns=4, reasoning=False):
    thought = {"reasoning_content": "Hm."} if reasoning else {}
    pairs = [(f"Question {name}.{turn}?", f"Reply {name}.{turn}.{PADDING}") for turn in range(turns)]
    return [message for asked, reply in pairs for message in (said("user", asked), said("assistant", reply, **thought))]


def tool_loop(name, calls=3, reasoning=False):
    thought = {"reasoning_content": "Hm."} if reasoning else {}
    messages = [said("user", f"Task {name}.")]
    for number in range(calls):
        function = {"name": "look", "arguments": json.dumps({"at": f"{name}.{number}"})}
        call = {"id": f"call{number}", "type": "function", "function": function}
        messages += [said("assistant", "", tool_calls=[call], **thought), said("tool", f"Result {name}.{number}")]
    return [*messages, said("assistant", f"Done with {name}.", **thought)]


def logged(messages, client=lambda history: history, **request):
    """A record for each reply. Clients send no reasoning back."""
    records = []
    for place, reply in enumerate(messages):
        if reply["role"] == "assistant":
            history = [{k: v for k, v in one.items() if k != "reasoning_content"} for one in messages[:place]]
            response = {"choices": [{"message": reply, "finish_reason": "stop"}]}
            records.append({"request": {"messages": client(history), **request}, "response": response})
    return records


def with_the_time(history):
    return [said("system", f"It is 12:{len(history):02d}, after {history[0]['content']}"), *history]


def with_retrieved_text(history):
    return [*history[:-1], {**history[-1], "content": "Some notes.\n" + history[-1]["content"]}]


def with_examples(history):
    return [*chat("example", 2), *history]


def with_old_results_cut(history):
    return [{**one, "content": "(cut)"} if one["role"] == "tool" else one for one in history[:-1]] + history[-1:]


CLIENTS = {
    "repeats": lambda history: history,
    "time": with_the_time,
    "window": lambda history: history[-3:],
    "retrieval": with_retrieved_text,
    "pins": lambda history: history if len(history) < 6 else history[:2] + history[-3:],
    "summary": lambda history: (
        history if len(history) < 4 else [said("user", f"In short: {len(history)}."), *history[-2:]]
    ),
    "stamps": lambda history: [said("user", f"{len(history)}: {history[0]['content']}"), *history[1:]],
    "trims": lambda history: [{**one, "content": one["content"] + "\n"} for one in history[:-1]] + history[-1:],
}
