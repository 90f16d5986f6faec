"""An app that knows nothing of the gateway. It asks each API, plain and streamed, with a tool."""

import anthropic
import openai

SAID = [{"role": "user", "content": "Weather?"}]
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {}}, "strict": True}


def call(api, is_streamed, final, **body):
    if not is_streamed:
        return api.create(model="small", **body)
    with api.stream(model="small", **body) as stream:
        return getattr(stream, final)()


def chat(is_streamed):
    def ask(*messages):
        body = {"messages": messages, "tools": [{"type": "function", "function": WEATHER}]}
        api = openai.OpenAI().chat.completions
        return call(api, is_streamed, "get_final_completion", **body).choices[0].message

    [asked] = ask(*SAID).tool_calls
    function = {"name": asked.function.name, "arguments": asked.function.arguments}
    turn = {
        "role": "assistant",
        "tool_calls": [{"id": asked.id, "type": "function", "function": function}],
    }
    return ask(*SAID, turn, {"role": "tool", "tool_call_id": asked.id, "content": "sunny"}).content


def responses(is_streamed):
    def ask(*items):
        body = {"input": items, "tools": [{"type": "function", **WEATHER}]}
        return call(openai.OpenAI().responses, is_streamed, "get_final_response", **body)

    [asked] = ask(*SAID).output
    turn = {name: getattr(asked, name) for name in ("type", "call_id", "name", "arguments")}
    result = {"type": "function_call_output", "call_id": asked.call_id, "output": "sunny"}
    return ask(*SAID, turn, result).output_text


def messages(is_streamed):
    def ask(*messages):
        tools = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
        body = {"messages": messages, "tools": tools, "max_tokens": 500}
        return call(
            anthropic.Anthropic().messages, is_streamed, "get_final_message", **body
        ).content

    asked = ask(*SAID)
    result = {"type": "tool_result", "tool_use_id": asked[0].id, "content": "sunny"}
    return ask(
        *SAID, {"role": "assistant", "content": asked}, {"role": "user", "content": [result]}
    )[0].text


if __name__ == "__main__":
    for api in chat, responses, messages:
        for is_streamed in False, True:
            try:
                print(api(is_streamed))
            except (openai.APIError, anthropic.APIError) as error:
                print(f"failed: {error}")
