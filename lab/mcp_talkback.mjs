// The tools by which the conformance suite has a server talk back in the middle of a call. On stdio.
import { Server } from "@modelcontextprotocol/sdk/server/index.js";
import { StdioServerTransport } from "@modelcontextprotocol/sdk/server/stdio.js";
import { CallToolRequestSchema, ListToolsRequestSchema } from "@modelcontextprotocol/sdk/types.js";

const server = new Server({ name: "talkback", version: "1" }, { capabilities: { tools: {}, logging: {} } });
const field = { type: "string" };
const tools = {
  async test_tool_with_logging() {
    for (const data of ["one", "two", "three"]) await server.sendLoggingMessage({ level: "info", data });
  },
  async test_tool_with_progress({ _meta }) {
    for (const progress of [0, 50, 100]) {
      await server.notification({ method: "notifications/progress", params: { ..._meta, progress, total: 100 } });
      await new Promise(done => setTimeout(done, 50));
    }
  },
  test_sampling: ({ arguments: { prompt } }) =>
    server.createMessage({ messages: [{ role: "user", content: { type: "text", text: prompt } }], maxTokens: 9 }),
  test_elicitation: ({ arguments: { message } }) =>
    server.elicitInput({ message, requestedSchema: { type: "object", properties: { username: field, email: field } } }),
};
server.setRequestHandler(ListToolsRequestSchema, () => ({
  tools: Object.keys(tools).map(name => ({ name, description: name, inputSchema: { type: "object" } })),
}));
server.setRequestHandler(CallToolRequestSchema, async ({ params }) => ({
  content: [{ type: "text", text: JSON.stringify((await tools[params.name](params)) ?? "done") }],
}));
await server.connect(new StdioServerTransport());
