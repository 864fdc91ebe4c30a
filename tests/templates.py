"""Chat templates written to behave as those of real families do, on a tokenizer that can spell anything."""

import json
import shutil

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests import tiny

TEMPLATES = {
    # Keeps reasoning only after the last user turn, and with thinking off closes it in the prompt.
    "qwen3": """
{%- set last = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}{{ '<open>system\n' + tools | tojson + '<stop>\n' }}{% endif %}
{%- for m in messages %}
  {%- set inline, _, content = m.content.rpartition('</think>\n\n') %}
  {%- set reasoning = m.reasoning_content or inline.replace('<think>', '') | trim %}
  {{- '<open>' + m.role + '\n' }}
  {%- if m.role == 'assistant' and loop.index0 > last.user and (loop.last or reasoning) %}
    {{- '<think>\n' + reasoning + '\n</think>\n\n' }}
  {%- endif %}
  {{- content }}
  {%- for call in m.tool_calls or [] %}{{ '<call>' + call.function | tojson + '</call>' }}{% endfor %}
  {{- '<stop>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<open>assistant\n' }}
  {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}""",
    # Writes its own opening token and a system turn, trims content, and marks replies with generation tags.
    "llama3": """
{{- bos_token }}{% if messages[0].role != 'system' %}{{ '<open>system\n\nBe brief.<stop>' }}{% endif %}
{%- for m in messages %}{{ '<open>' + m.role + '\n\n' }}
  {%- if m.role == 'assistant' %}{% generation %}{{ m.content | trim + '<stop>' }}{% endgeneration %}
  {%- else %}{{ m.content | trim + '<stop>' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<open>assistant\n\n' }}{% endif %}""",
    # Calls the assistant "model", refuses other roles, and ends turns with a token that is not the tokenizer's end.
    "gemma": """
{{- bos_token }}
{%- for m in messages %}
  {%- if m.role not in ['user', 'assistant'] %}{{ raise_exception('Only user and model turns') }}{% endif %}
  {{- '<open>' + ('model' if m.role == 'assistant' else 'user') + '\n' + m.content | trim + '<turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<open>model\n' }}{% endif %}""",
    # Has no generation prompt, and puts the system text into a user turn only while that turn is the last.
    "mistral": """
{{- bos_token }}
{%- for m in messages if m.role != 'system' %}
  {%- if m.role == 'user' %}
    {%- set system = messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' else '' %}
    {{- '[INST] ' + system + m.content + '[/INST]' }}
  {%- else %}{{ ' ' + m.content + '<stop>' }}{% endif %}
{%- endfor %}""",
    # Opens the reasoning in the prompt, and drops it from every finished reply.
    "r1": """
{%- for m in messages %}{{ '<open>' + m.role + ':' + m.content.split('</think>')[-1] + '<stop>' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<open>assistant:<think>\n' }}{% endif %}""",
    # Has no terminator: a reply ends with the next message's header, which is a stop token.
    "headers": """
{%- for m in messages %}{{ {'user': '<turn>', 'tool': '<stop>'}.get(m.role, '<open>') + m.content }}
  {%- for call in m.tool_calls or [] %}{{ '<call>' + call.function | tojson }}{% endfor %}
{%- endfor %}
{%- if add_generation_prompt %}<open>{% endif %}""",
    # Adds a second stop token after the last turn, and knows no tool calls.
    "two_ends": """
{%- for m in messages %}{{ '<open>' + m.role + ':' + m.content + '<turn>\n' }}{% endfor %}
{{- '<open>assistant:' if add_generation_prompt else '<stop>' }}""",
    # Writes a reply in channels, reads `thinking`, refuses raw channels, and writes only the first of several calls.
    "channels": """
{%- for m in messages %}
  {%- if '<ch>' in m.content %}{{ raise_exception('Raw channels') }}{% endif %}
  {%- if m.role != 'assistant' %}{{ '<open>' + m.role + ':' + m.content + '<done>' }}{% continue %}{% endif %}
  {%- set is_last = loop.last and not add_generation_prompt %}
  {%- if m.thinking and (is_last or m.tool_calls) %}{{ '<open>me<ch>notes:' + m.thinking + '<done>' }}{% endif %}
  {%- if m.tool_calls %}{{ '<open>me to=' + m.tool_calls[0].function | tojson + '<turn>' }}
  {%- else %}{{ '<open>me<ch>final:' + m.content + ('<stop>' if is_last else '<done>') }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<open>me{% endif %}""",
    # Writes reasoning only before a call, and closes it in the prompt unless thinking is on.
    "only_with_calls": """
{%- for m in messages %}{{ '<open>' + m.role + '\n' }}
  {%- if m.tool_calls and m.reasoning_content %}{{ '<a|>idea\n' + m.reasoning_content + '\n<|a>' }}{% endif %}
  {%- for call in m.tool_calls or [] %}{{ '<call>' + call.function | tojson }}{% endfor %}
  {{- m.content + '<stop>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<open>assistant\n' + ('' if thinking else '<a|>idea\n<|a>') }}{% endif %}""",
    # Opens a tag of its own in the prompt, and empties it in every finished reply.
    "emptied": """
{%- for m in messages %}{{ '<open>' + m.role }}{{ '<muse></muse>' if m.role == 'assistant' }}{{ m.content }}<stop>
{%- endfor %}
{%- if add_generation_prompt %}<open>assistant<muse>{% endif %}""",
    # Writes an empty pair of tags before every finished reply, and leaves them out of the prompt.
    "empty_pair": """
{%- for m in messages %}{{ '<open>' + m.role }}{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}<stop>
{%- endfor %}
{%- if add_generation_prompt %}<open>assistant{% endif %}""",
    # Takes reasoning only as a part of the content.
    "parts": """
{%- for m in messages %}{{ '[INST]' if m.role == 'user' }}
  {%- for part in ([{'text': m.content}] if m.content is string else m.content) %}
    {{- '[MULL]' + part.thinking + '[/MULL]' if part.thinking else part.text }}
  {%- endfor %}{{ '[/INST]' if m.role == 'user' else '<stop>' }}
{%- endfor %}""",
    # Writes everything that it is given, and never rewrites it.
    "faithful": """
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{{ reasoning_effort }}
{%- for m in messages %}{{ '<open>' + m.role + (m.tool_call_id or '') + '\n' }}
  {%- if m.reasoning_content %}{{ '<think>' + m.reasoning_content + '</think>' }}{% endif %}{{ m.content }}
  {%- for call in m.tool_calls or [] %}{{ '<call>' + call | tojson }}{% endfor %}{{ '<stop>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<open>assistant\n' }}{% endif %}""",
    # Numbers its turns, so that a turn cannot be rendered without those before it.
    "numbered": """
{%- for m in messages %}{{ '<open>' ~ loop.index ~ m.content ~ '<stop>' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<open>' ~ (messages | length + 1) }}{% endif %}""",
    "none": None,
}
SPECIAL = ["<start>", "<open>", "<stop>", "<turn>"]


def save_text_target(folder, template):
    """Enough of a target to tokenise for. Its weights do not fit its vocabulary."""
    vocabulary = {token: index for index, token in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = [("Ċ", "Ċ"), ("Ġ", "a")]  # so that tokens can span the border between a prompt and its reply
    vocabulary |= {"".join(pair): len(vocabulary) + index for index, pair in enumerate(merges)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    options = {"bos_token": "<start>", "eos_token": "<stop>", "chat_template": TEMPLATES[template]}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options).save_pretrained(folder)
    config = json.loads((tiny.TARGET / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "vocab_size": len(vocabulary), "eos_token_id": [2, 3]}))
    shutil.copy(tiny.TARGET / "model.safetensors", folder)
    return folder
