"""One exchange with a tool, as gateways, tracers and servers log it. All the records are model-written."""

import json

SCHEMA = {"type": "object", "properties": {"pier": {"type": "string"}}}
FUNCTION = {"name": "boats", "description": "Sailings.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
RULES, ASKED, RESULT, SAID = "Be brief.", "Boats from Oban?", "At nine.", "Two leave, é."
ARGUMENTS = {"pier": "Oban"}
CALL = {"id": "c1", "type": "function", "function": {"name": "boats", "arguments": json.dumps(ARGUMENTS)}}
HISTORY = [
    {"role": "system", "content": RULES},
    {"role": "user", "content": ASKED},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": RESULT},
]
REPLY = {"role": "assistant", "content": SAID}
OPTIONS = {"tools": TOOLS, "temperature": 0.5}
REQUEST = {"model": "m", "messages": HISTORY, **OPTIONS}
CLEAN = {"messages": [*HISTORY, REPLY], **OPTIONS}
WORDS = [SAID[:4], SAID[4:]]


def completion(message=REPLY, reason="stop", **more):
    choice = {"index": 0, "message": message, "finish_reason": reason, **more}
    return {"object": "chat.completion", "choices": [choice]}


def part(kind, **fields):
    return {"type": kind, **fields}


def chunk(reason=None, index=0, **delta):
    return {"object": "chat.completion.chunk", "choices": [{"index": index, "delta": delta, "finish_reason": reason}]}


def sse(chunks, end="data: [DONE]\n\n"):
    named = ((f"event: {one['type']}\r\n" if "type" in one else "", json.dumps(one)) for one in chunks)
    return "".join(f"{event}data: {text}\r\n\r\n" for event, text in named) + end


def flat(value, prefix):
    if not isinstance(value, dict | list):
        return {} if value is None else {prefix: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: leaf for key, item in items for path, leaf in flat(item, f"{prefix}.{key}").items()}


def span(attributes, **more):
    return {"name": "chat m", "trace_id": "t1", "attributes": attributes, **more}


def typed(attributes):
    kinds = {str: "stringValue", float: "doubleValue"}
    return [{"key": key, "value": {kinds[type(value)]: value}} for key, value in attributes.items()]


def serialised(kind, **fields):
    return {"lc": 1, "type": "constructor", "id": ["langchain", "schema", "messages", kind], "kwargs": fields}


CHUNKS = [
    chunk(role="assistant", content=""),
    chunk(index=1.0, content="Another."),
    *(chunk(content=word) for word in WORDS),
    chunk("stop"),
    {"choices": [], "usage": {"total_tokens": 9}},
]
ANTHROPIC = {
    "system": RULES,
    "temperature": 0.5,
    "tools": [{"name": "boats", "description": "Sailings.", "input_schema": SCHEMA}],
    "messages": [
        HISTORY[1],
        {"role": "assistant", "content": [part("tool_use", id="c1", name="boats", input=ARGUMENTS)]},
        {"role": "user", "content": [part("tool_result", tool_use_id="c1", content=RESULT)]},
    ],
}
ANTHROPIC_EVENTS = [
    part("message_start", message=part("message", role="assistant", content=[], stop_reason=None)),
    part("content_block_start", index=0, content_block=part("text", text="")),
    part("ping"),
    *(part("content_block_delta", index=0, delta=part("text_delta", text=word)) for word in WORDS),
    part("content_block_stop", index=0),
    part("message_delta", delta={"stop_reason": "end_turn"}),
    part("message_stop"),
]
RESPONSES = {
    "instructions": RULES,
    "temperature": 0.5,
    "tools": [part("function", **FUNCTION)],
    "input": [
        HISTORY[1],
        part("function_call", call_id="c1", **CALL["function"]),
        part("function_call_output", call_id="c1", output=RESULT),
    ],
}
OUTPUT = [part("message", role="assistant", content=[part("output_text", text=SAID)])]
RESPONSES_EVENTS = [
    part("response.created", response={"object": "response", "status": "in_progress", "output": []}),
    part("response.output_text.delta", delta=SAID),
    part("response.completed", response={"object": "response", "status": "completed", "output": OUTPUT}),
]
CONVERSE = {
    "system": [{"text": RULES}, {"cachePoint": {"type": "default"}}],
    "inferenceConfig": {"temperature": 0.5},
    "toolConfig": {
        "tools": [{"toolSpec": {"name": "boats", "description": "Sailings.", "inputSchema": {"json": SCHEMA}}}]
    },
    "messages": [
        {"role": "user", "content": [{"text": ASKED}]},
        {"role": "assistant", "content": [{"toolUse": {"toolUseId": "c1", "name": "boats", "input": ARGUMENTS}}]},
        {"role": "user", "content": [{"toolResult": {"toolUseId": "c1", "content": [{"text": RESULT}]}}]},
    ],
}
CONVERSE_BODY = {"output": {"message": {"role": "assistant", "content": [{"text": SAID}]}}, "stopReason": "end_turn"}
CONVERSE_EVENTS = [
    {"messageStart": {"role": "assistant"}},
    *({"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": word}}} for word in WORDS),
    {"contentBlockStop": {"contentBlockIndex": 0}},
    {"messageStop": {"stopReason": "end_turn"}},
]
GEMINI = {
    "systemInstruction": {"parts": [{"text": RULES}]},
    "generationConfig": {"temperature": 0.5},
    "tools": [{"functionDeclarations": [FUNCTION]}],
    "contents": [
        {"role": "user", "parts": [{"text": ASKED}]},
        {"role": "model", "parts": [{"functionCall": {"id": "c1", "name": "boats", "args": ARGUMENTS}}]},
        {"role": "user", "parts": [{"functionResponse": {"id": "c1", "name": "boats", "response": RESULT}}]},
    ],
}
GEMINI_CHUNKS = [
    {"candidates": [{"content": {"role": "model", "parts": [{"text": word}]}, **end}]}
    for word, end in zip(WORDS, ({}, {"finishReason": "STOP"}), strict=True)
]
GEN_AI = {
    "gen_ai.operation.name": "chat",
    "gen_ai.system": "openai",
    "gen_ai.request.temperature": 0.5,
    "gen_ai.tool.definitions": json.dumps([part("function", **FUNCTION)]),
}
IN_PARTS = {
    **GEN_AI,
    "gen_ai.system_instructions": json.dumps([part("text", content=RULES)]),
    "gen_ai.input.messages": json.dumps(
        [
            {"role": "user", "parts": [part("text", content=ASKED)]},
            {"role": "assistant", "parts": [part("tool_call", id="c1", name="boats", arguments=ARGUMENTS)]},
            {"role": "tool", "parts": [part("tool_call_response", id="c1", response=RESULT)]},
        ]
    ),
    "gen_ai.output.messages": json.dumps(
        [{"role": "assistant", "parts": [part("text", content=text)], "finish_reason": "stop"} for text in (SAID, "No")]
    ),
}
EVENTS = [
    {"name": "gen_ai.system.message", "body": {"content": RULES}},
    {"name": "gen_ai.user.message", "attributes": {"gen_ai.system": "openai", "content": ASKED}},
    {"name": "gen_ai.assistant.message", "attributes": {"gen_ai.event.content": json.dumps({"tool_calls": [CALL]})}},
    {"name": "gen_ai.tool.message", "body": {"id": "c1", "content": RESULT}},
    {"name": "gen_ai.choice", "body": {"index": 0, "finish_reason": "stop", "message": {"content": SAID}}},
]
INFERENCE_MESSAGES = [
    {"message": {**turn, "tool_calls": [{"tool_call": call} for call in turn.get("tool_calls", [])]}}
    for turn in HISTORY
]
INFERENCE = {
    "openinference.span.kind": "LLM",
    "llm.system": "openai",
    "llm.invocation_parameters": json.dumps({"temperature": 0.5}),
    "llm.tools.0.tool.json_schema": json.dumps(TOOLS[0]),
    **flat(INFERENCE_MESSAGES, "llm.input_messages"),
    "llm.output_messages.0.message.role": "assistant",
    **flat([{"message_content": part("text", text=SAID)}], "llm.output_messages.0.message.contents"),
}
LANGCHAIN = [
    serialised("SystemMessage", content=RULES),
    serialised("HumanMessage", content=ASKED, type="human"),
    serialised("AIMessage", content="", tool_calls=[part("tool_call", name="boats", args=ARGUMENTS, id="c1")]),
    serialised("ToolMessage", content=RESULT, tool_call_id="c1"),
]
GENERATION = {
    "text": SAID,
    "generation_info": {"finish_reason": "stop"},
    "message": serialised("AIMessage", content=SAID),
}
MLFLOW = {
    "mlflow.spanType": '"CHAT_MODEL"',
    "mlflow.spanInputs": json.dumps(REQUEST),
    "mlflow.spanOutputs": json.dumps(completion()),
}
OBSERVATION = {"id": "o1", "trace_id": "t1", "type": "GENERATION", "level": "DEFAULT"}

