// A program on Conductor's npm SDK. It knows nothing of Perdure, and prints what each scenario gave.
import { appendFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { Agent, AgentRuntime, guardrail, tool } from "@io-orkes/conductor-javascript/agents";

const takes = (name) => ({ type: "object", properties: { [name]: { type: "string" } }, required: [name] });

const tideHeight = tool(async ({ port }) => ({ port, metres: 4.2 }), {
  name: "tide_height",
  description: "Give the tide's height at a port.",
  inputSchema: takes("port"),
});
const openSluice = tool(
  async ({ gate }) => {
    appendFileSync("opened", `${gate}\n`);
    return "open";
  },
  { name: "open_sluice", description: "Open a gate.", inputSchema: takes("gate"), approvalRequired: true },
);

const pilot = new Agent({ name: "pilot", model: "openai/tides", instructions: "Report tides.", tools: [tideHeight] });
const clerk = new Agent({ name: "clerk", model: "openai/echo", instructions: "Keep the log." });
const keeper = new Agent({ name: "keeper", model: "openai/sluice", tools: [openSluice] });

const runtime = new AgentRuntime();
const show = (scenario, found) => console.log(`${scenario}: ${JSON.stringify(found)}`);
const outcome = (result) => ({
  status: result.status,
  output: result.output,
  calls: result.toolCalls.map((call) => [call.name, call.args, call.result]),
  tokens: result.tokenUsage?.totalTokens,
});

show("run", outcome(await runtime.run(pilot, "Tide at Brest?")));

const stream = await runtime.stream(pilot, "Tide at Brest?");
const events = [];
for await (const event of stream) events.push(event.type);
show("stream", { events, ...outcome(await stream.getResult()) });

for (const [name, act] of [
  ["approve", (handle) => handle.approve()],
  ["reject", (handle) => handle.reject("Too risky")],
  ["cancel", (handle) => handle.cancel()],
]) {
  const handle = await runtime.start(keeper, "Open the north gate");
  while (!(await handle.getStatus()).isWaiting) await sleep(50);
  await act(handle);
  show(name, outcome(await handle.wait(50)));
}

for (const strategy of ["handoff", "sequential", "parallel"]) {
  const model = strategy === "handoff" ? { model: "openai/desk" } : {};
  const team = new Agent({ name: strategy, agents: [pilot, clerk], strategy, ...model });
  show(strategy, outcome(await runtime.run(team, "Tide at Brest?")));
}

const noShouting = guardrail((text) => ({ passed: text !== text.toUpperCase(), message: "Do not shout." }), {
  name: "no_shouting",
  onFail: "retry",
});
const crier = new Agent({ name: "crier", model: "openai/loud", guardrails: [noShouting] });
show("guardrail", outcome(await runtime.run(crier, "Hello")));

const planned = await runtime.plan(pilot);
show("plan", { name: planned.workflowDef.name, workers: planned.requiredWorkers });

const deployed = new Agent({ name: "deployed_js", model: "openai/tides", tools: [tideHeight] });
await runtime.serve(deployed, { blocking: false });
const { executionId } = await runtime.client.startAgent({ name: "deployed_js", prompt: "Tide at Brest?" });
show("deploy", outcome(await (await runtime.client.stream(executionId)).getResult()));

await runtime.shutdown();
process.exit(0);
