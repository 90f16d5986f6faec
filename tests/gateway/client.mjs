// An app that knows nothing of the gateway. It asks each API, plain and streamed, with a tool.
import { createRequire } from "node:module";

const require = createRequire(`${process.env.EXECUTIONKIT_TEST_NODE}/`);
const openai = new (require("openai").OpenAI)();
const anthropic = new (require("@anthropic-ai/sdk").Anthropic)();
const said = [{ role: "user", content: "Weather?" }];
const weather = { name: "weather", parameters: { type: "object", properties: {} } };

const apis = {
  async chat(isStreamed) {
    const ask = async (messages) => {
      const body = { model: "small", messages, tools: [{ type: "function", function: weather }] };
      const api = openai.chat.completions;
      return (await (isStreamed ? api.stream(body).finalChatCompletion() : api.create(body))).choices[0].message;
    };
    const { role, tool_calls } = await ask(said);
    const result = { role: "tool", tool_call_id: tool_calls[0].id, content: "sunny" };
    return (await ask([...said, { role, tool_calls }, result])).content;
  },
  async responses(isStreamed) {
    const ask = (input) => {
      const body = { model: "small", input, tools: [{ type: "function", ...weather }] };
      return isStreamed ? openai.responses.stream(body).finalResponse() : openai.responses.create(body);
    };
    const { type, call_id, name, arguments: given } = (await ask(said)).output[0];
    const result = { type: "function_call_output", call_id, output: "sunny" };
    return (await ask([...said, { type, call_id, name, arguments: given }, result])).output[0].content[0].text;
  },
  async messages(isStreamed) {
    const ask = (messages) => {
      const tools = [{ name: weather.name, input_schema: weather.parameters }];
      const body = { model: "small", max_tokens: 500, messages, tools };
      return isStreamed ? anthropic.messages.stream(body).finalMessage() : anthropic.messages.create(body);
    };
    const { content } = await ask(said);
    const result = { type: "tool_result", tool_use_id: content[0].id, content: "sunny" };
    return (await ask([...said, { role: "assistant", content }, { role: "user", content: [result] }])).content[0].text;
  },
};

for (const ask of Object.values(apis)) {
  for (const isStreamed of [false, true]) {
    console.log(await ask(isStreamed).catch((error) => `failed: ${error.message}`));
  }
}