LOGS = {
    "Langfuse": {**OBSERVATION, "input": HISTORY, "output": REPLY, "modelParameters": OPTIONS},
    "Langfuse's export": {**OBSERVATION, "input": json.dumps(REQUEST), "output": json.dumps(REPLY)},
    "Langfuse, encoded twice": {
        **OBSERVATION,
        "input": json.dumps(json.dumps(REQUEST)),
        "output": json.dumps(json.dumps(REPLY)),
    },
    "Langfuse with text": {**OBSERVATION, "input": REQUEST, "output": SAID},
    "Langfuse with tools as messages": {
        **OBSERVATION,
        "input": [*HISTORY, {"role": "tool", "content": TOOLS[0]}],
        "output": SAID,
        "model_parameters": '{"temperature": "0.5"}',
    },
    "LiteLLM": {"call_type": "acompletion", "messages": HISTORY, "response": completion(), "model_parameters": OPTIONS},
    "LiteLLM's spend log": {
        "messages": "{}",
        "proxy_server_request": json.dumps(REQUEST),
        "response": json.dumps(completion()),
    },
    "several choices": {
        **REQUEST,
        "response": {"choices": [{"message": REPLY}, {"message": {**REPLY, "content": "No."}}]},
    },
    "the whole chat as output": {
        **OBSERVATION,
        "input": REQUEST,
        "output": json.dumps({"messages": CLEAN["messages"]}),
    },
    "Helicone": {
        "query": "v=2",
        "request_body": REQUEST,
        "response_status": 200,
        "response_body": {"streamed_data": CHUNKS},
    },
    "events as text": {"request": REQUEST, "response": ": ping\n\n" + sse(CHUNKS)},
    "events in an envelope": {"request": {"body": REQUEST}, "response": {"status_code": 200, "body": sse(CHUNKS)}},
    "a list of chunks": {**REQUEST, "stream": True, "response": CHUNKS},
    "a list of events": {"request": REQUEST, "response_chunks": sse(CHUNKS).splitlines()},
    "lines of chunks": {
        "request": REQUEST,
        "response": "".join(
            json.dumps({"message": {"role": "assistant", "content": word}, "done": not word}) + "\n"
            for word in (*WORDS, "")
        ),
    },
    "Anthropic's stream": {"request": ANTHROPIC, "response": sse(ANTHROPIC_EVENTS, "")},
    "the Responses stream": {"request": RESPONSES, "response": sse(RESPONSES_EVENTS, "")},
    "Bedrock": {"input": {"inputBodyJson": CONVERSE}, "output": {"outputBodyJson": CONVERSE_BODY}},
    "Bedrock's stream": {"input": {"inputBodyJson": CONVERSE}, "output": {"outputBodyJson": CONVERSE_EVENTS}},
    "Anthropic on Bedrock": {"input": {"inputBodyJson": ANTHROPIC}, "output": {"outputBodyJson": ANTHROPIC_EVENTS}},
    "Gemini's stream": {"request": GEMINI, "response": GEMINI_CHUNKS},
    "OpenTelemetry": span(IN_PARTS, status={"code": 1}),
    "OpenTelemetry's protocol": {"resourceSpans": [{"scopeSpans": [{"spans": [span(typed(IN_PARTS))]}]}]},
    "OpenTelemetry's events": span(GEN_AI, events=EVENTS),
    "OpenTelemetry's first events": span(
        GEN_AI,
        events=[
            {"name": "gen_ai.content.prompt", "attributes": {"gen_ai.prompt": json.dumps(HISTORY)}},
            {"name": "gen_ai.content.completion", "attributes": {"gen_ai.completion": json.dumps([REPLY])}},
        ],
    ),
    "OpenLLMetry": span(
        {
            "gen_ai.system": "openai",
            "gen_ai.request.temperature": 0.5,
            **flat([{**FUNCTION, "parameters": json.dumps(SCHEMA)}], "llm.request.functions"),
            **flat(HISTORY, "gen_ai.prompt"),
            "gen_ai.prompt.1.content": json.dumps([part("text", text=ASKED)]),
            **flat([{**REPLY, "finish_reason": "stop"}], "gen_ai.completion"),
        }
    ),
    "OpenInference": span(INFERENCE),
    "OpenInference's values": span({"input.value": json.dumps(REQUEST), "output.value": json.dumps(completion())}),
    "Phoenix's table": {"span_kind": "LLM", **flat(INFERENCE, "attributes"), "attributes.output.value": SAID},
    "LangSmith": {
        "run_type": "llm",
        "inputs": {"messages": [LANGCHAIN]},
        "outputs": {"generations": [[GENERATION]], "llm_output": {"model_name": "m"}},
        "extra": {"invocation_params": OPTIONS},
    },
    "LangSmith's client": {"run_type": "llm", "inputs": REQUEST, "outputs": completion(), "error": None},
    "MLflow": {"info": {"trace_id": "t1"}, "data": {"spans": [span(MLFLOW)]}},
    "a message without its role": {
        **OBSERVATION,
        "input": REQUEST,
        "output": json.dumps({"content": SAID, "tool_calls": None}),
    },
    "text in quotes": {**OBSERVATION, "input": json.dumps(REQUEST), "output": json.dumps(SAID, ensure_ascii=False)},
    "text with escapes": {**OBSERVATION, "input": REQUEST, "output": json.dumps(SAID)},
    "items as text": {**OBSERVATION, "input": RESPONSES, "output": json.dumps(OUTPUT)},
    "text beside a body that was cut short": {
        "input": REQUEST,
        "raw_response": json.dumps(completion())[:60],
        "output": SAID,
    },
    "a body under any name": {**REQUEST, "stream": False, "response_obj": completion()},
    "an envelope under any name": {"req": {"body": REQUEST}, "res": {"status": 200, "body": json.dumps(completion())}},
    "a stream under any name": {"request": ANTHROPIC, "reply": sse(ANTHROPIC_EVENTS, "")},
    "a trace with a summary": {
        "input": ASKED,
        "output": "Two.",
        "observations": [{**OBSERVATION, "input": REQUEST, "output": REPLY}],
    },
    "Python's own text": {**OBSERVATION, "input": repr(HISTORY), "output": repr(REPLY), "metadata": repr(OPTIONS)},
}
