"""A real model learns to call a tool, and the stock library can use what it learned."""

import json
import re
from pathlib import Path

import pytest
import transformers

from tests.finetune.data.templates import TEMPLATES

CITIES = [
    "Lisbon",
    "Oslo",
    "Cairo",
    "Lima",
    "Perth",
    "Quito",
    "Hanoi",
    "Dakar",
    "Turin",
    "Sofia",
    "Accra",
    "Minsk",
]


def question(city):
    return {"role": "user", "content": f"What is the weather in {city}?"}


@pytest.mark.hub
def test_a_tuned_model_makes_a_call_that_parses_and_then_stops(command):
    Path("tools.jinja").write_text(TEMPLATES["qwen2_5"])
    system = {"role": "system", "content": "Help."}
    with open("chats.jsonl", "w") as file:
        for city in CITIES:
            call = {"name": "get_weather", "arguments": json.dumps({"city": city})}
            reply = {"role": "assistant", "content": None, "tool_calls": [{"function": call}]}
            print(json.dumps({"messages": [system, question(city), reply]}), file=file)
    # The model's own template has no calls.
    options = "--chat-template", "tools.jinja", "--output", "out", "--no-packing", "--warmup", 2
    options += "--steps", 11, "--batch-size", 1, "--lr", 1.5e-3, "--lora", "--merge"
    outcome = command("finetune", "HuggingFaceTB/SmolLM2-135M-Instruct", "chats.jsonl", *options)
    assert outcome.status == 0, outcome.err

    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    model = transformers.AutoModelForCausalLM.from_pretrained("out", dtype="float32")
    inputs = tokenizer.apply_chat_template(
        [system, question("Madrid")], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=60)[0, inputs["input_ids"].shape[1] :]
    reply = tokenizer.decode(tokens)
    call = re.fullmatch(r"<tool_call>\n(.*)\n</tool_call><\|im_end\|>", reply)
    assert call, reply
    assert json.loads(call[1]) == {"name": "get_weather", "arguments": {"city": "Madrid"}}
