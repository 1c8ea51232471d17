"""An agent that knows only the openai client. Train it with: saltus train examples/clerk.toml"""

import json

import openai

from saltus import Task
from saltus.envs import split_of

STOCK = {f"A{number}": number * 37 % 90 for number in range(100, 300)}
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
TOOLS = [{"type": "function", "function": {"name": "count_stock", "parameters": PARAMETERS}}]


def tasks(split):
    return [Task(item) for item in STOCK if split_of(item) == split]


def run(task, base_url):
    messages = [{"role": "user", "content": f"How many of {task.id} are in stock? Say only the number."}]
    with openai.OpenAI(base_url=base_url, api_key="unused") as client:
        for _ in range(3):
            reply = client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
            messages.append(message := reply.choices[0].message)
            if not message.tool_calls:
                return message.content == str(STOCK[task.id])
            for call in message.tool_calls:
                result = count_stock(json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return 0


def count_stock(arguments):
    """A bad call is answered. An exception would end the episode as a failure."""
    try:
        return str(STOCK[arguments["item"]])
    except (KeyError, TypeError):
        return "Error: there is no such item."
